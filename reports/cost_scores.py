"""Costs over seeds."""

import pandas as pd

from fsdbench.reports.folder.schema import GROUP, MEASURED


def cost_scores(table: pd.DataFrame) -> pd.DataFrame:
    """A row per method, with the median of each measurement. Seeds serve as repeats."""
    rules = {
        column: (column, _distinct if kind is str else "median")
        for column, kind in MEASURED["cost"].items()
    }
    return table.groupby(GROUP).agg(seeds=("seed", "nunique"), **rules).reset_index()


def _distinct(values: pd.Series) -> str:
    return "; ".join(sorted(set(values)))
