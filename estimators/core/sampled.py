"""Estimators that run the model on drawn inputs, and the pools those inputs come from."""

import dataclasses
from abc import abstractmethod
from dataclasses import dataclass
from typing import TypeGuard

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.footprint import tensors_in
from fsdbench.estimators.basics.options import Count
from fsdbench.estimators.core.interface import Context, Estimator, State
from fsdbench.estimators.core.passes import fits_at_once, in_passes, row_size
from fsdbench.estimators.networks.handling import Network, evaluating, forward, pinned
from fsdbench.estimators.tracing.gating import Gate, record_gates, run_gated

_MAX_POOLED_PROBES = 16
POOL_LIMIT = 2**29
"""Bytes that a pool may hold, unless one probe alone has more."""


@dataclass(frozen=True)
class Probe:
    """Inputs, the anchor's outputs on them, and the gates that replace activations, if any."""

    inputs: Tensor
    outputs: Tensor
    gates: tuple[Gate, ...] | None = None
    gates_from: nn.Module | None = None
    """In place of `gates` that are too many to hold: the network whose real gates they are."""

    def run(self, model: Network) -> Tensor:
        """The model's counterpart of `outputs`."""
        if self.gates_from is not None:
            with evaluating(self.gates_from, self.inputs.device):
                gates = record_gates(self.gates_from, self.inputs)[1]
            return run_gated(model, self.inputs, gates)
        if self.gates is None:
            return forward(model, self.inputs)
        return run_gated(model, self.inputs, self.gates)

    def run_in_passes(self, model: nn.Module, size: int) -> Tensor:
        """`run` in bounded memory, for a model that computes `size` numbers for each row."""
        network = pinned(model, self.inputs.device)
        return in_passes(lambda rows: self.select(rows).run(network), len(self.inputs), size)

    def run_bounded(self, model: nn.Module, size: int) -> Tensor:
        """At once, if that fits."""
        fits = fits_at_once(len(self.inputs), size)
        return self.run(model) if fits else self.run_in_passes(model, size)

    def select(self, rows: Tensor | slice) -> "Probe":
        gates = self.gates and tuple(gate.select(rows) for gate in self.gates)
        return Probe(self.inputs[rows], self.outputs[rows], gates, self.gates_from)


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
        """A fresh probe of `samples` equally weighted rows, from `context.generator`."""

    def probe(self, state: State, anchor: nn.Module, context: Context) -> Probe:
        """The probe of call `context.draw`.

        Calls take turns among the pool's probes, so that neighbouring steps of an optimizer see
        different rows. After `reuse` turns each probe is drawn anew. A probe is seeded by its own
        number, so it does not matter which calls came before. Probes too large for the pool are
        drawn again at each turn, which costs only time.
        """
        slots = self.cycle // self.reuse
        slot = context.draw % slots
        number = context.draw // self.cycle * slots + slot
        pool: dict[int, tuple[int, Probe]] = context.cache.setdefault("probe pool", {})
        if slot not in pool or pool[slot][0] != number:
            if slot not in pool and len(pool) >= context.cache.get("pool room", slots):
                pool.popitem()  # The latest, so that the others stay until their next turn.
            # A probe drawn during evaluation may later serve a training step.
            with torch.inference_mode(False), torch.no_grad():
                own = dataclasses.replace(context, stream="pool", draw=number)
                pool[slot] = number, self.draw(state, anchor, own)
            if "pool room" not in context.cache:
                nbytes = sum(tensor.nbytes for tensor in tensors_in(pool[slot]))
                context.cache["pool room"] = max(1, POOL_LIMIT // nbytes)
        return pool[slot][1]

    def estimate(
        self, state: State, anchor: nn.Module, model: nn.Module, context: Context
    ) -> Tensor:
        probe = self.probe(state, anchor, context)
        size = row_size(anchor, probe.inputs, context)
        return context.distance(probe.outputs, probe.run_bounded(model, size))


def shares_passes(estimator: Estimator) -> TypeGuard[SampledEstimator]:
    """Whether its estimate is just the distance on its probe, which can then join others."""
    is_plain = type(estimator).estimate is SampledEstimator.estimate
    return isinstance(estimator, SampledEstimator) and is_plain
