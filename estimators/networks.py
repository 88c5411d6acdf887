"""Handling the caller's networks without changing them."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from fsdbench.estimators.errors import FsdError, Unsupported, describe

# Rows per forward pass where a large tensor goes through a network.
CHUNK_ROWS = 1024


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
    network.requires_grad_(False).zero_grad()
    for module in network.modules():
        module.training = False
    return network


def frozen_copy(network: nn.Module) -> nn.Module:
    require_module(network, "anchor")
    try:
        with torch.inference_mode(False):
            return freeze(copy.deepcopy(network))
    except Exception as error:
        raise FsdError(f"The network cannot be copied: {describe(error)}") from error


@contextmanager
def evaluating(network: nn.Module, device: torch.device) -> Iterator[None]:
    """Eval mode without autocast, so that both networks compute alike.

    The flags are set directly, because an overridden `train()` may rewrite weights.
    """
    switched = [module for module in network.modules() if module.training]
    try:
        for module in switched:
            module.training = False
        with ExitStack() as stack:
            if torch.is_autocast_enabled(device.type):
                stack.enter_context(torch.autocast(device.type, enabled=False))
            yield
    finally:
        for module in switched:
            module.training = True


def forward(network: nn.Module, inputs: Tensor) -> Tensor:
    """The network's outputs. It gets a copy of the inputs, since it may work in place."""
    if len(inputs) > CHUNK_ROWS:
        return torch.cat([forward(network, chunk) for chunk in inputs.split(CHUNK_ROWS)])
    outputs: Tensor = network(inputs.clone())
    return outputs


def checked_forward(network: nn.Module, inputs: Tensor, role: str) -> Tensor:
    """`forward`, for a network and inputs that have not yet been seen to suit each other."""
    try:
        outputs: object = forward(network, inputs)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise FsdError(
            f"The {role} fails on a batch of shape {tuple(inputs.shape)} and type "
            f"{inputs.dtype}: {describe(error)}"
        ) from error
    if not isinstance(outputs, Tensor):
        raise Unsupported(
            f"The {role} returns a {type(outputs).__name__}. "
            "Wrap it in a module that returns the one tensor to compare."
        )
    if outputs.ndim == 0 or len(outputs) != len(inputs):
        raise Unsupported(
            f"The {role} turns {len(inputs)} examples into outputs of shape "
            f"{tuple(outputs.shape)}. The first axis must be the batch."
        )
    return outputs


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
    """Δθ = θ₁ − θ₀ by name, differentiable in the model's parameters."""
    moved = dict(model.named_parameters())
    return {name: moved[name] - origin for name, origin in anchor.named_parameters()}
