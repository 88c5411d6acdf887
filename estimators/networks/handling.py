"""Copying and running the caller's networks without changing them."""

import copy
import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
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
    statistics = [(m, dict(m._buffers)) for m in switched if isinstance(m, _BatchNorm)]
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
    return forward(partial(_checked_call, network, role), inputs)


def _checked_call(network: nn.Module, role: str, inputs: Tensor) -> Tensor:
    try:
        outputs: object = network(inputs)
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


def require_finite(network: nn.Module, role: str) -> None:
    for name, parameter in network.named_parameters():
        if not parameter.isfinite().all():
            raise FsdError(f"The {role}'s parameter {name!r} holds NaN or infinity.")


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
