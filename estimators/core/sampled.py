"""Estimators that run the model on drawn inputs.

Drawing costs more than evaluating, so a pool lets each draw serve several calls.
"""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import InitVar, dataclass, field, replace
from functools import partial
from typing import Generic, TypeGuard, TypeVar

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.basics.footprint import tensors_in
from fsdbench.estimators.basics.options import Count
from fsdbench.estimators.basics.precision import widened
from fsdbench.estimators.core.heads import OutputLayer
from fsdbench.estimators.core.interface import Context, Estimator, State
from fsdbench.estimators.core.passes import fits_at_once, in_passes, row_size
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.networks.running import Network, evaluating, forward, pinned
from fsdbench.estimators.tracing.gating import Gate, join_gates, record_gates, run_gated

POOL_LIMIT = 2**29
"""Bytes that a pool may hold, unless one draw alone has more."""

Draw = TypeVar("Draw")


@dataclass
class Pool(Generic[Draw]):
    """Calls take turns among `slots` draws, each of which is replaced after `reuse` turns.

    So neighbouring steps of an optimizer see different rows. A draw depends on its number alone,
    not on which calls came before. Draws that do not fit are made again at each turn.
    """

    slots: int
    reuse: int
    held: dict[int, tuple[int, Draw]] = field(default_factory=dict)
    capacity: int = 1

    def take(self, call: int, draw: Callable[[int], Draw]) -> Draw:
        """What serves the call of this number. `draw` makes the draw of a given number."""
        slot = call % self.slots
        number = call // (self.slots * self.reuse) * self.slots + slot
        if slot not in self.held or self.held[slot][0] != number:
            self.held.pop(slot, None)
            if len(self.held) >= self.capacity:
                del self.held[max(self.held)]  # So that the others stay until their next turn.
            # A draw made during evaluation may later serve a training step.
            with torch.inference_mode(False), torch.no_grad():
                self.held[slot] = number, draw(number)
            nbytes = sum(tensor.nbytes for tensor in tensors_in(self.held[slot]))
            self.capacity = max(1, POOL_LIMIT // nbytes)
        return self.held[slot][1]


def choose_rows(stored: int, samples: int, context: Context) -> Tensor:
    """`samples` random row numbers. No row comes again before every row has come."""
    rounds = [
        torch.randperm(stored, generator=context.generator, device=context.device)
        for _ in range(-(-samples // stored))
    ]
    return torch.cat(rounds)[:samples]


_MAX_POOLED_PROBES = 16


@dataclass(frozen=True)
class Probe:
    """Drawn inputs, on which a model is compared with the anchor.

    Args:
        inputs: A row for each example.
        outputs: The anchor's outputs on them.
        gates: What replaces the model's activations, if anything does.
        gates_from: In place of `gates` that are too many to hold: the network that has them.
        head: If it is set, `outputs` holds only what this turns into the anchor's outputs.
        weights: One for each row, on any scale. The estimate is then the weighted mean.
        normalize: False leaves the weights as they are, for those that are 1 on average over many
            draws. Dividing them by one draw's mean would bias the estimate.
    """

    inputs: Tensor
    outputs: Tensor
    gates: tuple[Gate, ...] | None = None
    gates_from: nn.Module | None = None
    head: OutputLayer | None = None
    weights: Tensor | None = None
    normalize: InitVar[bool] = True

    def __post_init__(self, normalize: bool) -> None:
        if self.weights is None or not normalize:
            return
        weights = widened(torch.as_tensor(self.weights, device=self.inputs.device).detach() * 1.0)
        if weights.shape != self.inputs.shape[:1]:
            raise FsdError(
                f"A probe of {len(self.inputs)} rows needs as many weights, not a tensor of shape "
                f"{tuple(weights.shape)}."
            )
        if not (weights.min() >= 0 and 0 < weights.mean() < torch.inf):
            raise FsdError("A probe's weights must be finite, not negative, and not all zero.")
        object.__setattr__(self, "weights", weights / weights.mean())

    def distance(self, model: nn.Module, size: int, distance: Distance) -> Tensor:
        """The mean distance between the anchor and the model on these inputs, in bounded memory.

        `size` is how many numbers the model computes for each row.
        """
        if (head := self.head) is None:
            return distance(self.outputs, self.run_bounded(model, size), self.weights)
        if fits_at_once(self.inputs.shape[0], size):
            return distance(head(self.outputs), self.run(model), self.weights)
        network = pinned(model, self.inputs.device)

        def total(rows: slice) -> Tensor:
            part = self.select(rows)
            mean = distance(head(part.outputs), part.run(network), part.weights)
            return len(part.inputs) * mean[None]

        return in_passes(total, len(self.inputs), size).sum() / len(self.inputs)

    def run(self, model: Network) -> Tensor:
        """The model's counterpart of `outputs`."""
        gates = self.gates
        if self.gates_from is not None:
            with evaluating(self.gates_from, self.inputs.device):
                gates = record_gates(self.gates_from, self.inputs)[1]
        return (
            forward(model, self.inputs) if gates is None else run_gated(model, self.inputs, gates)
        )

    def run_bounded(self, model: nn.Module, size: int) -> Tensor:
        """`run`, on a few rows at a time if need be. `size` is the numbers computed for a row."""
        if fits_at_once(self.inputs.shape[0], size):
            return self.run(model)
        network = pinned(model, self.inputs.device)
        return in_passes(lambda rows: self.select(rows).run(network), len(self.inputs), size)

    def select(self, rows: Tensor | slice) -> "Probe":
        """Some of the rows. They keep their weights, so that a random part is unbiased."""
        gates = self.gates and tuple(gate.select(rows) for gate in self.gates)
        weights = None if self.weights is None else self.weights[rows]
        inputs, outputs = self.inputs[rows], self.outputs[rows]
        return Probe(inputs, outputs, gates, self.gates_from, self.head, weights, normalize=False)


def joinable_groups(probes: Mapping[int, Probe]) -> list[dict[int, Probe]]:
    """The probes under their keys, in groups that can each share a forward pass."""
    groups: dict[Hashable, dict[int, Probe]] = defaultdict(dict)
    for key, probe in probes.items():
        gates = [(g.slope.shape[1:], g.offset is None, g.axis, g.site) for g in probe.gates or ()]
        form = probe.inputs.shape[1:], probe.inputs.dtype, probe.gates_from, probe.head, *gates
        groups[form][key] = probe
    return list(groups.values())


def join_probes(probes: list[Probe]) -> Probe:
    weights = None
    if any(probe.weights is not None for probe in probes):
        ones = partial(torch.ones, device=probes[0].inputs.device)
        weights = torch.cat(
            [ones(len(p.inputs)) if p.weights is None else p.weights for p in probes]
        )
    return Probe(
        torch.cat([probe.inputs for probe in probes]),
        torch.cat([probe.outputs for probe in probes]),
        None if probes[0].gates is None else join_gates([probe.gates or () for probe in probes]),
        probes[0].gates_from,
        probes[0].head,
        weights,
        normalize=False,
    )


@dataclass(frozen=True)
class SampledEstimator(Estimator):
    """Base for estimators that differ only in how they draw a probe."""

    samples_are_rows = True

    samples: Count | None = 128
    """Rows per call, over all classes together."""
    reuse: Count = 16
    """The most calls that one probe serves."""

    @property
    def cycle(self) -> int:
        """Calls from one refill of the pool to the next. Time whole cycles to count refills."""
        return min(self.reuse, _MAX_POOLED_PROBES) * self.reuse

    @abstractmethod
    def draw(self, state: State, anchor: nn.Module, context: Context) -> Probe:
        """A fresh probe of `samples` rows.

        Args:
            state: What `summarize` returned.
            anchor: The frozen anchor.
            context: Its `generator` gives all random numbers.
        """

    def inputs_for_check(self, state: State, anchor: nn.Module, context: Context) -> Tensor | None:
        return self.draw(state, anchor, context).inputs if self.blind_to_activations else None

    def probe(self, state: State, anchor: nn.Module, context: Context) -> Probe:
        """The probe of the call that `context` is for, from the pool."""
        if "pool" not in context.cache:
            context.cache["pool"] = Pool(self.cycle // self.reuse, self.reuse)
        pool: Pool[Probe] = context.cache["pool"]

        def draw(number: int) -> Probe:
            return self.draw(state, anchor, replace(context, stream="pool", draw=number))

        return pool.take(context.draw, draw)

    def estimate(
        self, state: State, anchor: nn.Module, model: nn.Module, context: Context
    ) -> Tensor:
        probe = self.probe(state, anchor, context)
        size = row_size(anchor, probe.inputs, context)
        return probe.distance(model, size, context.distance)


def shares_passes(estimator: Estimator) -> TypeGuard[SampledEstimator]:
    """Whether its estimate is just the distance on its probe, which can then join others."""
    is_plain = type(estimator).estimate is SampledEstimator.estimate
    return isinstance(estimator, SampledEstimator) and is_plain
