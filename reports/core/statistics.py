"""Statistics of many sets of pairs at once. Each takes two (sets, pairs) arrays.

SciPy's own functions take one set at a time, too slowly for thousands of resamples.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Values: TypeAlias = NDArray[np.float64]

RESAMPLES = 1000


def pearson(x: Values, y: Values) -> Values:
    if x.shape[1] < 2:
        return np.full(len(x), np.nan)
    # Measured from the first, equal values leave exactly nothing, and so have no correlation.
    a, b = (values - values.mean(1, keepdims=True) for values in (x - x[:, :1], y - y[:, :1]))
    return np.asarray((a * b).sum(1) / np.sqrt((a * a).sum(1) * (b * b).sum(1)))


def spearman(x: Values, y: Values) -> Values:
    return pearson(_ranks(x), _ranks(y))


def _ranks(values: Values) -> Values:
    """Ties get their mean rank. By pandas, since SciPy's statistics are slow to import."""
    return np.ascontiguousarray(pd.DataFrame(values).rank(axis=1), np.float64)


def kendall(x: Values, y: Values) -> Values:
    """τ-b, which allows for the ties that resampling makes."""
    agreement, untied_x, untied_y = np.zeros((3, len(x)))
    for lag in range(1, x.shape[1]):
        a, b = (np.sign(values[:, lag:] - values[:, :-lag]) for values in (x, y))
        agreement += np.einsum("ij,ij->i", a, b)
        untied_x += np.einsum("ij,ij->i", a, a)
        untied_y += np.einsum("ij,ij->i", b, b)
    return np.asarray(agreement / np.sqrt(untied_x * untied_y))


def log_errors(true: Values, estimate: Values) -> Values:
    """log(estimate / true). Where only one of them is positive, it is infinitely far from 0."""
    true, estimate = np.maximum(true, 0), np.maximum(estimate, 0)
    return np.where(estimate == true, 0, np.log(estimate / true))


def factor_and_ratio(true: Values, estimate: Values) -> tuple[Values, Values]:
    """exp(median |log(estimate / true)|), and exp(median log(estimate / true))."""
    errors = log_errors(true, estimate)
    return np.exp(np.median(np.abs(errors), axis=1)), np.exp(np.median(errors, axis=1))


def percentile_bounds(resampled: Values) -> Values:
    """The 95% interval of one score's resamples. NaN, if under half of them have the score."""
    defined = resampled[~np.isnan(resampled)]
    if len(defined) < RESAMPLES / 2:
        return np.full(2, np.nan)
    return np.percentile(defined, [2.5, 97.5], method="nearest")


def with_intervals(names: Sequence[str], scores: Values, bounds: Values) -> dict[str, float]:
    """Each score followed by its `_low` and `_high`, from (2, scores) bounds."""
    return {
        f"{name}{suffix}": value
        for name, *values in zip(names, scores, *bounds, strict=True)
        for suffix, value in zip(("", "_low", "_high"), values, strict=True)
    }


def over_resampled_seeds(by_seed: Values, generator: np.random.RandomState) -> Values:
    """From (seeds, resamples, scores) to (resamples, scores): means over seeds drawn anew."""
    which = generator.randint(len(by_seed), size=(RESAMPLES, len(by_seed)))
    resample = np.stack([generator.permutation(RESAMPLES) for _ in by_seed], axis=1)
    return np.asarray(by_seed[which, resample].mean(axis=1))
