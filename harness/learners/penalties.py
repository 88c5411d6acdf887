"""Σᵢ D(θ, θᵢ, pᵢ), the sum over old tasks in equation 2: in a shared pass, batched or by visits."""

import dataclasses
import math
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from fsdbench.estimators import FsdError, Probe, SampledEstimator, Summary
from fsdbench.estimators.basics.footprint import tensors_in
from fsdbench.estimators.basics.randomness import derive_seed
from fsdbench.estimators.core.passes import row_size
from fsdbench.estimators.core.pool import POOL_LIMIT, Pool
from fsdbench.estimators.core.sampled import join_probes, joinable_groups
from fsdbench.estimators.core.together import combined
from fsdbench.estimators.networks.modes import evaluating
from fsdbench.estimators.statistics.examples import choose_rows
from fsdbench.harness.learners.interface import Scenario

_MAX_SLOTS = 32


def summed(
    summaries: Mapping[int, Summary],
    weights: Mapping[int, float],
    visits: int | None,
    network: nn.Module,
    scenario: Scenario,
) -> Callable[[], Tensor]:
    """In batched products where all old tasks are wanted and the estimator can; else by visits."""
    views = {task: scenario.view(network, task) for task in summaries}
    if visits is None and (total := combined([*summaries.values()], [*weights.values()])):
        return partial(total, next(iter(views.values())))

    def term(task: int) -> Tensor:
        value = summaries[task](views[task])
        return value if weights[task] == 1 else weights[task] * value

    return visiting({task: partial(term, task) for task in summaries}, visits, scenario.seed)


def visiting(
    terms: Mapping[int, Callable[[], Tensor]], visits: int | None, seed: int
) -> Callable[[], Tensor]:
    """The sum of the terms, from `visits` of them a call, rescaled. None: from all.

    The order is random, and no term comes again before every term has come.
    """
    count = min(len(terms), visits or len(terms))

    def turns() -> Iterator[int]:
        shuffler = random.Random(derive_seed(seed, "visits", len(terms)))
        while True:
            yield from shuffler.sample(list(terms), len(terms))

    order = turns()

    def penalty() -> Tensor:
        values = [terms[next(order)]() for _ in range(count)]
        if not all(value.requires_grad for value in values):
            raise FsdError("The estimate has no gradient, so it cannot serve as a penalty.")
        return torch.stack(values).sum() * (len(terms) / count)

    return penalty


@dataclass(frozen=True)
class _Group:
    """Old tasks whose probes can go through the network together."""

    slots: list[Probe]
    """Each has the same number of rows from every task, task by task."""
    columns: Tensor | None
    """(rows, classes): where each row's head is."""
    tasks: int


class SharedPass:
    """The sum for sampled estimators: `rows` from each old task, all in one forward pass.

    Its pool holds one large draw from each task, dealt out at random to the slots of many steps.
    """

    def __init__(
        self, summaries: Mapping[int, Summary], rows: int, network: nn.Module, scenario: Scenario
    ) -> None:
        self._summaries, self._rows = summaries, rows
        self._network, self._scenario = network, scenario
        self._calls = 0
        task, first = next(iter(summaries.items()))
        assert isinstance(first.estimator, SampledEstimator)
        self._distance = first.distance
        trial = self._draw(task, 0, rows)
        nbytes = len(summaries) * sum(tensor.nbytes for tensor in tensors_in(trial))
        self._slots = max(1, min(_MAX_SLOTS, POOL_LIMIT // (2 * nbytes)))
        self.cycle = self._slots * first.estimator.reuse
        """Calls from one refill of the pool to the next."""
        self._pool: Pool[list[_Group]] = Pool(1, self.cycle)
        self._row_size = row_size(first.anchor, trial.inputs, first.context_for(first.anchor, 0))

    def __call__(self) -> Tensor:
        groups = self._pool.take(self._calls, lambda refill: list(self._fill(refill)))
        slot, self._calls = self._calls % self._slots, self._calls + 1
        with evaluating(self._network, self._scenario.device):
            first, *others = (self._value(group, slot) for group in groups)
        return sum(others, first)

    def _value(self, group: _Group, slot: int) -> Tensor:
        probe = group.slots[slot]
        if group.columns is None:
            return group.tasks * probe.distance(self._network, self._row_size, self._distance)
        outputs = probe.run_bounded(self._network, self._row_size).gather(1, group.columns)
        wanted = probe.outputs if probe.head is None else probe.head(probe.outputs)
        return group.tasks * self._distance(wanted, outputs)

    def _fill(self, refill: int) -> Iterator[_Group]:
        drawn = {t: self._draw(t, refill, self._slots * self._rows) for t in self._summaries}
        device, classes = self._scenario.device, self._scenario.classes
        for probes in joinable_groups(drawn):
            shape = len(probes), self._slots, self._rows
            by_slot = torch.arange(math.prod(shape), device=device).view(shape).transpose(0, 1)
            pool = join_probes(list(probes.values())).select(by_slot.flatten())
            size = len(probes) * self._rows
            slots = [pool.select(slice(at, at + size)) for at in range(0, len(pool.inputs), size)]
            columns = None
            if self._scenario.multi_head:
                starts = torch.tensor([self._scenario.head(task).start for task in probes])
                columns = starts.repeat_interleave(self._rows)[:, None] + torch.arange(classes)
                columns = columns.to(device)
            yield _Group(slots, columns, len(probes))

    def _draw(self, task: int, refill: int, rows: int) -> Probe:
        """Exactly `rows`, in random order. A store of fewer examples gives each several times."""
        summary = self._summaries[task]
        assert isinstance(summary.estimator, SampledEstimator)
        context = summary.context_for(summary.anchor, refill)
        estimator = dataclasses.replace(summary.estimator, samples=rows)
        with torch.no_grad():
            probe = estimator.draw(summary.state, summary.anchor, context)
        return probe.select(choose_rows(len(probe.inputs), rows, context))
