"""Scoring self-influence against the PBRF."""

import numpy as np
import pandas as pd

from fsdbench.reports.core import statistics
from fsdbench.reports.core.statistics import Values
from fsdbench.reports.folder.schema import GROUP

SCORES = ("pearson", "spearman", "factor", "ratio")
_MIN_POINTS = 3


def influence_scores(table: pd.DataFrame, intervals: bool = True) -> pd.DataFrame:
    """A row per method and damping: each score per seed, then averaged, and its 95% interval.

    A point is left out where its own solve or the truth's diverged.
    """
    keys, rows = [*GROUP, "method", "damping", "name"], []
    for key, group in table.groupby(keys):
        seeds = [pairs_of(part, "true_influence", "estimate") for _, part in group.groupby("seed")]
        values = np.mean([agreement(*pairs[:, None])[0] for pairs in seeds], axis=0)
        bounds = _interval(seeds) if intervals else np.full((2, len(SCORES)), np.nan)
        row = dict(zip(keys, key, strict=True))
        if row["method"] == "loss":  # It ranks, but is in other units.
            values[SCORES.index("factor") :] = bounds[:, SCORES.index("factor") :] = np.nan
        row |= {
            "seeds": len(seeds),
            "points": len(group),
            "points_diverged": int(group["diverged"].sum()),
            "truths_diverged": int(group["true_influence"].isna().sum()),
            **statistics.with_intervals(SCORES, values, bounds),
            "seconds": group["seconds"].median(),
            "residual": group["residual"].max(),
        }
        rows.append(row)
    return pd.DataFrame(rows)


def swept(table: pd.DataFrame) -> pd.DataFrame:
    """The rows of those methods and seeds that have several dampings."""
    return table[table.groupby(["name", "seed"])["damping"].transform("nunique") > 1]


def truth_stability(table: pd.DataFrame) -> pd.Series:
    """By damping: Spearman of the PBRF's own scores with those at the least damping."""
    truths = swept(table).drop_duplicates(["seed", "damping", "point"])
    wide = truths.pivot(index=["seed", "point"], columns="damping", values="true_influence")
    by_seed = [part.corr("spearman").iloc[0] for _, part in wide.groupby("seed")]
    return pd.concat(by_seed, axis=1).mean(axis=1, skipna=False)


def pairs_of(rows: pd.DataFrame, true: str, estimate: str) -> Values:
    """(2, points)"""
    if "diverged" in rows:
        rows = rows[~rows["diverged"]]
    return np.asarray(rows.sort_values("point")[[true, estimate]].dropna().to_numpy(float).T)


def agreement(true: Values, estimate: Values) -> Values:
    if true.shape[1] < _MIN_POINTS:
        return np.full((len(true), len(SCORES)), np.nan)
    with np.errstate(all="ignore"):
        errors = statistics.log_errors(true, estimate)
        medians = (np.exp(np.median(part, axis=1)) for part in (np.abs(errors), errors))
        return np.stack(
            [statistics.pearson(true, estimate), statistics.spearman(true, estimate), *medians],
            axis=1,
        )


def _interval(seeds: list[Values]) -> Values:
    """Percentile bootstrap over the seeds, and the points within each."""
    generator, by_seed = np.random.RandomState(0), []
    for pairs in seeds:
        chosen = generator.randint(
            max(1, pairs.shape[1]), size=(statistics.RESAMPLES, pairs.shape[1])
        )
        by_seed.append(agreement(*pairs[:, chosen]))
    resampled = statistics.over_resampled_seeds(np.stack(by_seed), generator)
    return np.stack([statistics.percentile_bounds(values) for values in resampled.T], axis=1)


def at_main_damping(rows: pd.DataFrame) -> pd.DataFrame:
    """Without the sweep. A variant is never a headline, so its least damping stands for it."""
    lowest = rows["damping"] == rows.groupby("name")["damping"].transform("min")
    return rows[rows["headline"] | (lowest & (rows["label"] != rows["estimator"]))]
