"""The sum of several sampled estimates, from one pool and one forward pass."""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.footprint import tensors_in
from fsdbench.estimators.core.passes import row_size
from fsdbench.estimators.core.pool import POOL_LIMIT, Pool, choose_rows
from fsdbench.estimators.core.sampled import Probe, SampledEstimator, join_probes, joinable_groups
from fsdbench.estimators.core.summary import Summary
from fsdbench.estimators.networks.modes import evaluating
from fsdbench.estimators.networks.survey import Survey

_MAX_SLOTS = 32


@dataclass(frozen=True)
class _Group:
    """Summaries of one weight, whose probes can go through the network together."""

    first: int
    weight: float
    """Of the mean over all its rows."""
    slots: list[Probe]
    """Each has the same number of rows from every summary, one summary after another."""
    columns: Tensor | None
    """(rows, classes): where each row's head is."""


class SharedPass:
    """The pool holds one large draw from each summary, dealt out to the slots of many calls.

    Args:
        summaries: Of estimators that `shares_passes`.
        weights: One for each.
        rows: From each summary, in each call.
        heads: For a network with all tasks' outputs, the columns that each anchor has.
    """

    def __init__(
        self,
        summaries: Sequence[Summary],
        weights: Sequence[float],
        rows: int,
        heads: Sequence[slice] | None = None,
    ) -> None:
        self._summaries, self._weights, self._rows, self._heads = summaries, weights, rows, heads
        trial = self._draw(0, 0, rows)
        nbytes = len(summaries) * sum(tensor.nbytes for tensor in tensors_in(trial))
        self._slots = max(1, min(_MAX_SLOTS, POOL_LIMIT // (2 * nbytes)))
        self.cycle = self._slots * min(_sampler(summary).reuse for summary in summaries)
        """Calls from one refill of the pool to the next."""
        self._pool: Pool[list[_Group]] = Pool(1, self.cycle)
        self._sizes: dict[int, int] = {}

    def __call__(self, model: nn.Module, call: int, survey: Survey | None = None) -> Tensor:
        """The weighted sum. Its rows depend on the number of the `call` alone."""
        groups = self._pool.take(call, lambda refill: list(self._fill(refill)))
        survey, slot = self._summaries[0]._survey(model, survey), call % self._slots
        with evaluating(survey.model, groups[0].slots[0].inputs.device, survey.modules):
            first, *others = (self._value(model, survey, group, slot) for group in groups)
        return sum(others, first)

    def _value(self, model: nn.Module, survey: Survey, group: _Group, slot: int) -> Tensor:
        summary, probe = self._summaries[group.first], group.slots[slot]
        view, size = summary._view(summary._survey(model, survey)), self._sizes[group.first]
        if group.columns is None:
            return group.weight * probe.distance(view, size, summary.distance)
        outputs = probe.run_bounded(view, size).gather(1, group.columns)
        wanted = probe.outputs if probe.head is None else probe.head(probe.outputs)
        return group.weight * summary.distance(wanted, outputs, probe.weights)

    def _fill(self, refill: int) -> Iterator[_Group]:
        alike: dict[Hashable, dict[int, Probe]] = defaultdict(dict)
        for index, summary in enumerate(self._summaries):
            key = summary.selection, summary.distance, self._weights[index] * summary.scale
            alike[key][index] = self._draw(index, refill, self._slots * self._rows)
        for drawn in alike.values():
            yield from map(self._dealt, joinable_groups(drawn))

    def _dealt(self, probes: dict[int, Probe]) -> _Group:
        first, rows = next(iter(probes)), self._rows
        slots = [
            join_probes([probe.select(slice(at, at + rows)) for probe in probes.values()])
            for at in range(0, self._slots * rows, rows)
        ]
        summary, columns, device = self._summaries[first], None, slots[0].inputs.device
        if (heads := self._heads) is not None:
            each = torch.stack([torch.arange(heads[i].start, heads[i].stop) for i in probes])
            columns = each.repeat_interleave(self._rows, 0).to(device)
        anchor, context = summary.selection.view(summary.anchor), summary._context
        self._sizes[first] = row_size(anchor, slots[0].inputs, context)
        return _Group(first, len(probes) * self._weights[first] * summary.scale, slots, columns)

    def _draw(self, index: int, refill: int, rows: int) -> Probe:
        """Exactly `rows`, in random order. A store of fewer examples gives each several times."""
        summary = self._summaries[index]
        context = summary.context_for(summary.anchor, refill)
        estimator = dataclasses.replace(_sampler(summary), samples=rows)
        anchor = summary.selection.view(summary.anchor)
        with torch.no_grad(), evaluating(anchor, context.device):
            probe = estimator.draw(summary.state, anchor, context)
        return probe.select(choose_rows(len(probe.inputs), rows, context))


def _sampler(summary: Summary) -> SampledEstimator:
    assert isinstance(summary.estimator, SampledEstimator)
    return summary.estimator
