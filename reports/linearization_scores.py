"""Scoring a linearization: how large its error is after each layer, and how fast it shrinks."""

import numpy as np
import pandas as pd

from fsdbench.reports.folder.schema import GROUP

ROUNDING = 1e-9
"""A smaller share of the true change is float64's rounding, not the linearization's error."""

_FITTED_STEPS = 3


def relative_errors(table: pd.DataFrame) -> pd.DataFrame:
    """A row per method, layer and step: root mean squares over seeds, and their ratio."""
    squares = table.assign(error=table["error"] ** 2, change=table["change"] ** 2)
    keys = [*GROUP, "linearized", "position", "layer", "step"]
    rows = (squares.groupby(keys)[["error", "change"]].mean() ** 0.5).reset_index()
    share = (rows["error"] / rows["change"]).fillna(0)
    return rows.assign(relative_error=share.where(share > ROUNDING, 0))


def linearization_scores(table: pd.DataFrame) -> pd.DataFrame:
    """A row per method and layer. `order` is the slope of log error against log step."""
    keys, rows = [*GROUP, "linearized", "position", "layer"], []
    for key, steps in relative_errors(table).groupby(keys):
        small = steps[steps["relative_error"] > 0].nsmallest(_FITTED_STEPS, "step")
        order = np.nan
        if len(small) > 1:
            order = np.polyfit(np.log(small["step"]), np.log(small["error"]), 1)[0]
        largest = steps.loc[steps["step"].idxmax()]
        rows.append(
            dict(zip(keys, key, strict=True))
            | {"order": order, "step": largest["step"], "relative_error": largest["relative_error"]}
        )
    return pd.DataFrame(rows)
