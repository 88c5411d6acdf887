"""The error of a linearized network after each of its layers (equation 14)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from fsdbench.estimators import Unsupported
from fsdbench.estimators.networks.displacement import displacement
from fsdbench.estimators.networks.modes import evaluating, forward_mode_setup, plain_attention
from fsdbench.estimators.networks.running import call_with
from fsdbench.estimators.tracing.gating import record_gates, run_gated
from fsdbench.estimators.tracing.operations import require_gateable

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
    """For each call of an innermost module, in order, and then for the outputs."""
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
