"""Running the caller's networks without changing them, and finding their parts."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import FsdError, Unsupported, describe, is_interruption
from fsdbench.estimators.networks.modes import evaluating

Network: TypeAlias = Callable[[Tensor], Tensor]

# Rows per forward pass where a large tensor goes through a network; fewer if they are images.
CHUNK_ROWS = 1024
_CHUNK_PIXEL_VALUES = 2**20

CALL_FAULTS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
"""What a network raises for inputs that do not suit it."""


def placement(network: nn.Module) -> tuple[torch.dtype, torch.device]:
    """The dtype and device of the network's first floating-point parameter."""
    for parameter in network.parameters():
        if parameter.is_floating_point():
            return parameter.dtype, parameter.device
    if any(type(module).__module__.startswith("torch.ao.") for module in network.modules()):
        return torch.float32, torch.device("cpu")  # Its quantized weights are packed away.
    raise FsdError("The network has no floating-point parameters.")


def version_of(tensor: Tensor) -> int:
    """torch's count of changes in place. It keeps none under inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def tensors_of(network: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers by name; a tied tensor appears once."""
    return {**dict(network.named_parameters()), **dict(network.named_buffers())}


def chunk_rows(inputs: Tensor) -> int:
    if inputs.ndim < 4:
        return CHUNK_ROWS
    return max(2, min(CHUNK_ROWS, _CHUNK_PIXEL_VALUES // math.prod(inputs.shape[1:])))


def two_or_more(inputs: Tensor) -> Tensor:
    """A lone row twice. Networks get no batch of one, whose axis a `squeeze()` would drop."""
    return inputs[[0, 0]] if len(inputs) == 1 else inputs


def forward(network: Network, inputs: Tensor) -> Tensor:
    """The network's outputs. It gets a copy of the inputs, since it may work in place."""
    if (count := inputs.shape[0]) == 1:
        return forward(network, two_or_more(inputs))[:1]
    if count > (rows := chunk_rows(inputs)):
        return torch.cat([forward(network, chunk) for chunk in inputs.split(rows)])
    outputs: Tensor = network(inputs.clone())
    return outputs


def checked_forward(network: nn.Module, inputs: Tensor, role: str) -> Tensor:
    """`forward`, for a network and inputs that have not yet been seen to suit each other."""
    return forward(lambda rows: checked_call(network, rows, role), inputs)


def checked_call(network: nn.Module, inputs: Tensor, role: str) -> Tensor:
    """One call on exactly these rows, with a clear error if the network or its outputs fail."""
    try:
        outputs: object = network(inputs)
    except CALL_FAULTS as error:
        if is_interruption(error):
            raise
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


def call_with(network: nn.Module, tensors: Mapping[str, Tensor], *arguments: object) -> Any:
    """The network's result with these in place of its parameters and buffers of the same names.

    `torch.func.functional_call` fails to restore a module that is registered under two names.
    """
    replacements = {id(own): tensors[n] for n, own in tensors_of(network).items() if n in tensors}
    tables: list[Any] = [t for m in network.modules() for t in (m._parameters, m._buffers)]
    places = [(t, key, own) for t in tables for key, own in t.items() if id(own) in replacements]
    try:
        for table, key, own in places:
            table[key] = replacements[id(own)]
        return network(*arguments)
    finally:
        for table, key, own in places:
            table[key] = own


def pinned(model: nn.Module, device: torch.device) -> Network:
    """The model as it is now, in eval mode, for running again during the backward pass."""
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        tensors = None  # TorchScript's cannot be swapped.
    else:
        tensors = tensors_of(model) | {name: kept.clone() for name, kept in model.named_buffers()}

    def run(inputs: Tensor) -> Tensor:
        with evaluating(model, device):
            outputs: Tensor = (
                model(inputs) if tensors is None else call_with(model, tensors, inputs)
            )
        return outputs

    return run


# By name, because their modules are slow to import.
_INNER = {"OptimizedModule": "_orig_mod", "DistributedDataParallel": "module"}


def unwrapped(network: nn.Module) -> nn.Module:
    """Without torch.compile and DistributedDataParallel."""
    while inner := _INNER.get(type(network).__name__):
        network = network.get_submodule(inner)
    return network


def find_layer(network: nn.Module, name: str) -> nn.Module:
    """By its name, or by the end of it, since adapters and wrappers put theirs in front."""
    layers: dict[str, nn.Module] = dict(network.named_modules(remove_duplicate=False))
    found = [name] if name in layers else [full for full in layers if full.endswith(f".{name}")]
    if len(found) > 1:
        raise FsdError(f"layer={name!r} could be {found[0]!r} or {found[1]!r}. Give its full name.")
    if not found:
        shallow = [full for full in layers if full and full.count(".") <= name.count(".")]
        raise FsdError.unknown("layer", name, shallow)
    return layers[found[0]]


class Head(nn.Module):
    """Shares the network's parameters, and returns its outputs from `start` up to `stop`."""

    def __init__(self, network: nn.Module, start: int, stop: int) -> None:
        super().__init__()
        self.network, self.start, self.stop = network, start, stop

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.network(inputs)
        return outputs[:, self.start : self.stop]
