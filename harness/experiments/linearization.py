"""Linearizing activations against linearizing parameters (Appendices D and G).

The error is followed layer by layer along one training run's direction, at steps of many sizes.
Figure 4 compares the two estimators that are built on them, so their fidelity is measured too.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from fsdbench.estimators import FsdError, Unsupported
from fsdbench.estimators.basics.randomness import derive_seed
from fsdbench.estimators.networks.displacement import displacement
from fsdbench.estimators.networks.running import (
    call_with,
    evaluating,
    forward_mode_setup,
    plain_attention,
)
from fsdbench.estimators.tracing.gating import record_gates, run_gated
from fsdbench.estimators.tracing.operations import require_gateable
from fsdbench.harness.engine.jobs import Cost, Job, Result, Row
from fsdbench.harness.experiments.fidelity import Fidelity, FinetuneRun
from fsdbench.harness.planning.experiment import Entry, Experiment, Request, register_experiment
from fsdbench.harness.planning.methods import Method

Linearized: TypeAlias = Literal["activations", "parameters"]

_IDLE = (_DropoutNd, nn.Flatten, nn.Identity, nn.Unflatten)


@dataclass(frozen=True)
class LayerError:
    layer: str
    kind: str
    change: Tensor
    """The model's values less the anchor's."""
    error: Tensor
    """The model's values less the linearized model's."""


def layer_errors(
    anchor: nn.Module, model: nn.Module, inputs: Tensor, linearized: Linearized
) -> list[LayerError]:
    """Equation 14 for each call of an innermost module, in order, and then for the outputs."""
    with torch.no_grad(), evaluating(anchor, inputs.device), evaluating(model, inputs.device):
        names, old = _watch(anchor, lambda: anchor(inputs.clone()))
        same, new = _watch(model, lambda: model(inputs.clone()))
        if same != names:
            raise Unsupported("The network calls other layers once its weights have changed.")
        if linearized == "activations":
            require_gateable(anchor, inputs[:3], relu_only=False)
            approximate = _under_gates(anchor, model, inputs)
        else:
            approximate = _to_first_order(anchor, model, inputs)
    return [
        LayerError(*name, z1 - z0, z1 - z)
        for name, z0, z1, z in zip(names, old, new, approximate, strict=True)
    ]


def _under_gates(anchor: nn.Module, model: nn.Module, inputs: Tensor) -> list[Tensor]:
    gates = record_gates(anchor, inputs)[1]
    return _watch(model, lambda: run_gated(model, inputs, gates))[1]


def _to_first_order(anchor: nn.Module, model: nn.Module, inputs: Tensor) -> list[Tensor]:
    def values(parameters: dict[str, Tensor]) -> list[Tensor]:
        run = partial(call_with, anchor, parameters, inputs.clone())
        return _watch(anchor, run)[1]

    origin, step = dict(anchor.named_parameters()), displacement(anchor, model)
    try:
        with forward_mode_setup(), plain_attention():
            old, changes = torch.func.jvp(values, (origin,), (step,))[:2]
    except NotImplementedError as error:
        raise Unsupported(f"The network has no forward derivatives: {error}") from error
    return [value + change for value, change in zip(old, changes, strict=True)]


def _watch(
    network: nn.Module, run: Callable[[], Tensor]
) -> tuple[list[tuple[str, str]], list[Tensor]]:
    """The layers' names and kinds, and their values during `run`."""
    names, values = [], []

    def keep(name: str, module: nn.Module, _: object, result: object) -> None:
        if isinstance(result, Tensor) and result.is_floating_point():
            names.append((name, type(module).__name__))
            values.append(result.clone())  # The next layer may work in place.

    hooks = [
        module.register_forward_hook(partial(keep, name))
        for name, module in network.named_modules()
        if name and not any(True for _ in module.children()) and not isinstance(module, _IDLE)
    ]
    try:
        outputs = run()
    finally:
        for hook in hooks:
            hook.remove()
    return [*names, ("outputs", "outputs")], [*values, outputs]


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
