"""Giving each input value of a draw the distribution that it has in the data.

A Gaussian cannot stand for heavy tails, codes, or a mark for missing values such as −999. So each
column is cut into bins, and the mixture is fitted to the bins' normal scores. A drawn score is
turned into the middle of a bin, at thresholds that give every bin its true share. The state:

    quantiles/values        (d, bins)
    quantiles/thresholds    (d, bins − 1)
"""

from itertools import pairwise

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from fsdbench.estimators.basics.distinct import MIN_EXAMPLES
from fsdbench.estimators.basics.precision import widened
from fsdbench.estimators.core.interface import Context, State

MAX_BINS = 32
_LONG_TAIL = 15  # A Gaussian has about 6.


def quantile_nbytes(columns: int, bins: int, itemsize: int) -> int:
    return columns * (2 * bins - 1) * itemsize


def has_long_tails(rows: Tensor) -> bool:
    """Whether a column's range is many times that of the middle half of its distinct values.

    Counting repeats, a pixel that is hardly ever on would seem to have a tail.
    """
    ordered = widened(_columns(rows)).sort().values
    ranks = torch.nn.functional.pad(ordered.diff() != 0, (1, 0)).cumsum(1)
    quartiles = torch.searchsorted(
        ranks, torch.cat([ranks[:, -1:] // 4, ranks[:, -1:] * 3 // 4], 1)
    )
    is_long = (
        ordered[:, -1] - ordered[:, 0] > _LONG_TAIL * ordered.gather(1, quartiles).diff()[:, 0]
    )
    return bool((is_long & (ranks[:, -1] >= MAX_BINS)).any())


class Bins:
    """They are narrow in the tails, and begin where a column's sorted values make a jump."""

    def __init__(self, rows: Tensor, count: int) -> None:
        ordered, n = rows.flatten(1).T.sort().values.contiguous(), len(rows)
        last = float(ndtri(torch.tensor(MIN_EXAMPLES / n)))
        windows = (n * ndtr(torch.linspace(last, -last, count))).round().long().unique().tolist()
        gaps = ordered.diff()
        starts = [low + gaps[:, low - 1 : high - 1].argmax(1) for low, high in pairwise(windows)]
        self.starts = torch.stack(starts, 1)
        """(d, bins − 1): how many rows lie below each bin but the first."""
        bounds = torch.nn.functional.pad(self.starts, (1, 1))
        bounds[:, -1] = n
        middles = (bounds[:, :-1] + bounds[:, 1:]) // 2
        medians = ordered.gather(1, middles)
        firsts = (middles - MIN_EXAMPLES // 2).clamp(0, n - MIN_EXAMPLES)
        around = torch.stack([ordered.gather(1, firsts + k) for k in range(MIN_EXAMPLES)])
        low, high = (torch.searchsorted(ordered, medians, right=r) for r in (False, True))
        self.values = medians.where(high - low >= MIN_EXAMPLES, around.mean(0))
        """A bin's median if it is a mark or a code, and else the mean of ten values around it."""
        # Equal values get one score, from the middle of their ranks.
        scores = ndtri((low + high) / (2 * n)).to(rows.dtype)
        found = torch.searchsorted(ordered.gather(1, self.starts), _columns(rows), right=True)
        self.scores = scores.gather(1, found).T.reshape(rows.shape)
        """The rows, with a normal score for each value."""

    def state(self, drawn_scores: Tensor, context: Context) -> State:
        """From many draws of the mixture that was fitted to `scores`."""
        places = self.starts * len(drawn_scores) // len(self.scores)
        thresholds = _without_ties(drawn_scores, context).sort().values.gather(1, places)
        return {"quantiles/values": self.values, "quantiles/thresholds": thresholds}


def apply_quantiles(state: State, scores: Tensor, context: Context) -> Tensor:
    bins = torch.searchsorted(
        state["quantiles/thresholds"], _without_ties(scores, context), right=True
    )
    return state["quantiles/values"].gather(1, bins).T.reshape(scores.shape)


def _without_ties(scores: Tensor, context: Context) -> Tensor:
    """Columns with a little noise, so that a threshold can divide the draws of a constant."""
    return _columns(scores + 0.01 * context.normal(*scores.shape))


def _columns(rows: Tensor) -> Tensor:
    return rows.reshape(len(rows), -1).T.contiguous()
