"""Scoring estimates against the truth: rank correlations and calibration, with intervals."""

from collections import defaultdict

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from fsdbench.reports.folder.schema import GROUP
from fsdbench.reports.statistics import (
    RESAMPLES,
    Values,
    kendall,
    log_errors,
    over_resampled_seeds,
    percentile_bounds,
    spearman,
)

SCORES = ("spearman", "kendall", "band_spearman", "factor", "ratio")
BANDS = 6


def fidelity_scores(table: pd.DataFrame) -> pd.DataFrame:
    """A row per method: each score per seed, then averaged, and its 95% interval."""
    rows = []
    for key, group in table.groupby(GROUP):
        seeds = [pairs.sort_values(["task", "lr", "steps"]) for _, pairs in group.groupby("seed")]
        each = [list(scores_of(own["true_fsd"], own["estimate"]).values()) for own in seeds]
        low, high = _interval(seeds, np.mean(each, axis=0))
        row = dict(zip(GROUP, key, strict=True)) | {"seeds": len(seeds), "pairs": len(group)}
        for name, *values in zip(SCORES, np.mean(each, axis=0), low, high, strict=True):
            row |= dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))
        rows.append(row)
    return pd.DataFrame(rows)


def scores_of(true: ArrayLike, estimate: ArrayLike) -> dict[str, float]:
    """`score` for one set of pairs, by name."""
    pairs = np.array([true, estimate], np.float64)[:, None]
    return dict(zip(SCORES, score(*pairs)[0].tolist(), strict=True))


def score(true: Values, estimate: Values) -> Values:
    """The `SCORES` for each row of two (sets, pairs) arrays. NaN where one is undefined.

    `factor` is exp(median |log(estimate / true)|), and `ratio` is exp(median log(estimate / true)).
    An estimate that is not positive is infinitely far off.
    """
    order = true.argsort(axis=1, kind="stable")
    true, estimate = (np.take_along_axis(values, order, axis=1) for values in (true, estimate))
    with np.errstate(divide="ignore", invalid="ignore"):
        bands = [
            spearman(true[:, band], estimate[:, band])
            for band in np.array_split(np.arange(true.shape[1]), BANDS)
        ]
        errors = log_errors(true, estimate)
        scores = [
            spearman(true, estimate),
            kendall(true, estimate),
            np.mean(bands, axis=0),
            np.exp(np.median(np.abs(errors), axis=1)),
            np.exp(np.median(errors, axis=1)),
        ]
    return np.stack(scores, axis=1)


def _interval(seeds: list[pd.DataFrame], scores: Values) -> tuple[Values, Values]:
    """Percentile bootstrap: resample the seeds, then whole training runs within each.

    Pairs along one run are not independent, and a seed's runs share an anchor and a summary.
    Every method gets the same resamples.
    """
    generator = np.random.RandomState(0)
    by_seed = np.stack([_resampled_scores(pairs, generator) for pairs in seeds])
    bounds = np.full((2, len(SCORES)), np.nan)
    for index, values in enumerate(over_resampled_seeds(by_seed, generator).T):
        if SCORES[index] == "band_spearman" and not np.isnan(values).all():
            # A repeated pair agrees with itself, which lifts the correlation within a narrow band.
            values = (values - np.nanmedian(values) + scores[index]).clip(-1, 1)
        bounds[:, index] = percentile_bounds(values)
    return bounds[0], bounds[1]


def _resampled_scores(pairs: pd.DataFrame, generator: np.random.RandomState) -> Values:
    runs = list(pairs.groupby(["task", "lr"]).indices.values())
    scores = np.full((RESAMPLES, len(SCORES)), np.nan)
    if len(runs) < 2:
        return scores
    by_length: dict[int, dict[int, NDArray[np.intp]]] = defaultdict(dict)
    for number, chosen in enumerate(generator.randint(len(runs), size=(RESAMPLES, len(runs)))):
        rows = np.concatenate([runs[run] for run in chosen])
        by_length[len(rows)][number] = rows
    true, estimate = pairs["true_fsd"].to_numpy(), pairs["estimate"].to_numpy()
    for resamples in by_length.values():
        rows = np.stack(list(resamples.values()))
        scores[list(resamples)] = score(true[rows], estimate[rows])
    return scores
