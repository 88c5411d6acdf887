"""Scoring the frontier, and its ablation."""

import numpy as np
import pandas as pd

from fsdbench.reports.folder.schema import GROUP, REFERENCES
from fsdbench.reports.sections.fidelity import fidelity_scores

FRONTS = {
    "front_factor_bytes": ("state_nbytes", "factor"),
    "front_factor_time": ("measuring_seconds", "factor"),
    "front_penalty_bytes": ("state_nbytes", "penalty_fsd"),
    "front_penalty_time": ("gradient_seconds", "penalty_fsd"),
}
"""Each Pareto front's column, with the cost and the score that it trades."""


def frontier_scores(table: pd.DataFrame) -> pd.DataFrame:
    """A row per setting, scored as in the three experiments. Blank where any seed is."""
    rows = []
    for key, group in table.groupby(GROUP):
        row = dict(zip(GROUP, key, strict=True)) | {"seeds": len(group)}
        row["state_nbytes"] = (group["nbytes"] - group["anchor_nbytes"]).median()
        for name in ("factor", "spearman", "kendall", "band_spearman"):
            row[name] = group[name].mean(skipna=False)
        with np.errstate(divide="ignore"):
            row["penalty_fsd"] = np.exp(np.log(group["penalty_fsd"]).mean(skipna=False))
        for name in ("factor", "penalty_fsd"):
            row |= {f"{name}_{end}": group[name].agg(end, skipna=False) for end in ("min", "max")}
        for name in ("measuring_seconds", "gradient_seconds", "reference_seconds"):
            row[name] = group[name].median()
        rows.append(row | {"at_edge": group["at_edge"].any()})
    scores = pd.DataFrame(rows)
    rivals = scores[~scores["estimator"].isin(REFERENCES)]
    for name, columns in FRONTS.items():
        scores[name] = scores.index.isin(pareto_front(rivals[list(columns)]).index)
    return scores


def pareto_front(points: pd.DataFrame) -> pd.DataFrame:
    """The rows that no other row matches in both columns and beats in one. Lower is better."""
    points = points.dropna()
    own, other = points.to_numpy()[:, None], points.to_numpy()[None]
    return points[~((other <= own).all(2) & (other < own).any(2)).any(1)]


def ablation_scores(table: pd.DataFrame) -> pd.DataFrame:
    cells = table[[*GROUP, "inputs", "gates"]].drop_duplicates(GROUP)
    return cells.merge(fidelity_scores(table), on=GROUP)
