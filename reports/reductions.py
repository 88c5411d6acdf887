"""Where a run's recorded settings fall short of the paper's."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from fsdbench.reports.papers.display_order import benchmark_of
from fsdbench.reports.papers.published import SETTINGS
from fsdbench.reports.render import text


def reductions(dataset: str, pieces: Iterable[dict[str, Any]], runs: dict[str, Any]) -> list[str]:
    """Phrases such as "5 of 15 epochs for the anchor"."""
    found = set()
    for piece in (piece for piece in pieces if piece["rows"]):
        for setting in SETTINGS:
            theirs = setting["paper"].get(benchmark_of(dataset), setting["paper"].get("any"))
            ours = runs[piece["run"]]["settings"]
            for key in setting["path"]:
                ours = ours.get(key) if isinstance(ours, dict) else None
            applies = piece["experiment"] in setting["tables"] and isinstance(ours, int)
            if applies and theirs is not None and ours < theirs:
                found.add(f"{ours} of {theirs} {setting['what']}")
    return sorted(found)


def as_sentence(phrases: Iterable[str]) -> str:
    """Empty if there are none."""
    listed = "; ".join(dict.fromkeys(phrases))
    return f"Reduced from the papers: {listed}." if listed else ""


def seeds_in(tables: Sequence[pd.DataFrame]) -> str:
    """Such as "seeds 20, 21". It says so if some method lacks one of them."""
    used = {seed for table in tables for seed in table["seed"]}
    # The tables of `measure` have no data set.
    keys = ["dataset", "label", "options"]
    counts = (own.groupby([key for key in keys if key in own])["seed"].nunique() for own in tables)
    return text.seeds(used) + ", or fewer" * any((own < len(used)).any() for own in counts)
