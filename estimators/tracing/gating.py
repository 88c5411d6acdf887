"""Replacing a network's activations with gates (equation 9).

Linearized around the anchor's preactivation s₀, an activation is a₁ = slope ⊙ s₁ + offset, with
slope = φ′(s₀) and offset = φ(s₀) − slope ⊙ s₀. For ReLU the slope is a mask and the offset is 0.
PReLU keeps the mask too, and each network applies its own leak where that is off.

Activation *calls* are intercepted, so modules, functions, methods, in-place forms and a module
used twice all take one path. Gates are listed in the order of the calls.

An activation that is written out, such as s·σ(s), is linearized call by call, with a gate for each
operand. By the chain rule that is the linearization of the whole.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fsdbench.estimators.basics.errors import FsdError, Unsupported
from fsdbench.estimators.basics.precision import widened
from fsdbench.estimators.networks.running import Network, chunk_rows, two_or_more
from fsdbench.estimators.tracing.calls import (
    argument,
    batch_axis,
    function_name,
    other_batch,
    trace,
)
from fsdbench.estimators.tracing.operations import ACTIVATIONS, POINTWISE, nonlinear_operands

_FUNCTIONS = frozenset(
    function
    for home in (torch, functional, Tensor)
    for name in (*ACTIVATIONS, "logsigmoid")
    for function in (getattr(home, name, None), getattr(home, f"{name}_", None))
    if function is not None
)
_PRELU = frozenset({torch.prelu, Tensor.prelu})

Sites: TypeAlias = dict[int, list[int]]
"""The positions of the operands to gate, by a call's number among the `POINTWISE` ones."""

# The most gate values, over all rows, in one pass.
_PASS_LIMIT = 2**24


@dataclass(frozen=True)
class Gate:
    """One activation call's stand-in. Both tensors have the preactivation's shape, batch first.

    A mask with more than one axis per example, as after a convolution, is boolean to save memory.
    """

    slope: Tensor
    offset: Tensor | None = None
    axis: int = 0
    """Where the preactivation itself has the batch."""
    site: tuple[int, int] | None = None
    """In an activation that is written out: the call's number among the `POINTWISE` ones, and
    the operand's position."""

    def select(self, rows: Tensor | slice) -> "Gate":
        offset = None if self.offset is None else self.offset[rows]
        return Gate(self.slope[rows], offset, self.axis, self.site)


def join_gates(batches: Sequence[Sequence[Gate]]) -> tuple[Gate, ...]:
    """The gates of several batches, as those of one."""
    gates = []
    for layer in zip(*batches, strict=True):
        offsets = [gate.offset for gate in layer if gate.offset is not None]
        slope = torch.cat([gate.slope for gate in layer])
        offset = torch.cat(offsets) if offsets else None
        gates.append(Gate(slope, offset, layer[0].axis, layer[0].site))
    return tuple(gates)


def mask_dtype(ndim: int, dtype: torch.dtype) -> torch.dtype:
    """Small masks take the network's dtype, which is quicker to multiply by."""
    return torch.bool if ndim > 2 else dtype


def record_gates(
    anchor: nn.Module, inputs: Tensor, relu_only: bool = False
) -> tuple[Tensor, tuple[Gate, ...]]:
    """The anchor's outputs, and its real gates on these inputs.

    `relu_only` saves the search for activations that are written out.
    """
    sites = {} if relu_only else written_sites(anchor, inputs[:2])
    return _record_by_example(anchor, inputs, sites)


def _record_by_example(
    anchor: nn.Module, inputs: Tensor, sites: Sites
) -> tuple[Tensor, tuple[Gate, ...]]:
    if len(inputs) == 1:
        outputs, twice = _record_by_example(anchor, two_or_more(inputs), sites)
        return outputs[:1], tuple(gate.select(slice(1)) for gate in twice)
    if inputs.ndim > 2 and len(inputs) > (rows := chunk_rows(inputs)):
        each = [_record_by_example(anchor, chunk, sites) for chunk in inputs.split(rows)]
        return torch.cat([outputs for outputs, _ in each]), join_gates([gates for _, gates in each])
    outputs, gates = _record(anchor, inputs, sites)
    fitting = [[i for i, n in enumerate(gate.slope.shape) if n == len(inputs)] for gate in gates]
    axes: list[int | None] = [axes[0] if axes else None for axes in fitting]
    if any(len(axes) > 1 for axes in fitting):
        others = _record(anchor, other_batch(inputs), sites)[1]
        if len(others) != len(gates):
            raise Unsupported("The network calls different activations for different inputs.")
        pairs = zip(gates, others, strict=True)
        axes = [batch_axis(one.slope, other.slope, len(inputs)) for one, other in pairs]
    turned = []
    for gate, axis in zip(gates, axes, strict=True):
        if axis is None:
            raise Unsupported(
                f"An activation gets shape {tuple(gate.slope.shape)} from {len(inputs)} "
                "examples. Gates need the batch on one axis."
            )
        offset = None if gate.offset is None else gate.offset.movedim(axis, 0)
        turned.append(Gate(gate.slope.movedim(axis, 0), offset, axis, gate.site))
    return outputs, tuple(turned)


def _record(anchor: nn.Module, inputs: Tensor, sites: Sites) -> tuple[Tensor, list[Gate]]:
    gates = []

    def record(function: Any, s: Tensor, args: Any, kwargs: dict[str, Any]) -> Tensor:
        def phi(values: Tensor) -> Tensor:
            rest = {key: value for key, value in kwargs.items() if key != "input"}
            activated: Tensor = function(values, *args[1:], **rest)
            return activated

        if function_name(function) in ("relu", "prelu"):
            gates.append(Gate((s > 0).to(mask_dtype(s.ndim, s.dtype))))
        else:
            (slope,), offset = tangent(lambda values: phi(values.clone()), [s])
            gates.append(Gate(slope, offset))
        return phi(s)

    def record_written(number: int, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        slopes, offset = linearize(function, args, kwargs, sites[number])
        for position, slope in zip(sites[number], slopes, strict=True):
            first_offset = offset if position == sites[number][0] else None
            gates.append(Gate(slope, first_offset, site=(number, position)))
        return function(*args, **kwargs)

    with torch.no_grad(), _Activations(record, sites, record_written):
        return anchor(inputs.clone()), gates


def run_gated(network: Network, inputs: Tensor, gates: Sequence[Gate]) -> Tensor:
    """The network's outputs with each activation replaced by its gate."""
    if inputs.shape[0] == 1:
        return run_gated(network, two_or_more(inputs), join_gates([gates, gates]))[:1]
    size = sum(gate.slope.numel() for gate in gates)
    if size > _PASS_LIMIT and len(inputs) > 2:
        rows = max(2, _PASS_LIMIT * len(inputs) // size)
        slices = [slice(start, start + rows) for start in range(0, len(inputs), rows)]
        return torch.cat(
            [run_gated(network, inputs[part], [g.select(part) for g in gates]) for part in slices]
        )
    waiting = iter(gates)
    sites = [gate.site[0] for gate in gates if gate.site is not None]
    operands = Counter(sites) if sites else {}

    def fitted(gate: Gate | None, s: Tensor) -> tuple[Tensor, Tensor | None]:
        if gate is None:
            raise _mismatch(gates)
        slope, offset = gate.slope, gate.offset
        if gate.axis:
            slope = slope.movedim(0, gate.axis)
            offset = None if offset is None else offset.movedim(0, gate.axis)
        if slope.shape != s.shape:
            raise _mismatch(gates)
        return slope, offset

    def apply_written(number: int, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        values, terms = (*args, *kwargs.values()), []
        for gate in (next(waiting, None) for _ in range(operands[number])):
            if gate is None or gate.site is None or gate.site[0] != number:
                raise _mismatch(gates)
            s = values[gate.site[1]]
            slope, offset = fitted(gate, s)
            terms.append(widened(s) * slope + (0 if offset is None else offset))
        a = sum(terms[1:], terms[0])
        result: Tensor = args[0].copy_(a) if works_in_place(function) else a.to(slope.dtype)
        return result

    def apply(function: Any, s: Tensor, args: Any, kwargs: dict[str, Any]) -> Tensor:
        slope, offset = fitted(next(waiting, None), s)
        if function in _PRELU:
            leak: Tensor = argument(args, kwargs, 1, "weight").reshape(-1, *[1] * (s.ndim - 2))
            return torch.where(slope.bool(), s, leak * s)
        in_place = works_in_place(function) or kwargs.get("inplace", False)
        if offset is not None and offset.dtype != s.dtype:
            # In 16 bits the two terms would not add up to the anchor's own activation.
            a = widened(s) * slope + offset
            return s.copy_(a) if in_place else a.to(s.dtype)
        a = s.mul_(slope) if in_place else s * slope
        return a if offset is None else a.add_(offset)

    with _Activations(apply, operands, apply_written):
        outputs = network(inputs.clone())
    if next(waiting, None) is not None:
        raise _mismatch(gates)
    return outputs


def _mismatch(gates: Sequence[Gate]) -> FsdError:
    shapes = [tuple(gate.slope.shape[1:]) for gate in gates]
    return FsdError(f"The model's activations differ from the anchor's, of shapes {shapes}.")


class _Activations(TorchFunctionMode):
    """Hands over each activation, and each `POINTWISE` call whose number is in `written`."""

    def __init__(
        self,
        handler: Callable[[Any, Tensor, Any, dict[str, Any]], Tensor],
        written: Collection[int],
        written_handler: Callable[[int, Any, Any, dict[str, Any]], Tensor],
    ) -> None:
        super().__init__()
        self._handler, self._written, self._written_handler = handler, written, written_handler
        self._numbers = itertools.count()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FUNCTIONS:
            return self._handler(func, argument(args, kwargs, 0, "input"), args, kwargs)
        counts = self._written and function_name(func) in POINTWISE
        if counts and (number := next(self._numbers)) in self._written:
            return self._written_handler(number, func, args, kwargs)
        return func(*args, **kwargs)


def written_sites(anchor: nn.Module, inputs: Tensor) -> Sites:
    calls = [call for call in trace(anchor, inputs).calls if call.name in POINTWISE]
    return {
        number: found for number, call in enumerate(calls) if (found := nonlinear_operands(call))
    }


def works_in_place(function: Any) -> bool:
    name: str = function.__name__
    return name.startswith("__i") or (name.endswith("_") and not name.startswith("__"))


def tangent(phi: Callable[..., Tensor], operands: list[Tensor]) -> tuple[list[Tensor], Tensor]:
    """A slope for each operand sₖ of a pointwise φ, and the offset φ − Σ slopeₖ ⊙ sₖ."""
    if torch._C._are_functorch_transforms_active():
        a, pull_back = torch.func.vjp(phi, *operands)[:2]
        slopes = pull_back(torch.ones_like(a))
    else:
        # `vjp` refuses to run within a pass that is to be recomputed. Our own hooks hide from that.
        plain_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
        with torch.inference_mode(False), torch.enable_grad(), plain_hooks:
            watched = [s.detach().clone().requires_grad_() for s in operands]
            a = phi(*watched)
            slopes = torch.autograd.grad(a, watched, torch.ones_like(a))
    offset = widened(a.detach())
    for slope, s in zip(slopes, operands, strict=True):
        offset = offset - widened(slope) * s
    return list(slopes), offset


def linearize(
    function: Any, args: Any, kwargs: dict[str, Any], positions: list[int]
) -> tuple[list[Tensor], Tensor]:
    """The `tangent` of a call, in the arguments at `positions`."""
    given = [*args, *kwargs.values()]
    operands = [given[position] for position in positions]

    def phi(*varied: Tensor) -> Tensor:
        values = [dict(zip(positions, varied, strict=True)).get(i, v) for i, v in enumerate(given)]
        values = [value.clone() if isinstance(value, Tensor) else value for value in values]
        named = dict(zip(kwargs, values[len(args) :], strict=True))
        result: Tensor = function(*values[: len(args)], **named)
        return result

    slopes, offset = tangent(phi, operands)
    if not offset.isfinite().all():
        raise Unsupported(
            f"The network calls {function_name(function)} where it has no finite derivative."
        )
    return slopes, offset
