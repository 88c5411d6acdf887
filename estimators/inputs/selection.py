"""Which parts of a batch a network takes, and which of its outputs is compared.

Estimators know one input tensor and one output tensor. So a batch's several inputs are joined into
one row per example, and a `View` of the network splits each row again and picks the output.
"""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.inputs.packing import Packing
from fsdbench.estimators.networks.handling import contents, placement

Key: TypeAlias = str | int
Keys: TypeAlias = Key | Sequence[Key]


def require_key(key: object, argument: str, several: bool = False) -> None:
    """Keys are data, not functions, so that a summary can save them."""
    keys = key if several and isinstance(key, list | tuple) and key else [key]
    if key is not None and {type(one) for one in keys} not in ({str}, {int}):
        more = ", or a list of names or of positions" if several else ""
        raise FsdError(f"{argument} must be a name or a position{more}, not {key!r}.")


def pick(container: Any, key: Key, argument: str, what: str) -> Any:
    """An item of a dict or tuple, or a field of a named tuple or dataclass."""
    if isinstance(container, Mapping):
        if key in container:
            return container[key]
    elif isinstance(key, int):
        if isinstance(container, tuple | list) and -len(container) <= key < len(container):
            return container[key]
    elif not isinstance(container, Tensor) and hasattr(container, key):
        return getattr(container, key)
    raise FsdError(f"{argument} asks for {key!r}, but {what} is {contents(container)}.")


@dataclass(frozen=True)
class Part:
    """One of a network's several inputs."""

    name: str | None
    """The keyword that it is passed under. None: by position."""
    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, name: str | None, values: Tensor) -> Self:
        return cls(name, tuple(values.shape[1:]), str(values.dtype).removeprefix("torch."))


def join(tensors: Sequence[Tensor]) -> Tensor:
    """A row for each example. Unless all are of one type, it holds their bytes, losing nothing."""
    rows = [tensor.reshape(len(tensor), math.prod(tensor.shape[1:])) for tensor in tensors]
    if len({row.dtype for row in rows}) > 1:
        rows = [_reinterpret(row, torch.uint8) for row in rows]
    return torch.cat(rows, 1)


def split(rows: Tensor, parts: Sequence[Part], real: torch.dtype) -> Iterator[Tensor]:
    """What `join` was given, with floating-point inputs as `real`."""
    as_bytes = len({part.dtype for part in parts}) > 1
    start = 0
    for part in parts:
        dtype = getattr(torch, part.dtype)
        stop = start + math.prod(part.shape) * (dtype.itemsize if as_bytes else 1)
        values = _reinterpret(rows[:, start:stop], dtype) if as_bytes else rows[:, start:stop]
        values = values.to(real) if dtype.is_floating_point else values
        yield values.reshape(len(rows), *part.shape).contiguous()
        start = stop


def _reinterpret(rows: Tensor, dtype: torch.dtype) -> Tensor:
    flat = rows.flatten().clone(memory_format=torch.contiguous_format)
    return flat.view(dtype).reshape(len(rows), rows.shape[1] * rows.itemsize // dtype.itemsize)


@dataclass(frozen=True)
class Selection:
    """How a network is called, and how its result is read."""

    parts: tuple[Part, ...] | None = None
    """None: the network takes the inputs as they are."""
    output_key: Key | None = None
    packing: Packing | None = None

    def view(self, network: nn.Module) -> nn.Module:
        """The network as a function from one tensor to one tensor."""
        plain = self.parts is None and self.output_key is None and self.packing is None
        return (
            network if plain and not isinstance(network, nn.DataParallel) else View(network, self)
        )


class View(nn.Module):
    """Shares a network's layers, parameters and buffers, under their own names."""

    _network: nn.Module
    _runner: nn.Module

    def __init__(self, network: nn.Module, selection: Selection) -> None:
        super().__init__()
        self._selection, self.training = selection, False
        # Assigned the usual way, the network would become a child, and prefix every name.
        vars(self).update(
            _network=network,
            # Its replicas would run in other threads, where no call can be watched.
            _runner=network.module if isinstance(network, nn.DataParallel) else network,
            _modules=network._modules,
            _parameters=network._parameters,
            _buffers=network._buffers,
        )

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        return self._network.named_modules(*args, **kwargs)

    def forward(self, inputs: Tensor) -> Any:
        parts, packing = self._selection.parts, self._selection.packing
        values = [inputs] if parts is None else [*split(inputs, parts, placement(self._network)[0])]
        if packing is None:
            return self._outputs(values)
        values, positions = packing.arrange(values)
        outputs = self._outputs(values)
        if isinstance(outputs, Tensor) and outputs.shape[:1] == values[0].shape[:1]:
            return outputs[positions]
        return outputs  # The caller says what is wrong with them.

    def _outputs(self, values: list[Tensor]) -> Any:
        parts, key = self._selection.parts, self._selection.output_key
        outputs = self._runner(*values) if parts is None else self._call(tuple(values), parts)
        return outputs if key is None else pick(outputs, key, "output_key", "the network's output")

    def _call(self, values: tuple[Tensor, ...], parts: Sequence[Part]) -> Any:
        """By keyword or by position; as one dict or tuple if `forward` takes nothing else."""
        named = {p.name: v for p, v in zip(parts, values, strict=True) if p.name is not None}
        args = () if named else values
        try:
            signature = inspect.signature(self._runner.forward)
        except ValueError:  # Traced modules have none.
            return self._runner(*args, **named)
        try:
            signature.bind(*args, **named)
        except TypeError:
            if len(signature.parameters) == 1:
                return self._runner(named or values)
        return self._runner(*args, **named)
