"""Parameters that affect the outputs unseen by autograd, as behind `detach` or `no_grad`.

Their Jacobian reads as zero, or lacks a part. That is harmless while they stay as they are, as a
frozen backbone does. Once one changes, an estimate from derivatives would be wrong, and is refused.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import Unsupported, is_interruption
from fsdbench.estimators.basics.precision import float64_device
from fsdbench.estimators.core.interface import State
from fsdbench.estimators.networks.copies import frozen_copy
from fsdbench.estimators.networks.displacement import unequal
from fsdbench.estimators.networks.running import call_with
from fsdbench.estimators.tracing.calls import Call, Trace, name_set

_PREFIX = "detached/"
# These take values out of torch, unless they return a tensor, as `Tensor.float` does.
_ESCAPES = name_set("array float item numpy tolist")
_STEP, _TOLERANCE = 1e-5, 0.02


def influential(anchor: nn.Module, traced: Trace) -> list[str]:
    """The parameters whose values flow into the outputs."""
    needed = {id(tensor) for call in traced.leading_to_outputs() for tensor in call.given}
    return [name for name, parameter in anchor.named_parameters() if id(parameter) in needed]


def differentiable(anchor: nn.Module, inputs: Tensor) -> list[str]:
    """The parameters that autograd connects with the outputs."""
    watched = {
        name: parameter.detach().requires_grad_()
        for name, parameter in anchor.named_parameters()
        if parameter.is_floating_point()
    }
    with torch.enable_grad():
        outputs = call_with(anchor, watched, inputs.clone())
    leaves, seen, waiting = set(), set(), [outputs.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            leaves.add(id(getattr(node, "variable", None)))
            waiting += [following for following, _ in node.next_functions]
    return [name for name, leaf in watched.items() if id(leaf) in leaves]


def detached(anchor: nn.Module, traced: Trace) -> list[str]:
    """The parameters whose effect autograd misses, wholly or in part."""
    seen = differentiable(anchor, traced.sample)
    if seen and any(call.learned and _cuts(call) for call in traced.leading_to_outputs()):
        seen = _with_correct_gradient(anchor, traced.sample, seen)
    return [name for name in influential(anchor, traced) if name not in seen]


def _cuts(call: Call) -> bool:
    escapes = call.name in _ESCAPES and not call.changed
    return escapes or call.name in ("data", "detach") or not call.recorded


def _with_correct_gradient(anchor: nn.Module, inputs: Tensor, names: list[str]) -> list[str]:
    """The parameters whose derivative agrees with a finite difference, in a random direction.

    A cut can be harmless, like that of the maximum which is subtracted before a softmax.
    """
    inputs, generator = inputs.to(float64_device(inputs.device)), torch.Generator().manual_seed(0)
    network = frozen_copy(anchor).to(inputs.device).double()
    inputs = inputs.double() if inputs.is_floating_point() else inputs

    def noise(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=generator, dtype=like.dtype).to(like.device)

    def run(parameters: dict[str, Tensor]) -> Tensor:
        outputs: Tensor = call_with(network, parameters, inputs.clone())
        return outputs.double().nan_to_num(0, 0, 0)

    watched = {name: network.get_parameter(name).detach().requires_grad_() for name in names}
    try:
        with torch.enable_grad():
            outputs = run(watched)
    except RuntimeError as error:
        if is_interruption(error):
            raise
        return []  # The network does not run in float64, so nothing can be checked.
    v, right = noise(outputs), []
    gradients = torch.autograd.grad(outputs, list(watched.values()), v, materialize_grads=True)
    for (name, origin), gradient in zip(watched.items(), gradients, strict=True):
        with torch.no_grad():
            step = _STEP * noise(origin)
            change = (run({name: origin + step}) - run({name: origin - step})) / 2
            gap = (v * change).sum() - (gradient * step).sum()
            if gap.abs() <= _TOLERANCE * (change.norm() + _STEP * 1e-3 * outputs.norm()):
                right.append(name)
    return right


def mark(names: Iterable[str]) -> State:
    """The names as part of a state."""
    return {_PREFIX + name: torch.zeros(0, dtype=torch.uint8) for name in names}


def marked(state: State) -> list[str]:
    return [key.removeprefix(_PREFIX) for key in state if key.startswith(_PREFIX)]


def require_unmoved(steps: dict[str, Tensor], names: Iterable[str]) -> None:
    for name in names:
        if unequal(steps[name], torch.zeros_like(steps[name])):
            raise Unsupported(
                f"{name!r} has changed, but the network hides it from autograd, with detach, "
                "no_grad or a step that has no derivative. coreset sees such a change."
            )
