"""Parameters that affect the outputs where autograd cannot see it, behind `detach` or `no_grad`.

Their Jacobian reads as zero. That is harmless while they stay as they are, as a frozen backbone
does. Once one changes, an estimate made from derivatives would leave it out, so it is refused.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fsdbench.estimators.buffers import differ
from fsdbench.estimators.errors import Unsupported
from fsdbench.estimators.interface import State
from fsdbench.estimators.tracing import Trace

_PREFIX = "detached/"


def influential(anchor: nn.Module, traced: Trace) -> list[str]:
    """The parameters whose values flow into the outputs."""
    needed = {id(traced.outputs)}
    for call in reversed(traced.calls):
        if any(id(tensor) in needed for tensor in call.changed):
            needed.update(map(id, call.given))
    return [name for name, parameter in anchor.named_parameters() if id(parameter) in needed]


def differentiable(anchor: nn.Module, inputs: Tensor) -> list[str]:
    """The parameters that autograd connects with the outputs."""
    watched = {
        name: parameter.detach().requires_grad_()
        for name, parameter in anchor.named_parameters()
        if parameter.is_floating_point()
    }
    with torch.enable_grad():
        outputs = torch.func.functional_call(anchor, watched, inputs.clone())
    leaves, seen, waiting = set(), set(), [outputs.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            leaves.add(id(getattr(node, "variable", None)))
            waiting += [following for following, _ in node.next_functions]
    return [name for name, leaf in watched.items() if id(leaf) in leaves]


def detached(anchor: nn.Module, traced: Trace, inputs: Tensor) -> list[str]:
    connected = set(differentiable(anchor, inputs))
    return [name for name in influential(anchor, traced) if name not in connected]


def mark(names: Iterable[str]) -> State:
    """The names as part of a state."""
    return {_PREFIX + name: torch.zeros(0, dtype=torch.uint8) for name in names}


def marked(state: State) -> list[str]:
    return [key.removeprefix(_PREFIX) for key in state if key.startswith(_PREFIX)]


def require_unmoved(steps: dict[str, Tensor], names: Iterable[str]) -> None:
    for name in names:
        if differ(steps[name], torch.zeros_like(steps[name])):
            raise Unsupported(
                f"{name!r} has changed, but the network hides it from autograd, with detach, "
                "no_grad or a step that has no derivative. coreset sees such a change."
            )
