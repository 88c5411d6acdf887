"""Whether one metric has regressed: the change must be both large and significant."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import scipy  # Its statistics are slow to import, and load on first use.

from fsdbench.reports.core.statistics import Values, log_errors
from fsdbench.reports.render import text

LEVEL = 0.01
"""The significance level of the one-sided tests."""

_COUNT_GROWTH = 1.05
_LOST_POINTS = 1.0
# Fewer pairs than this cannot reach the level, so a far larger loss counts without a test.
_MIN_PAIRS, _LOST_POINTS_WITHOUT_TEST = 7, 5.0
_FSD_GROWTH, _FSD_GROWTH_WITHOUT_TEST = math.log(1.1), math.log(1.5)
# A typical error grows by a quarter of itself, but no less than 1% and no more than 10% is asked.
_ERROR_GROWTH, _MIN_ERROR, _MAX_ERROR = 0.25, math.log(1.01), math.log(1.1)
# Stands for the infinite error of an estimate that diverged or is not positive.
_WORST_ERROR = 50


class Verdict(NamedTuple):
    kind: Literal["same", "improved", "unclear", "regressed"]
    """`unclear`: much worse, but not significantly."""
    text: str


@dataclass(frozen=True)
class Change:
    """One method's rows of one raw table, in an old result folder and in a new one."""

    title: str
    old: pd.DataFrame
    new: pd.DataFrame
    slowdown: float
    """The least ratio of times that counts."""

    def matched(self, keys: Sequence[str], column: str) -> Values:
        """(2, rows): a column's old and new values, where the two have the same seed and keys."""
        both = self.old.merge(self.new, on=["seed", *keys], suffixes=("", " new"))
        if both.empty:
            raise NoMatchError
        return np.asarray(both[[column, f"{column} new"]].to_numpy(float).T)

    def where_positive(self, column: str) -> "Change":
        old, new = (rows[rows[column].astype(float) > 0] for rows in (self.old, self.new))
        return replace(self, old=old, new=new)


class NoMatchError(Exception):
    """A change has no row to compare."""


def of_estimates(change: Change, table: str, keys: Sequence[str], true: str) -> Iterator[Verdict]:
    """Verdicts on the errors of the column `estimate` against the column `true`."""
    with np.errstate(all="ignore"):
        errors = log_errors(change.matched(keys, true), change.matched(keys, "estimate"))
    errors = np.nan_to_num(errors, nan=_WORST_ERROR).clip(-_WORST_ERROR, _WORST_ERROR)
    yield of_errors(f"{change.title}: the factor in {table}", *np.abs(errors))
    # Noise on an estimate that is far too low leaves its factor as it was.
    scatter = np.abs(errors - np.median(errors, axis=1, keepdims=True))
    yield of_errors(f"{change.title}: the scatter about its ratio in {table}", *scatter)


def of_times(what: str, old: Values, new: Values, slowdown: float) -> Verdict:
    """Each value is one round's time, divided by that of the reference workload beside it."""
    ratio = np.median(new) / np.median(old)
    side = "greater" if ratio > 1 else "less"
    p = scipy.stats.mannwhitneyu(new, old, alternative=side).pvalue
    words = f"{what} takes {ratio:.2f} times as long, from {len(old)} and {len(new)} rounds"
    return _judged(words, math.log(ratio), math.log(slowdown), p)


def of_errors(what: str, old: Values, new: Values) -> Verdict:
    """Each value is the size of the logarithm of one pair's error. The two match pair by pair."""
    before, after = float(np.median(old)), float(np.median(new))
    large = min(max(_ERROR_GROWTH * min(before, after), _MIN_ERROR), _MAX_ERROR)
    words = f"{what} went from {text.factor(math.exp(before))} to {text.factor(math.exp(after))}"
    return _judged(words, after - before, large, _paired(new - old, after > before))


def of_accuracies(what: str, old: Values, new: Values) -> Verdict:
    lost = old.mean() - new.mean()
    words = f"{what} went from {old.mean():.2f} to {new.mean():.2f}"
    if np.count_nonzero(old - new) < _MIN_PAIRS and lost >= _LOST_POINTS_WITHOUT_TEST:
        return Verdict("regressed", f"{words}.")
    return _judged(words, lost, _LOST_POINTS, _paired(old - new, lost > 0))


def of_distances(what: str, old: Values, new: Values) -> Verdict:
    """Each value is a true FSD that training has lowered."""
    words = f"{what} went from {text.significant(old.mean())} to {text.significant(new.mean())}"
    with np.errstate(divide="ignore"):
        growth = float(np.log(new.mean() / old.mean()))
    if np.count_nonzero(old - new) < _MIN_PAIRS and growth >= _FSD_GROWTH_WITHOUT_TEST:
        return Verdict("regressed", f"{words}.")
    return _judged(words, growth, _FSD_GROWTH, _paired(new - old, growth > 0))


def of_counts(what: str, old: float, new: float) -> Verdict:
    """For deterministic metrics."""
    words = f"{what} went from {old:,.0f} to {new:,.0f}."
    if new > _COUNT_GROWTH * old:
        return Verdict("regressed", words)
    return Verdict("improved" if old > _COUNT_GROWTH * new else "same", words)


def _paired(differences: Values, upward: bool) -> float:
    if not differences.any():
        return 1
    side = "greater" if upward else "less"
    return float(scipy.stats.wilcoxon(differences, alternative=side).pvalue)


def _judged(words: str, worsening: float, large: float, p: float) -> Verdict:
    words += f" (p = {p:.1g})."
    if worsening >= large:
        return Verdict("regressed" if p < LEVEL else "unclear", words)
    return Verdict("improved" if -worsening >= large and p < LEVEL else "same", words)
