"""Handling the caller's networks without changing them."""

import copy
import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.batchnorm import _BatchNorm

from fsdbench.estimators.basics.errors import FsdError, Unsupported, describe
from fsdbench.estimators.basics.footprint import tensors_in
from fsdbench.estimators.networks.buffers import absorb_buffers

Network: TypeAlias = Callable[[Tensor], Tensor]

# Rows per forward pass where a large tensor goes through a network; fewer if they are images.
CHUNK_ROWS = 1024
_CHUNK_PIXEL_VALUES = 2**20
# Below this, an output may be a masked logit. Masks of −10⁴ are common.
_MASKED = -9e3


def require_module(network: object, role: str) -> None:
    if not isinstance(network, nn.Module):
        raise FsdError(f"The {role} must be a torch.nn.Module, not {type(network).__name__}.")


def placement(network: nn.Module) -> tuple[torch.dtype, torch.device]:
    """The dtype and device of the network's first floating-point parameter."""
    for parameter in network.parameters():
        if parameter.is_floating_point():
            return parameter.dtype, parameter.device
    raise FsdError("The network has no floating-point parameters.")


def tensors_of(network: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers by name; a tied tensor appears once."""
    return {**dict(network.named_parameters()), **dict(network.named_buffers())}


def freeze(network: nn.Module) -> nn.Module:
    """Put a network of our own in eval mode, without gradients."""
    for parameter in network.parameters():
        parameter.requires_grad_(False).grad = None
    for module in network.modules():
        module.training = False
    return network


def frozen_copy(network: nn.Module) -> nn.Module:
    require_module(network, "anchor")
    try:
        with torch.inference_mode(False), torch.no_grad():
            # `deepcopy` refuses results that a module has kept, such as a pruned weight.
            kept = tensors_in([vars(module) for module in network.modules()])
            copies = {id(tensor): tensor.clone() for tensor in kept if not tensor.is_leaf}
            return freeze(copy.deepcopy(network, copies))
    except Exception as error:
        raise FsdError(f"The network cannot be copied: {describe(error)}") from error


@contextmanager
def evaluating(network: nn.Module, device: torch.device) -> Iterator[None]:
    """Eval mode without autocast or fused transformer layers, so that both networks compute alike.

    The flags are set directly, because an overridden `train()` may rewrite weights. The fused
    layers serve only a network that needs no gradients, and give other outputs at padded positions.
    """
    switched = [module for module in network.modules() if module.training]
    statistics = [(m, dict(m._buffers)) for m in switched if m._buffers and _is_batch_norm(m)]
    fused = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        _set_modes(switched, False)
        # A training pass before our backward pass would update these in place, unseen by autograd.
        for module, buffers in statistics:
            module._buffers.update({k: v.clone() for k, v in buffers.items() if v is not None})
        with ExitStack() as stack:
            if torch.is_autocast_enabled(device.type):
                stack.enter_context(torch.autocast(device.type, enabled=False))
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)
        _set_modes(switched, True)
        for module, buffers in statistics:
            module._buffers.update(buffers)


def _set_modes(modules: list[nn.Module], training: bool) -> None:
    for module in modules:
        if type(module).__setattr__ is nn.Module.__setattr__ and "training" in vars(module):
            vars(module)["training"] = training  # Module's own way costs a tenth of a small step.
        else:
            module.training = training


def plain_attention() -> AbstractContextManager[None]:
    """Attention from elementary operations. The fused kernels lack forward derivatives."""
    return sdpa_kernel(SDPBackend.MATH)


@contextmanager
def forward_mode_setup() -> Iterator[None]:
    """torch's forward mode sets itself up on first use, with a deprecated call of its own."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*torch.jit.script")
        yield


def _is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, _BatchNorm)


def chunk_rows(inputs: Tensor) -> int:
    if inputs.ndim < 4:
        return CHUNK_ROWS
    return max(2, min(CHUNK_ROWS, _CHUNK_PIXEL_VALUES // math.prod(inputs.shape[1:])))


def two_or_more(inputs: Tensor) -> Tensor:
    """A lone row twice. Networks get no batch of one, whose axis a `squeeze()` would drop."""
    return inputs[[0, 0]] if len(inputs) == 1 else inputs


def forward(network: Network, inputs: Tensor) -> Tensor:
    """The network's outputs. It gets a copy of the inputs, since it may work in place."""
    if len(inputs) == 1:
        return forward(network, two_or_more(inputs))[:1]
    if len(inputs) > (rows := chunk_rows(inputs)):
        return torch.cat([forward(network, chunk) for chunk in inputs.split(rows)])
    outputs: Tensor = network(inputs.clone())
    return outputs


def checked_forward(network: nn.Module, inputs: Tensor, role: str) -> Tensor:
    """`forward`, for a network and inputs that have not yet been seen to suit each other."""
    if len(inputs) == 1:
        return checked_forward(network, two_or_more(inputs), role)[:1]
    if len(inputs) > (rows := chunk_rows(inputs)):
        return torch.cat([checked_forward(network, chunk, role) for chunk in inputs.split(rows)])
    try:
        outputs: object = network(inputs.clone())
    except (AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise FsdError(
            f"The {role} fails on a batch of shape {tuple(inputs.shape)} and type "
            f"{inputs.dtype}: {describe(error)}"
        ) from error
    if not isinstance(outputs, Tensor):
        raise Unsupported(
            f"The {role} returns {contents(outputs)}. Pick the tensor to compare with "
            "output_key, or wrap the network in a module that returns just that."
        )
    if outputs.ndim == 0 or len(outputs) != len(inputs):
        raise Unsupported(
            f"The {role} turns {len(inputs)} examples into outputs of shape "
            f"{tuple(outputs.shape)}. The first axis must be the batch."
        )
    return outputs


def contents(container: object) -> str:
    """What a batch or an output holds, for a message."""
    kind = type(container).__name__
    if isinstance(container, Mapping):
        return f"a {kind} with the keys {list(container)}"
    if isinstance(container, tuple | list):
        return f"a {kind} of {len(container)} items"
    if dataclasses.is_dataclass(container):
        return f"a {kind} with the fields {[f.name for f in dataclasses.fields(container)]}"
    return f"a {kind}"


def require_rowwise(network: nn.Module, inputs: Tensor, role: str) -> None:
    """An example's outputs must depend on that example alone, or there is no FSD to speak of."""
    for name, module in network.named_modules():
        if _is_batch_norm(module) and module.running_mean is None:
            raise Unsupported(
                f"The {role}'s layer {name!r} has no running statistics, so even in eval mode an "
                "example's outputs depend on the rest of its batch."
            )
    with torch.no_grad():
        outputs = checked_forward(network, inputs, role)
        if _apart(outputs, forward(network, inputs)):
            raise Unsupported(
                f"The {role} gives other outputs each time, even in eval mode. Does it draw noise, "
                "or call dropout without training=self.training?"
            )
        for row in {0, len(inputs) - 1}:
            if _apart(outputs[row], forward(network, inputs[[row] * len(inputs)])[row]):
                raise Unsupported(
                    f"The {role}'s outputs for one example depend on the rest of its batch. Does a "
                    "layer take the first axis for time (batch_first=False), or reduce over it?"
                )


def _apart(first: Tensor, second: Tensor) -> bool:
    """By more than rounding."""
    rounding = torch.finfo(first.dtype).eps if first.is_floating_point() else 0
    return differ(first, second, max(1e-3, 4 * rounding))


def differ(first: Tensor, second: Tensor, share: float) -> bool:
    """By more than a share of their size. Masked logits would dwarf it, and do not count."""
    first, second = (values.double().nan_to_num(0, 0, 0) for values in (first, second))
    counted = (first > _MASKED) | ((first - second).abs() > share * first.abs())
    return bool((first - second)[counted].norm() > share * first[counted].norm())


def require_finite(network: nn.Module, role: str) -> None:
    for name, parameter in network.named_parameters():
        if not parameter.isfinite().all():
            raise FsdError(f"The {role}'s parameter {name!r} holds NaN or infinity.")


def require_same_shapes(anchor: Mapping[str, Tensor], model: Mapping[str, Tensor]) -> None:
    """Name the first tensor that the two networks do not have in common."""
    for name, expected in anchor.items():
        if name not in model:
            raise FsdError(f"The model lacks the anchor's {name!r}.")
        if model[name].shape != expected.shape:
            raise FsdError(
                f"{name!r} has shape {tuple(model[name].shape)} in the model "
                f"and {tuple(expected.shape)} in the anchor."
            )
    for name in model:
        if name not in anchor:
            raise FsdError(f"The anchor lacks the model's {name!r}.")


def require_comparable(anchor: nn.Module, model: nn.Module, remedy: str) -> None:
    """Both networks must have the same parameters, of one dtype and on one device."""
    require_module(model, "model")
    expected, given = dict(anchor.named_parameters()), dict(model.named_parameters())
    require_same_shapes(expected, given)
    for name, old in expected.items():
        new = given[name]
        if (new.dtype, new.device) != (old.dtype, old.device):
            raise FsdError(
                f"{name!r} is {new.dtype} on {new.device} in the model "
                f"and {old.dtype} on {old.device} in the anchor. {remedy}"
            )


def displacement(anchor: nn.Module, model: nn.Module) -> dict[str, Tensor]:
    """Δθ = θ₁ − θ₀ by name, differentiable in the model's parameters.

    Changed running statistics count as the change of scale and bias that has the same effect.
    Any other changed buffer is `Unsupported`.
    """
    moved = dict(model.named_parameters())
    steps = {name: moved[name] - origin for name, origin in anchor.named_parameters()}
    if any(module._buffers for module in anchor.modules()):
        absorb_buffers(steps, anchor, model)
    return steps


def pinned(model: nn.Module, device: torch.device) -> Network:
    """The model as it is now, in eval mode, for running again during the backward pass."""
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        tensors = None  # TorchScript's cannot be swapped.
    else:
        tensors = tensors_of(model) | {name: kept.clone() for name, kept in model.named_buffers()}

    def run(inputs: Tensor) -> Tensor:
        with evaluating(model, device):
            outputs: Tensor = (
                model(inputs)
                if tensors is None
                else torch.func.functional_call(model, tensors, inputs)
            )
        return outputs

    return run
