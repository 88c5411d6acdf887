"""Which parts of a batch a network takes, and which of its outputs is compared.

Estimators know one input tensor and one output tensor. So a batch's several inputs are joined into
one row per example, and a `View` of the network splits each row again and picks the output.
"""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self, TypeAlias

import torch
from pydantic import StrictInt, StrictStr
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.inputs.packing import Packing
from fsdbench.estimators.networks.handling import contents, placement
from fsdbench.estimators.networks.wrappers import find_layer

Key: TypeAlias = str | int
Keys: TypeAlias = Key | Sequence[Key]

COUNTED = "counted positions"
"""The name of a row's last part, if that is a mask for the outputs and no input."""
LOGITS = "logits"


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
    class_axis: int | None = None
    layer: str | None = None
    mask_key: StrictStr | StrictInt | Literal[False] | None = None
    """As the caller gave it, for reading other data alike."""

    def view(self, network: nn.Module, always: bool = False, masked: bool = True) -> nn.Module:
        """The network as a function from one tensor to one tensor.

        `always`: even where it is one already, so that it gets its inputs in its own dtype.
        `masked`: outputs are 0 where they do not count, and so add nothing to any distance.
        """
        choices = self.parts, self.output_key, self.packing, self.class_axis, self.layer
        plain = choices == (None,) * len(choices)
        if plain and not always and not isinstance(network, nn.DataParallel):
            return network
        return View(network, self, masked)

    def counted(self, rows: Tensor) -> Tensor | None:
        """The positions of these rows' outputs that count. None: all."""
        if self.parts is None or self.parts[-1].name != COUNTED:
            return None
        *_, mask = split(rows, self.parts, torch.float32)
        return mask


class View(nn.Module):
    """Shares a network's layers, parameters and buffers, under their own names."""

    _network: nn.Module
    _runner: nn.Module

    def __init__(self, network: nn.Module, selection: Selection, masked: bool) -> None:
        super().__init__()
        self.selection, self._masked, self.training = selection, masked, False
        self.picked_logits = False
        """Whether it has taken the network's `logits`, though no key asked for them."""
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
        selection, real = self.selection, placement(self._network)[0]
        parts, packing, counted = selection.parts, selection.packing, None
        if parts is None:
            values = [inputs.to(real) if inputs.is_floating_point() else inputs]
        else:
            values = [*split(inputs, parts, real)]
            if parts[-1].name == COUNTED:
                parts, counted = parts[:-1], values.pop()
        values, positions = (values, None) if packing is None else packing.arrange(values)
        outputs = self._picked(self._run(values, parts))
        if not isinstance(outputs, Tensor) or outputs.shape[:1] != values[0].shape[:1]:
            return outputs  # The caller says what is wrong with them.
        outputs = self._classes_last(outputs if positions is None else outputs[positions])
        if counted is None or not self._masked or outputs.shape[: counted.ndim] != counted.shape:
            return outputs
        return outputs.where(
            counted.reshape(*counted.shape, *[1] * (outputs.ndim - counted.ndim)), 0
        )

    def _run(self, values: list[Tensor], parts: Sequence[Part] | None) -> Any:
        """What the network returns, or else what its `layer` does."""
        run = (
            partial(self._runner, *values) if parts is None else partial(self._call, values, parts)
        )
        if (name := self.selection.layer) is None:
            return run()
        results = []

        def keep(_: nn.Module, __: Any, result: Any) -> None:
            # The next layer may work in place.
            results.append(result.clone() if isinstance(result, Tensor) else result)

        with find_layer(self._runner, name).register_forward_hook(keep):
            run()
        if len(results) != 1:
            raise FsdError(f"The layer {name!r} runs {len(results)} times in a pass, not once.")
        return results[0]

    def _picked(self, outputs: Any) -> Any:
        """A student may return as a plain tensor what its teacher calls `logits`."""
        key = self.selection.output_key
        if isinstance(outputs, Tensor) and key in (None, LOGITS):
            return outputs
        has_logits = LOGITS in outputs if isinstance(outputs, Mapping) else hasattr(outputs, LOGITS)
        if key is None and has_logits:
            key, self.picked_logits = LOGITS, True
        elif key is None and self.selection.layer is not None:
            # A block of a transformer gives its hidden states first.
            return next(iter(outputs.values() if isinstance(outputs, Mapping) else outputs))
        return outputs if key is None else pick(outputs, key, "output_key", "the network's output")

    def _classes_last(self, outputs: Tensor) -> Tensor:
        if (axis := self.selection.class_axis) is None:
            return outputs
        if not 0 < abs(axis) < outputs.ndim:
            raise FsdError(
                f"class_axis={axis} does not suit outputs of shape {tuple(outputs.shape)}, whose "
                "axis 0 is the batch."
            )
        return outputs.movedim(axis, -1)

    def _call(self, given: list[Tensor], parts: Sequence[Part]) -> Any:
        """By keyword or by position; as one dict or tuple if `forward` takes nothing else."""
        values = tuple(given)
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
