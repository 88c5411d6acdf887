"""Which parts of a batch a network takes, and which of its outputs is compared.

Estimators know one input tensor and one output tensor. So a batch's several inputs are joined into
one row per example, and a `View` of the network splits each row again and picks the output.
"""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self, TypeAlias

import torch
from pydantic import StrictInt, StrictStr
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.inputs.model_info import class_order, runner_of
from fsdbench.estimators.networks.running import (
    contents,
    evaluating,
    find_layer,
    placement,
    plain_attention,
)


def lengths_in(values: Tensor) -> Tensor:
    """An input's own numbers if it has one for each row; else its steps that are not all zero."""
    if values.ndim == 1:
        return values.long()
    return values.reshape(*values.shape[:2], -1).ne(0).any(2).sum(1)


def of_length(values: Tensor, length: int) -> Tensor:
    """An input like this one, for which `lengths_in` gives that length."""
    if values.ndim == 1:
        return torch.full_like(values, length)
    filled = torch.zeros_like(values)
    filled[:, :length] = 1
    return filled


@dataclass(frozen=True)
class Packing:
    """For a network that packs its sequences: how to batch rows so that none affects another."""

    part: int
    """The position of the input that has the lengths."""
    sorts: bool
    """Whether the network wants the longest row first."""
    longest: int | None
    """The data's greatest length, if outputs are only as long as their batch's longest row."""

    def arrange(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
        """The batch to run, and where in its outputs the given rows are."""
        count, batch = len(inputs[0]), list(inputs)
        if self.longest is not None:
            extra = [values[:1] for values in batch]
            extra[self.part] = of_length(extra[self.part], self.longest)
            batch = [torch.cat(pair) for pair in zip(batch, extra, strict=True)]
        if not self.sorts:
            return batch, torch.arange(count, device=batch[0].device)
        order = lengths_in(batch[self.part]).argsort(descending=True, stable=True)
        return [values[order] for values in batch], order.argsort()[:count]


Key: TypeAlias = str | int
Keys: TypeAlias = Key | Sequence[Key]

COUNTED = "counted positions"
"""The name of a row's last part, if that is a mask for the outputs and no input."""
ATTENTION_MASK, LOGITS = "attention_mask", "logits"
SPAN, SENTENCE = ("start_logits", "end_logits"), "sentence_embedding"
# Padding's logit, where the tokens are the classes. Unlike −∞, it also cancels in a difference.
_IMPOSSIBLE = -1e4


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


def usual_output_key(outputs: object) -> Key | tuple[Key, ...] | None:
    """What is compared unasked, of all that a network returns."""

    def has(name: str) -> bool:
        return name in outputs if isinstance(outputs, Mapping) else hasattr(outputs, name)

    if all(map(has, SPAN)):
        return SPAN
    return next(filter(has, (LOGITS, SENTENCE)), None)


@dataclass(frozen=True)
class Selection:
    """How a network is called, and how its result is read. A summary saves it."""

    parts: tuple[Part, ...] | None = None
    """None: the network takes the inputs as they are."""
    output_key: Key | tuple[Key, ...] | None = None
    """The tensors of several keys are stacked on a new last axis."""
    packing: Packing | None = None
    class_axis: int | None = None
    layer: str | None = None
    mask_key: StrictStr | StrictInt | Literal[False] | None = None
    """For reading other data alike. None: the real tokens count."""
    constants: tuple[tuple[str, bool | int | str], ...] = ()
    """The entries of a batch that hold for all its rows, such as `use_cache`."""
    prefix: int | None = None
    """If there is an output for each token: how many more come first, as for a soft prompt."""
    over_tokens: bool = False
    """Whether the tokens are the classes, as for the start of an answer."""
    classes: tuple[str, ...] | None = None
    """The anchor's names of the logits. Another network's logits are put in their order."""
    unpadded: tuple[str, ...] = ()
    """If rows must run one by one: the inputs that are cut to the mask's length for that."""
    output_shape: tuple[int, ...] = ()
    """What such a row's outputs are then padded to, with zeros."""
    plain_attention: bool = False
    """Whether to avoid fused attention, if a network gets it only without gradients."""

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
        if self.parts is None or self.parts[-1].name != COUNTED or self.over_tokens:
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
        # Assigned the usual way, the network would become a child, and prefix every name.
        vars(self).update(
            _network=network,
            _runner=runner_of(network),
            _modules=network._modules,
            _parameters=network._parameters,
            _buffers=network._buffers,
        )

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        return self._network.named_modules(*args, **kwargs)

    def forward(self, inputs: Tensor) -> Any:
        selection, real = self.selection, placement(self._network)[0]
        parts, counted = selection.parts, None
        if parts is None:
            values = [inputs.to(real) if inputs.is_floating_point() else inputs]
        else:
            values = [*split(inputs, parts, real)]
            if parts[-1].name == COUNTED:
                parts, counted = parts[:-1], values.pop()
        if selection.unpadded:
            assert parts is not None
            rows = zip(*(value.split(1) for value in values), strict=True)
            outputs = torch.cat([self._alone(row, parts) for row in rows])
        else:
            outputs = self._outputs(values, parts, values[0] if counted is None else counted)
        is_batch = isinstance(outputs, Tensor) and outputs.shape[:1] == inputs.shape[:1]
        if counted is None or not is_batch or not (self._masked or selection.over_tokens):
            return outputs  # If they are no batch, the caller says so.
        require_fitting(counted, outputs)
        counted = counted.reshape(*counted.shape, *[1] * (outputs.ndim - counted.ndim))
        if selection.over_tokens:
            return outputs.where(counted, _IMPOSSIBLE).movedim(1, -1)
        return outputs.where(counted, 0)

    def _alone(self, row: Sequence[Tensor], parts: Sequence[Part]) -> Tensor:
        named = dict(zip((part.name for part in parts), row, strict=True))
        length = max(1, int(named[ATTENTION_MASK].count_nonzero()))
        cut = [v[:, :length] if k in self.selection.unpadded else v for k, v in named.items()]
        with evaluating(self._network, row[0].device):  # No row leaves its state to the next.
            outputs = self._outputs(cut, parts, named[ATTENTION_MASK][:, :length])
        sizes = zip(outputs.shape[:0:-1], self.selection.output_shape[::-1], strict=True)
        return nn.functional.pad(outputs, [n for now, wanted in sizes for n in (0, wanted - now)])

    def _outputs(self, values: list[Tensor], parts: Sequence[Part] | None, tokens: Tensor) -> Any:
        """Classes last, in the anchor's order. `tokens` is as long as the sequences."""
        selection, packing = self.selection, self.selection.packing
        values, positions = (values, None) if packing is None else packing.arrange(values)
        with plain_attention() if selection.plain_attention else nullcontext():
            outputs = self._picked(self._run(values, parts))
        if not isinstance(outputs, Tensor) or outputs.shape[:1] != values[0].shape[:1]:
            return outputs
        outputs = self._classes_last(outputs if positions is None else outputs[positions])
        if selection.prefix is not None and outputs.ndim > 1:
            extra = outputs.shape[1] - tokens.shape[1]
            if extra > 0 and (extra == selection.prefix or hasattr(self._runner, "peft_config")):
                outputs = outputs[:, extra:]
        if selection.output_key == SENTENCE:  # `encode` does this, and `forward` does not.
            return outputs[:, : getattr(self._runner, "truncate_dim", None)]
        order = selection.classes and class_order(selection.classes, self._runner)
        return outputs[..., order] if order and len(order) == outputs.shape[-1] else outputs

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
        """A student may return as a plain tensor what its teacher has under a usual name."""
        key = self.selection.output_key
        if isinstance(outputs, Tensor) and key in (None, LOGITS, SENTENCE):
            return outputs
        key = usual_output_key(outputs) if key is None else key
        if key is None and self.selection.layer is not None:
            # A block of a transformer gives its hidden states first.
            return next(iter(outputs.values() if isinstance(outputs, Mapping) else outputs))
        take = partial(pick, outputs, argument="output_key", what="the network's output")
        if isinstance(key, tuple):
            return torch.stack([take(one) for one in key], -1)
        return outputs if key is None else take(key)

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
        named: dict[str, object] = {
            part.name: value for part, value in zip(parts, values, strict=True) if part.name
        }
        args = () if named else values
        named.update(self.selection.constants)
        try:
            signature = inspect.signature(self._runner.forward)
        except ValueError:  # Traced modules have none.
            return self._runner(*args, **named)
        try:
            signature.bind(*args, **named)
        except TypeError:
            if sum(p.kind != p.VAR_KEYWORD for p in signature.parameters.values()) == 1:
                return self._runner(named or values)
        return self._runner(*args, **named)


def require_fitting(counted: Tensor, outputs: Tensor) -> None:
    if outputs.shape[: counted.ndim] != counted.shape:
        raise FsdError(
            f"The mask has shape {tuple(counted.shape[1:])} for an example, which does not fit its "
            f"outputs of shape {tuple(outputs.shape[1:])}. Say with class_axis where the classes "
            "are, name another mask_key, or count every position with mask_key=False."
        )
