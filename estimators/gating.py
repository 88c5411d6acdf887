"""Replacing a network's activations with gates (equation 9).

Linearized around the anchor's preactivation s₀, an activation is a₁ = slope ⊙ s₁ + offset, with
slope = φ′(s₀) and offset = φ(s₀) − slope ⊙ s₀. For ReLU the slope is a mask and the offset is 0.

Activation *calls* are intercepted, so modules, functions, methods, in-place forms and a module
used twice all take one path. Gates are listed in the order of the calls.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fsdbench.estimators.errors import FsdError, Unsupported
from fsdbench.estimators.operations import ACTIVATIONS
from fsdbench.estimators.tracing import argument, function_name

_FUNCTIONS = frozenset(
    function
    for home in (torch, functional, Tensor)
    for name in (*ACTIVATIONS, "logsigmoid")
    for function in (getattr(home, name, None), getattr(home, f"{name}_", None))
    if function is not None
)


@dataclass(frozen=True)
class Gate:
    """One activation call's stand-in. Both tensors have the preactivation's shape."""

    slope: Tensor
    offset: Tensor | None = None


def record_gates(anchor: nn.Module, inputs: Tensor) -> tuple[Tensor, tuple[Gate, ...]]:
    """The anchor's outputs, and its real gates on these inputs."""
    gates = []

    def record(function: Any, s: Tensor, args: Any, kwargs: dict[str, Any]) -> Tensor:
        def phi(values: Tensor) -> Tensor:
            rest = {key: value for key, value in kwargs.items() if key != "input"}
            activated: Tensor = function(values, *args[1:], **rest)
            return activated

        if s.ndim == 0 or len(s) != len(inputs):
            raise Unsupported(
                f"{function_name(function)} gets shape {tuple(s.shape)} from {len(inputs)} "
                "examples. Gates need the batch on the first axis."
            )
        if function_name(function) == "relu":
            gates.append(Gate((s > 0).to(s.dtype)))
        else:
            a, pull_back = torch.func.vjp(lambda values: phi(values.clone()), s)[:2]
            (slope,) = pull_back(torch.ones_like(a))
            gates.append(Gate(slope, a - slope * s))
        return phi(s)

    with torch.no_grad(), _Activations(record):
        outputs = anchor(inputs.clone())
    return outputs, tuple(gates)


def run_gated(network: nn.Module, inputs: Tensor, gates: Sequence[Gate]) -> Tensor:
    """The network's outputs with each activation replaced by its gate."""
    waiting = iter(gates)

    def apply(function: Any, s: Tensor, args: Any, kwargs: dict[str, Any]) -> Tensor:
        gate = next(waiting, None)
        if gate is None or gate.slope.shape != s.shape:
            raise _mismatch(gates)
        in_place = function.__name__.endswith("_") or kwargs.get("inplace", False)
        a = s.mul_(gate.slope) if in_place else s * gate.slope
        return a if gate.offset is None else a.add_(gate.offset)

    with _Activations(apply):
        outputs: Tensor = network(inputs.clone())
    if next(waiting, None) is not None:
        raise _mismatch(gates)
    return outputs


def _mismatch(gates: Sequence[Gate]) -> FsdError:
    shapes = [tuple(gate.slope.shape[1:]) for gate in gates]
    return FsdError(f"The model's activations differ from the anchor's, of shapes {shapes}.")


class _Activations(TorchFunctionMode):
    def __init__(self, handler: Callable[[Any, Tensor, Any, dict[str, Any]], Tensor]) -> None:
        super().__init__()
        self._handler = handler

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FUNCTIONS:
            return self._handler(func, argument(args, kwargs, 0, "input"), args, kwargs)
        return func(*args, **kwargs)
