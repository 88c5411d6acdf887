"""Scoring the functions learned on two one-dimensional tasks."""

import math

import numpy as np
import pandas as pd

from fsdbench.reports.continual_scores import mean_and_deviation
from fsdbench.reports.folder.schema import GROUP

# By column: the task whose points are scored, and the tasks learned by then.
_ERRORS = {"task1_error_before": (1, 1), "task1_error": (1, 2), "task2_error": (2, 2)}


def toy_scores(table: pd.DataFrame) -> pd.DataFrame:
    """A row per method: root mean square errors on the training points, averaged over seeds."""
    keys, rows = [*GROUP, "name"], []
    for key, own in table.groupby(keys):
        errors = pd.DataFrame(
            {column: _error(run, *tasks) for column, tasks in _ERRORS.items()}
            for _, run in own.groupby("seed")
        )
        row = dict(zip(keys, key, strict=True)) | {"seeds": len(errors)}
        rows.append(row | mean_and_deviation(errors))
    return pd.DataFrame(rows)


def _error(run: pd.DataFrame, task: int, learned: int) -> float:
    """By linear interpolation. Blank if the function's grid does not reach every point."""
    points = run[(run["kind"] == "data") & (run["task"] == task)]
    curve = run[(run["kind"] == "function") & (run["task"] == learned)].sort_values("x")
    if points.empty or curve.empty:
        return math.nan
    predicted = np.interp(points["x"], curve["x"], curve["y"], left=math.nan, right=math.nan)
    return math.sqrt(np.mean((predicted - points["y"].to_numpy()) ** 2))
