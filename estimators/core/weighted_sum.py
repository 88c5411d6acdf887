"""Several summaries at once: Σᵢ wᵢ D(θ, θᵢ, pᵢ), as in equation 2.

`Penalty`, `estimate_together` and the continual learners all use this sum. Each summary takes the
first of these ways that is open to it:

1. With `samples`, sampled summaries share one pool, and one forward pass a call.
2. Summaries of an estimator that has `combine` are estimated in a few batched products.
3. Other sampled summaries draw from their own pools, and share forward passes.
4. The rest are called one by one.
"""

import random
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from fsdbench.estimators.basics.archive import checksum
from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.basics.footprint import tensors_in
from fsdbench.estimators.basics.options import checked
from fsdbench.estimators.basics.precision import wide
from fsdbench.estimators.basics.randomness import derive_seed
from fsdbench.estimators.core.guard import ModelLayout
from fsdbench.estimators.core.interface import Estimator, Sum, Term
from fsdbench.estimators.core.passes import fits_at_once, row_size
from fsdbench.estimators.core.sampled import (
    POOL_LIMIT,
    Pool,
    Probe,
    SampledEstimator,
    choose_rows,
    join_probes,
    joinable_groups,
    shares_passes,
)
from fsdbench.estimators.core.summary import BoundCall, Summary
from fsdbench.estimators.networks.running import LOCK, Head, evaluating, tensors_of

_MAX_SLOTS = 32


def estimate_together(summaries: Sequence[Summary], model: nn.Module) -> Tensor:
    """`summary(model)` for each summary, as a vector. Sampled ones share a forward pass.

    Args:
        summaries: One or more, from `fit` or `load`.
        model: The network to compare with each of their anchors.
    """
    if not summaries:
        raise FsdError("estimate_together needs at least one summary.")
    return torch.stack(WeightedSum(summaries).each(model, range(len(summaries))))


def checked_term(summary: object, strength: object) -> tuple[Summary, float]:
    """One term of a sum, as a user gave it."""
    if not isinstance(summary, Summary):
        raise FsdError(
            f"Pass summaries from fit, each as an argument, not a {type(summary).__name__}."
        )
    return summary, checked("A strength", NonNegativeFloat, strength)


def total_nbytes(summaries: Iterable[Summary]) -> int:
    """All that must be kept for these summaries. Equal anchors count once.

    Args:
        summaries: From `fit` or `load`.
    """
    anchors, states = {}, 0
    for summary in summaries:
        anchors[checksum(tensors_of(summary.anchor))] = summary.anchor_nbytes
        states += summary.nbytes - summary.anchor_nbytes
    return states + sum(anchors.values())


class WeightedSum:
    """It holds draws and products of the summaries as they are now. After a move, make another.

    Args:
        summaries: The terms.
        samples: Rows a call for all sampled summaries together. None: each has its own.
        heads: For a network with all tasks' outputs, the columns that each anchor has. The sum then
            serves just the network of its first call.
        visits: How many terms outside the shared pool a call estimates. None: all. The order is
            random, and no term comes again before every term has come.
        seed: For that order.
        resumable: Whether each call must give what the summaries' own calls of that number would.
            If not, `combine` may draw its rows from one running stream.
        calls: How many will be made, if that is known. The shared pool draws no further ahead.
    """

    def __init__(
        self,
        summaries: Sequence[Summary],
        samples: int | None = None,
        *,
        heads: Sequence[slice] | None = None,
        visits: int | None = None,
        seed: int = 0,
        resumable: bool = True,
        calls: int | None = None,
    ) -> None:
        self._summaries, self._heads, self._visits = list(summaries), heads, visits
        self._views: list[nn.Module] = []
        self._resumable = resumable
        pooled = [i for i, one in enumerate(summaries) if samples and shares_passes(one.estimator)]
        self._pool = None
        if samples and pooled:
            self._pool = _SharedPool(self._summaries, pooled, samples, heads, calls)
        self._others = [index for index in range(len(summaries)) if index not in pooled]
        self._turns = _turns(self._others, seed)

    @cached_property
    def _batches(self) -> list["_Batch"]:
        """Made on first use, since `estimate_together` makes a sum for each call and needs none."""
        alike: dict[Hashable, list[int]] = defaultdict(list)
        for index in self._others:
            alike[self._summaries[index].estimator, self._summaries[index].distance].append(index)
        return [_Batch(self._summaries, members, self._resumable) for members in alike.values()]

    def __call__(self, model: nn.Module, weights: Sequence[float]) -> Tensor:
        """A 0-dim tensor. Each summary that takes part advances its `calls`."""
        with LOCK:
            parts = [self._from_pool(self._pool, model, weights)] if self._pool else []
            singles, share = [], 1.0
            if self._visits is not None and self._others:
                singles = list(islice(self._turns, min(self._visits, len(self._others))))
                share = len(self._others) / len(singles)
            else:
                for batch in self._batches:
                    if (value := self._batched(batch, model, weights)) is None:
                        singles += batch.members
                    else:
                        parts.append(value)
            for index, value in zip(singles, self.each(model, singles), strict=True):
                parts.append(_times(share * weights[index], value))
        return parts[0] if len(parts) == 1 else torch.stack(parts).sum()

    def each(self, model: nn.Module, indices: Sequence[int]) -> list[Tensor]:
        """The values of these summaries' next calls."""
        values: dict[int, Tensor] = {}
        sampled: dict[int, Summary] = {}
        for place, index in enumerate(indices):
            summary = self._summaries[index]
            if self._heads is None and shares_passes(summary.estimator):
                sampled[place] = summary
            else:
                values[place] = summary(self._view(model, index))
        if sampled:
            values |= _in_shared_passes(sampled, model)
        return [values[place] for place in range(len(indices))]

    def _from_pool(self, pool: "_SharedPool", model: nn.Module, weights: Sequence[float]) -> Tensor:
        members = [self._summaries[index] for index in pool.members]
        layout, call = self._checked(model, pool.members), max(one.calls for one in members)
        with evaluating(layout.model, members[0].context.device, layout.modules):
            value = pool.value(layout, call, weights)
        for summary in members:
            summary.calls = call + 1
        members[0].guard.check_value(value, model, "Penalty")
        return value

    def _batched(
        self, batch: "_Batch", model: nn.Module, weights: Sequence[float]
    ) -> Tensor | None:
        if not batch.is_possible:
            return None
        layout, first = self._checked(model, batch.members), self._summaries[batch.members[0]]
        if (total := batch.sum_for([weights[index] for index in batch.members])) is None:
            return None
        with evaluating(layout.model, first.context.device, layout.modules):
            value = total(self._view(layout.model, batch.members[0]))
        for index in batch.members:
            self._summaries[index].calls += 1
        first.guard.check_value(value, model, first.name)
        return value

    def _checked(self, model: nn.Module, indices: Sequence[int]) -> ModelLayout:
        """One walk over the model serves all these summaries' guards."""
        if self._heads is not None:
            self._view(model, 0)
            return ModelLayout(model)
        layout = None
        for index in indices:
            layout = self._summaries[index].guard.check(model, layout)
        assert layout is not None
        return layout

    def _view(self, model: nn.Module, index: int) -> nn.Module:
        if self._heads is None:
            return model
        if not self._views:
            views = [Head(model, head.start, head.stop) for head in self._heads]
            for summary, view in zip(self._summaries, views, strict=True):
                summary.guard.check(view)
            self._views = [*views]
        return self._views[index]


def _times(factor: float, value: Tensor) -> Tensor:
    return value if factor == 1 else factor * value


def _turns(indices: list[int], seed: int) -> Iterator[int]:
    shuffler = random.Random(derive_seed(seed, "visits", len(indices)))
    while True:
        yield from shuffler.sample(indices, len(indices))


def _in_shared_passes(summaries: Mapping[int, Summary], model: nn.Module) -> dict[int, Tensor]:
    """Each summary draws from its own pool, and probes of one form go through the model at once."""
    alike: dict[Hashable, dict[int, Probe]] = defaultdict(dict)
    calls: dict[int, BoundCall] = {}
    values, layout = {}, None
    with LOCK:
        for key, summary in summaries.items():
            calls[key] = summary.bind(model, earlier=layout)
            summary.calls, layout = summary.calls + 1, calls[key].layout
        assert layout is not None
        with evaluating(layout.model, summary.context.device, layout.modules):
            for key, (anchor, _, context, own) in calls.items():
                summary = summaries[key]
                with summary.running_anchor():
                    probe = _sampler(summary).probe(summary.state, anchor, context)
                alike[summary.selection, own.model][key] = probe
            for group in chain.from_iterable(map(joinable_groups, alike.values())):
                (anchor, view, context, _), probes = calls[next(iter(group))], [*group.values()]
                size = row_size(anchor, probes[0].inputs, context)
                rows = [len(probe.inputs) for probe in probes]
                outputs = None
                if probes[0].head is None and fits_at_once(sum(rows), size):
                    outputs = iter(join_probes(probes).run(view).split(rows))
                for key, probe in group.items():
                    distance = summaries[key].distance
                    if outputs is not None:
                        value = distance(probe.outputs, next(outputs), probe.weights)
                    else:
                        value = probe.distance(view, size, distance)
                    values[key] = summaries[key].finish(value, model)
    return values


class _Batch:
    """Summaries of one estimator and distance, and what its `combine` has made of them."""

    def __init__(self, summaries: Sequence[Summary], members: list[int], resumable: bool) -> None:
        self.members, self._resumable = members, resumable
        self._summaries = [summaries[index] for index in members]
        first = self._summaries[0]
        # A subclass that changes `estimate` inherits a `combine` that gives something else.
        kinds = (vars(kind) for kind in type(first.estimator).__mro__)
        latest = next(kind for kind in kinds if {"combine", "estimate"} & kind.keys())
        self.is_possible = (
            latest.get("combine", Estimator.combine) is not Estimator.combine
            and (len(members) > 1 or not resumable)
            and first.context.dtype.itemsize >= 4
            and all(one.selection.view(one.anchor) is one.anchor for one in self._summaries)
            # It copies the anchors and the states, which only pays for small networks.
            and not any(one.shared for one in self._summaries)
            and sum(one.nbytes for one in self._summaries) <= POOL_LIMIT
        )
        self._weights: list[float] | None = None
        self._sum: Sum | None = None

    def sum_for(self, weights: list[float]) -> Sum | None:
        """Combining takes longer than a call, so it waits while the weights keep changing."""
        if self._weights not in (None, weights):
            self._sum = None
        elif self._sum is None:
            self._sum = self._combined(weights)
            self.is_possible = self._sum is not None
        self._weights = weights
        return self._sum

    def _combined(self, weights: list[float]) -> Sum | None:
        terms = [
            Term(one.state, one.anchor, one.context.at(0), weight * one.scale)
            for one, weight in zip(self._summaries, weights, strict=True)
        ]
        with torch.inference_mode(False), torch.no_grad():
            total = self._summaries[0].estimator.combine(terms)
            if total is not None and self._resumable:
                total(terms[0].anchor)
                if any(term.context.has_drawn for term in terms):
                    return None
        return total


@dataclass
class _Group:
    """Summaries whose probes can go through the network together."""

    members: list[int]
    slots: list[Probe]
    """Each has the same number of rows from every member, one member after another."""
    size: int
    """The numbers that the network computes for a row."""
    columns: Tensor | None
    """(rows, classes): where each row's head is."""
    by_row: tuple[list[float], Tensor] | None = None
    """The members' latest weights, if they differ, and the same for each row."""


class _SharedPool:
    """One large draw from each member, dealt out to the slots of many calls."""

    def __init__(
        self,
        summaries: Sequence[Summary],
        members: list[int],
        samples: int,
        heads: Sequence[slice] | None,
        calls: int | None,
    ) -> None:
        self._summaries, self.members, self._heads = summaries, members, heads
        self._rows = -(-samples // len(members))
        """From each member, in each call."""
        trial = self._draw(members[0], 0, self._rows)
        nbytes = len(members) * sum(tensor.nbytes for tensor in tensors_in(trial))
        self._slots = max(1, min(_MAX_SLOTS, calls or _MAX_SLOTS, POOL_LIMIT // (2 * nbytes)))
        reuse = min(_sampler(summaries[index]).reuse for index in members)
        self._pool: Pool[list[_Group]] = Pool(1, self._slots * reuse)

    def value(self, layout: ModelLayout, call: int, weights: Sequence[float]) -> Tensor:
        """Its rows depend on the number of the `call` alone."""
        groups, slot = self._pool.take(call, self._fill), call % self._slots
        first, *others = (self._value(layout, group, slot, weights) for group in groups)
        return sum(others, first)

    def _value(
        self, layout: ModelLayout, group: _Group, slot: int, weights: Sequence[float]
    ) -> Tensor:
        summary, probe = self._summaries[group.members[0]], group.slots[slot]
        factors = [weights[index] * self._summaries[index].scale for index in group.members]
        factor = len(factors) * factors[0]
        if len(set(factors)) > 1:
            if group.by_row is None or group.by_row[0] != factors:
                with torch.inference_mode(False):
                    each = torch.tensor(factors, dtype=wide(summary.context.dtype))
                    by_row = each.repeat_interleave(self._rows).to(probe.inputs.device)
                group.by_row = factors, by_row
            both = group.by_row[1] if probe.weights is None else group.by_row[1] * probe.weights
            probe, factor = replace(probe, weights=both, normalize=False), len(factors)
        if group.columns is None:
            view = summary.guard.view(layout)
            return _times(factor, probe.distance(view, group.size, summary.distance))
        outputs = probe.run_bounded(layout.model, group.size).gather(1, group.columns)
        wanted = probe.outputs if probe.head is None else probe.head(probe.outputs)
        return _times(factor, summary.distance(wanted, outputs, probe.weights))

    def _fill(self, refill: int) -> list[_Group]:
        alike: dict[Hashable, dict[int, Probe]] = defaultdict(dict)
        for index in self.members:
            key = self._summaries[index].selection, self._summaries[index].distance
            alike[key][index] = self._draw(index, refill, self._slots * self._rows)
        return [self._dealt(group) for drawn in alike.values() for group in joinable_groups(drawn)]

    def _dealt(self, probes: dict[int, Probe]) -> _Group:
        summary, rows, columns = self._summaries[next(iter(probes))], self._rows, None
        slots = [
            join_probes([probe.select(slice(at, at + rows)) for probe in probes.values()])
            for at in range(0, self._slots * rows, rows)
        ]
        if (heads := self._heads) is not None:
            each = torch.stack([torch.arange(heads[i].start, heads[i].stop) for i in probes])
            columns = each.repeat_interleave(rows, 0).to(slots[0].inputs.device)
        size = row_size(summary.selection.view(summary.anchor), slots[0].inputs, summary.context)
        return _Group(list(probes), slots, size, columns)

    def _draw(self, index: int, refill: int, rows: int) -> Probe:
        """Exactly `rows`, in random order. A store of fewer examples gives each several times."""
        summary = self._summaries[index]
        anchor, context = summary.selection.view(summary.anchor), summary.context.at(refill)
        estimator = replace(_sampler(summary), samples=rows)
        with torch.no_grad(), evaluating(anchor, context.device):
            probe = estimator.draw(summary.state, anchor, context)
        return probe.select(choose_rows(len(probe.inputs), rows, context))


def _sampler(summary: Summary) -> SampledEstimator:
    assert isinstance(summary.estimator, SampledEstimator)
    return summary.estimator
