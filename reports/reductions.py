"""Where a run's recorded settings fall short of the paper's."""

from collections.abc import Iterable
from typing import Any

from fsdbench.reports.lineup import benchmark_of
from fsdbench.reports.published import SETTINGS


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
