"""The sum of summaries as `minimize` sees it: draws to train on, and others to judge by."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Set, Sized
from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.basics.progress import track
from fsdbench.estimators.basics.randomness import derive_seed
from fsdbench.estimators.core.heads import compact_outputs
from fsdbench.estimators.core.passes import PASS_LIMIT, row_size
from fsdbench.estimators.core.sampled import Probe, SampledEstimator, shares_passes
from fsdbench.estimators.core.summary import Summary
from fsdbench.estimators.core.weighted_sum import WeightedSum, checked_term
from fsdbench.estimators.networks.running import evaluating

_FEWEST_ROWS, _MOST_ROWS = 4, 256
_FEWEST_DRAWS, _JUDGING_DRAWS = 4, 32


def weighted_terms(
    summaries: Sequence[Summary], strengths: Sequence[float] | None
) -> list[tuple[Summary, float]]:
    """Checked, and without those of strength 0."""
    if not summaries:
        raise FsdError("There is nothing to minimize: pass at least one summary.")
    if strengths is None:
        strengths = [1.0] * len(summaries)
    is_list = isinstance(strengths, Sized) and not isinstance(strengths, Mapping | Set)
    if not is_list or len(strengths) != len(summaries):
        raise FsdError(f"strengths must list a number for each of the {len(summaries)} summaries.")
    terms = [term for term in map(checked_term, summaries, strengths) if term[1]]
    if not terms:
        raise FsdError("There is nothing to minimize: all strengths are 0.")
    return terms


class Objective:
    """For a training of so many `steps`. The summaries themselves are not advanced."""

    def __init__(self, terms: Sequence[tuple[Summary, float]], steps: int) -> None:
        self._count = min(max(steps // 8, _FEWEST_DRAWS), _JUDGING_DRAWS)
        self._strengths = [strength for _, strength in terms]
        self._training, self._judging = list[_Draws](), list[_Draws]()
        for summary, _ in terms:
            rows = _rows_of(summary)
            uses_all = getattr(summary.estimator, "samples", None) is None
            self._training.append(_Draws(summary, "minimizing", rows, steps))
            self._judging.append(
                _Draws(summary, "judging", None if uses_all else rows, self._count)
            )
        self._checks = [_real_networks(summary) for summary, _ in terms]
        self.is_random = False
        """Whether `judged` has seen an estimate vary between draws."""

    def terms(self, model: nn.Module, step: int) -> Iterator[tuple[float, Tensor]]:
        """Each strength and estimate, one at a time, so that the caller can free its graph."""
        for strength, draws in zip(self._strengths, self._training, strict=True):
            yield strength, draws(model, step)

    def judged(self, model: nn.Module, most_draws: int | None = None) -> float:
        """The sum, on draws that `terms` never gives, and on the same ones each time."""
        each = zip(self._strengths, self._judging, strict=True)
        return sum(strength * self._mean(draws, model, most_draws) for strength, draws in each)

    def checked(self, model: nn.Module) -> float | None:
        """The same, with the real networks in place of approximations. None if there are none."""
        if not any(self._checks):
            return None
        each = zip(self._strengths, self._judging, self._checks, strict=True)
        return sum(
            s * (real(model) if real else self._mean(draws, model)) for s, draws, real in each
        )

    @torch.no_grad()
    def _mean(self, draws: "_Draws", model: nn.Module, most_draws: int | None = None) -> float:
        values: list[float] = []
        for number in track(range(min(self._count, most_draws or self._count)), "judging"):
            values.append(float(draws(model, number)))
            if number == 1 and math.isclose(*values, rel_tol=1e-6):
                return fmean(values)
        self.is_random = True
        return fmean(values)


class _Draws:
    """A summary's estimates by their number, with random numbers of their own for each `use`."""

    def __init__(self, summary: Summary, use: str, rows: int | None, count: int) -> None:
        estimator = summary.estimator
        if isinstance(estimator, SampledEstimator):
            estimator = replace(estimator, reuse=1)  # An optimizer memorizes rows that come again.
        self._twin = summary.restarted(estimator, derive_seed(summary.seed, use))
        self._sum = WeightedSum([self._twin], rows, calls=count)

    def __call__(self, model: nn.Module, number: int) -> Tensor:
        self._twin.calls = number
        return self._sum(model, [1.0])


def _rows_of(summary: Summary) -> int | None:
    """For one step. The default of `samples` may be far too many for a large network."""
    estimator, context = summary.estimator, summary.context.at(0)
    if not shares_passes(estimator):
        return None
    anchor, rows = summary.selection.view(summary.anchor), estimator.samples
    with torch.no_grad(), evaluating(anchor, context.device), summary.running_anchor():
        if rows == type(estimator).samples:
            few = replace(estimator, samples=_FEWEST_ROWS).draw(summary.state, anchor, context)
            room = max(PASS_LIMIT // row_size(anchor, few.inputs, context), _FEWEST_ROWS)
            rows = min(rows or _MOST_ROWS, room)
        assert rows is not None
        if type(estimator).samples is None:  # It stores its rows, and may have fewer.
            probe = replace(estimator, samples=rows).draw(summary.state, anchor, context)
            rows = min(rows, len(probe.inputs))
    return rows


@torch.no_grad()
def _real_networks(summary: Summary) -> Callable[[nn.Module], float] | None:
    """The true FSD on the estimator's `inputs_for_check`, if it has some."""
    anchor, context = summary.selection.view(summary.anchor), summary.context
    context = replace(context, stream="checking")
    with evaluating(anchor, context.device), summary.running_anchor():
        if (inputs := summary.estimator.inputs_for_check(summary.state, anchor, context)) is None:
            return None
        outputs, head = compact_outputs(anchor, inputs)
        probe, size = Probe(inputs, outputs, head=head), row_size(anchor, inputs, context)

    @torch.no_grad()
    def fsd(model: nn.Module) -> float:
        view = summary.bind(model).model
        with evaluating(view, context.device):
            return summary.scale * float(probe.distance(view, size, summary.distance))

    return fsd
