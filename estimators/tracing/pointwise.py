"""Linearizing pointwise calls, and finding those of activations written out, such as s·σ(s)."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import Unsupported
from fsdbench.estimators.basics.precision import widened
from fsdbench.estimators.tracing.calls import function_name, trace
from fsdbench.estimators.tracing.operations import POINTWISE, nonlinear_operands

Sites: TypeAlias = dict[int, list[int]]
"""The positions of the operands to gate, by a call's number among the `POINTWISE` ones."""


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
