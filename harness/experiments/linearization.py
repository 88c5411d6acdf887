"""Linearizing activations against linearizing parameters (Appendices D and G).

The error is followed layer by layer along one training run's direction, at steps of many sizes.
Figure 4 compares the two estimators that are built on them, so their fidelity is measured too.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.randomness import derive_seed
from fsdbench.harness.engine.costs import Cost
from fsdbench.harness.engine.jobs import Job, Result, Row
from fsdbench.harness.experiments.fidelity import Fidelity
from fsdbench.harness.experiments.layer_errors import LayerError, Linearized, layer_errors
from fsdbench.harness.experiments.pairs import FinetuneRun
from fsdbench.harness.planning.experiment import Entry, Experiment, Request, register_experiment
from fsdbench.harness.planning.methods import Method

_ESTIMATORS: dict[Linearized, str] = {"activations": "laftr", "parameters": "ntk"}
# Every layer's values are held for this many rows at a time.
_ROWS = 8


@register_experiment("linearization")
@dataclass(frozen=True)
class Linearization(Experiment):
    """Linearized activations against parameters (Figure 4, Appendix G)."""

    order = 5

    steps: list[float]
    """‖Δθ‖ ÷ ‖θ₀‖."""
    examples: int
    fidelity: Fidelity

    def plan(self, request: Request, seed: int) -> Iterator[Entry]:
        """It is about two estimators, whichever others were asked for."""
        pair = [Method.from_spec(name) for name in _ESTIMATORS.values()]
        lrs = sorted(self.fidelity.lrs)
        run = next(run for run in self.fidelity.runs(request, seed) if run.lr == lrs[len(lrs) // 2])
        for linearized, method in zip(_ESTIMATORS, pair, strict=True):
            yield Entry(method, LayerErrors(run, linearized, self.steps, self.examples))
        for entry in self.fidelity.plan(dataclasses.replace(request, methods=pair), seed):
            yield dataclasses.replace(entry, table="fidelity")


@dataclass(frozen=True, eq=False)
class LayerErrors(Job):
    finetuning: FinetuneRun
    """Its last stop gives the direction."""
    linearized: Linearized
    steps: list[float]
    examples: int

    @property
    def title(self) -> str:
        return f"linearized {self.linearized}, seed {self.finetuning.anchor.seed}"

    def needs(self) -> list[Job]:
        return [self.finetuning.anchor, self.finetuning]

    def cost(self) -> Cost:
        return self.finetuning.anchor.cost_of(10 * self.examples * len(self.steps))

    def run(self, *needed: Result) -> Result:
        job = self.finetuning.anchor
        # In float32, rounding would hide the error of small steps.
        anchor = job.network(needed[0]).double()
        model = job.network(needed[1], f"{self.finetuning.count - 1}/").double()
        origin = torch.nn.utils.parameters_to_vector(anchor.parameters()).detach()
        direction = torch.nn.utils.parameters_to_vector(model.parameters()).detach() - origin
        if not direction.any():
            raise FsdError("Training on the later task changed no parameter.")
        direction *= origin.norm() / direction.norm()
        inputs = job.examples(1).inputs
        generator = torch.Generator().manual_seed(derive_seed(job.seed, "linearization"))
        inputs = inputs[torch.randperm(len(inputs), generator=generator)[: self.examples]]
        pieces = (inputs.double() if inputs.is_floating_point() else inputs).split(_ROWS)
        rows: list[Row] = []
        for step in self.steps:
            torch.nn.utils.vector_to_parameters(origin + step * direction, model.parameters())
            each = [layer_errors(anchor, model, piece, self.linearized) for piece in pieces]
            for position, parts in enumerate(zip(*each, strict=True), 1):
                rows.append({"step": step, "position": position, **self._row(parts)})
        return Result(rows)

    def _row(self, parts: Sequence[LayerError]) -> Row:
        return {
            "linearized": self.linearized,
            # A cell that starts with a letter is no formula in a spreadsheet.
            "layer": f"{parts[0].kind} {parts[0].layer}".removeprefix("outputs "),
            "change": _root_mean_square([part.change for part in parts]),
            "error": _root_mean_square([part.error for part in parts]),
        }


def _root_mean_square(parts: list[Tensor]) -> float:
    total = sum(float(part.square().sum()) for part in parts)
    if not math.isfinite(total):
        raise FsdError("A layer's values are not finite.")
    return math.sqrt(total / sum(part.numel() for part in parts))
