"""Which data, seeds and reduced settings a figure or table is from."""

from collections.abc import Iterable, Sequence

import pandas as pd

from fsdbench.reports.folder.studies import Study
from fsdbench.reports.papers import display_order
from fsdbench.reports.render import text


def origin(studies: Sequence[Study], tables: Sequence[pd.DataFrame]) -> str:
    data = ", ".join(display_order.titled(study.dataset) for study in studies)
    distances = " or ".join(sorted({study.distance for study in studies}))
    setup = f"{studies[0].profile} profile, {distances} distance, {seeds_in(tables)}"
    return f"On {data}; {setup}. {reduced(studies)}".strip()


def reduced(studies: Iterable[Study]) -> str:
    """Empty if nothing was."""
    listed = "; ".join(dict.fromkeys(phrase for study in studies for phrase in study.reductions))
    return f"Reduced from the papers: {listed}." if listed else ""


def seeds_in(tables: Sequence[pd.DataFrame]) -> str:
    """Such as "seeds 20, 21". It says so if some method lacks one of them."""
    used = {seed for table in tables for seed in table["seed"]}
    counts = (table.groupby(["dataset", "label", "options"])["seed"].nunique() for table in tables)
    return text.seeds(used) + ", or fewer" * any((count < len(used)).any() for count in counts)
