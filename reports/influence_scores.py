"""Scoring self-influence against the PBRF, and rankings against the corrupted labels."""

import math

import numpy as np
import pandas as pd

from fsdbench.reports.folder.schema import GROUP
from fsdbench.reports.statistics import (
    RESAMPLES,
    Values,
    log_errors,
    over_resampled_seeds,
    pearson,
    percentile_bounds,
    spearman,
)

SCORES = ("pearson", "spearman", "factor", "ratio")

_MIN_POINTS = 3


def influence_scores(table: pd.DataFrame, intervals: bool = True) -> pd.DataFrame:
    """A row per method and damping: each score per seed, then averaged, and its 95% interval.

    A point is left out where its own solve or the truth's diverged.
    """
    keys, rows = [*GROUP, "method", "damping", "name"], []
    for key, group in table.groupby(keys):
        seeds = [_pairs(own, "true_influence", "estimate") for _, own in group.groupby("seed")]
        values = np.mean([_score(*pairs[:, None])[0] for pairs in seeds], axis=0)
        bounds = _interval(seeds) if intervals else np.full((2, len(SCORES)), np.nan)
        found = np.stack([values, *bounds], axis=1)
        row = dict(zip(keys, key, strict=True))
        if row["method"] == "loss":  # It ranks, but is in other units.
            found[SCORES.index("factor") :] = np.nan
        row |= {
            "seeds": len(seeds),
            "points": len(group),
            "points_diverged": int(group["diverged"].sum()),
            "truths_diverged": int(group["true_influence"].isna().sum()),
        }
        for name, own in zip(SCORES, found, strict=True):
            row |= dict(zip((name, f"{name}_low", f"{name}_high"), own, strict=True))
        rows.append(
            row | {"seconds": group["seconds"].median(), "residual": group["residual"].max()}
        )
    return pd.DataFrame(rows)


def swept(table: pd.DataFrame) -> pd.DataFrame:
    """The rows of those methods and seeds that have several dampings."""
    return table[table.groupby(["name", "seed"])["damping"].transform("nunique") > 1]


def truth_stability(table: pd.DataFrame) -> pd.Series:
    """By damping: Spearman of the PBRF's own scores with those at the least damping."""
    truths = swept(table).drop_duplicates(["seed", "damping", "point"])
    wide = truths.pivot(index=["seed", "point"], columns="damping", values="true_influence")
    by_seed = [own.corr("spearman").iloc[0] for _, own in wide.groupby("seed")]
    return pd.concat(by_seed, axis=1).mean(axis=1, skipna=False)


def mislabel_scores(table: pd.DataFrame, checks: pd.DataFrame | None) -> pd.DataFrame:
    """A row per method. Its scores are blank if any seed diverged."""
    keys, rows = [*GROUP, "method", "name"], []
    for key, group in table.groupby(keys):
        row = dict(zip(keys, key, strict=True))
        seeds = pd.DataFrame([_found(own) for _, own in group.groupby("seed")])
        row |= {"seeds": len(seeds), "diverged": bool(group["diverged"].any())}
        row |= seeds.mean(skipna=False).to_dict() | {"area_std": seeds["area"].std(skipna=False)}
        row |= {name: group[name].max() for name in ("examples", "chains", "steps")}
        own = None if checks is None else checks[checks["name"] == row["name"]]
        pairs = np.empty((2, 0)) if own is None else _pairs(own, "full", "first_order")
        agreement = dict(zip(SCORES, _score(*pairs[:, None])[0], strict=True))
        row |= {
            "checks": pairs.shape[1],
            "checks_diverged": 0 if own is None else len(own) - pairs.shape[1],
        }
        rows.append(row | {f"check_{name}": agreement[name] for name in ("spearman", "factor")})
    return pd.DataFrame(rows)


def found_curve(rows: pd.DataFrame, inspected: Values) -> Values:
    """The share of the corrupted labels within each share of the ranking, over all seeds."""
    places = np.sort(rows["rank"] / rows["examples"])
    return np.asarray(np.searchsorted(places, inspected + 1e-12) / len(places), np.float64)


def _found(rows: pd.DataFrame) -> dict[str, float]:
    """The area is that under `found_curve`, with a straight rise across each example."""
    if rows["diverged"].any():
        return dict.fromkeys(("area", "best_area", "found_in_10", "found_in_20"), math.nan)
    examples = rows["examples"].iloc[0]
    tenth, fifth = found_curve(rows, np.array([0.1, 0.2]))
    return {
        "area": 1 - (rows["rank"].mean() - 0.5) / examples,
        "best_area": 1 - len(rows) / (2 * examples),
        "found_in_10": 100 * tenth,
        "found_in_20": 100 * fifth,
    }


def _pairs(rows: pd.DataFrame, true: str, estimate: str) -> Values:
    """(2, points)"""
    if "diverged" in rows:
        rows = rows[~rows["diverged"]]
    return np.asarray(rows.sort_values("point")[[true, estimate]].dropna().to_numpy(float).T)


def _score(true: Values, estimate: Values) -> Values:
    if true.shape[1] < _MIN_POINTS:
        return np.full((len(true), len(SCORES)), np.nan)
    with np.errstate(all="ignore"):
        errors = log_errors(true, estimate)
        medians = (np.exp(np.median(own, axis=1)) for own in (np.abs(errors), errors))
        return np.stack([pearson(true, estimate), spearman(true, estimate), *medians], axis=1)


def _interval(seeds: list[Values]) -> Values:
    """Percentile bootstrap over the seeds, and the points within each."""
    generator, by_seed = np.random.RandomState(0), []
    for pairs in seeds:
        chosen = generator.randint(max(1, pairs.shape[1]), size=(RESAMPLES, pairs.shape[1]))
        by_seed.append(_score(*pairs[:, chosen]))
    resampled = over_resampled_seeds(np.stack(by_seed), generator)
    return np.stack([percentile_bounds(values) for values in resampled.T], axis=1)
