"""Estimators that run the model on drawn inputs, and the pools those inputs come from."""

import dataclasses
from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fsdbench.estimators.gating import Gate, run_gated
from fsdbench.estimators.interface import Context, Estimator, State
from fsdbench.estimators.networks import forward
from fsdbench.estimators.options import require_positive

_MOST_POOLED_PROBES = 16


@dataclass(frozen=True)
class Probe:
    """Inputs, the anchor's outputs on them, and the gates that replace activations, if any."""

    inputs: Tensor
    outputs: Tensor
    gates: tuple[Gate, ...] | None = None

    def run(self, model: nn.Module) -> Tensor:
        """The model's counterpart of `outputs`."""
        if self.gates is None:
            return forward(model, self.inputs)
        return run_gated(model, self.inputs, self.gates)

    def select(self, rows: Tensor) -> "Probe":
        gates = self.gates and tuple(
            Gate(gate.slope[rows], None if gate.offset is None else gate.offset[rows])
            for gate in self.gates
        )
        return Probe(self.inputs[rows], self.outputs[rows], gates)


@dataclass(frozen=True)
class SampledEstimator(Estimator):
    """Base for estimators that differ only in how they draw a probe."""

    samples: int | None = 128
    """Rows per call, over all classes together."""
    reuse: int = 16
    """The most calls that one probe serves."""

    def __post_init__(self) -> None:
        require_positive(self, "samples", "reuse")

    @property
    def cycle(self) -> int:
        """Calls from one refill of the pool to the next. Time whole cycles to count refills."""
        return min(self.reuse, _MOST_POOLED_PROBES) * self.reuse

    @abstractmethod
    def draw(self, state: State, anchor: nn.Module, context: Context) -> Probe:
        """A fresh probe of `samples` equally weighted rows, from `context.generator`."""

    def probe(self, state: State, anchor: nn.Module, context: Context) -> Probe:
        """The probe of call `context.draw`.

        Calls take turns among the pool's probes, so that neighbouring steps of an optimizer see
        different rows. After `reuse` turns each probe is drawn anew. A probe is seeded by its own
        number, so it does not matter which calls came before.
        """
        slots = self.cycle // self.reuse
        slot = context.draw % slots
        number = context.draw // self.cycle * slots + slot
        pool: dict[int, tuple[int, Probe]] = context.cache.setdefault("probe pool", {})
        if slot not in pool or pool[slot][0] != number:
            # A probe drawn during evaluation may later serve a training step.
            with torch.inference_mode(False), torch.no_grad():
                own = dataclasses.replace(context, stream="pool", draw=number)
                pool[slot] = number, self.draw(state, anchor, own)
        return pool[slot][1]

    def estimate(
        self, state: State, anchor: nn.Module, model: nn.Module, context: Context
    ) -> Tensor:
        probe = self.probe(state, anchor, context)
        return context.distance(probe.outputs, probe.run(model))
