"""The layers whose per-example gradients are products of their inputs and their outputs' gradients.

Every such layer is put in one form, s = Wa + b at each of P positions:

    a    (rows, P, in)              a convolution's patches; a normalization's standardized inputs
    g    (columns, rows, P, out)    ∂(vᵀz)/∂s for each column v

An elementwise layer's W is diagonal: it is a normalization, a learned scale, or a learned shift,
whose a is 1. An embedding's a is the token's number. A grouped convolution has an axis of groups
before `rows`.
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from fsdbench.estimators.tracing.calls import argument, function_name

Kind = Literal["linear", "convolution", "elementwise", "embedding"]
Order = Literal["example", "position"]

NORMALIZATION_WEIGHT_AT = {
    "batch_norm": 3,
    "instance_norm": 3,
    "group_norm": 2,
    "layer_norm": 2,
    "rms_norm": 2,
}
"""Where the functions of torch.nn.functional take their weight. The bias follows it."""


@dataclass(frozen=True)
class Layer:
    """One call that takes its parameters as they are."""

    kind: Kind
    weight: str
    bias: str | None
    use: int
    """How many calls read the weight before this one."""
    input_at: int | None
    """The position of its input among the call's arguments. A shift has none."""
    width: int
    """Its outputs at each position."""
    order: Order | None
    """Which varies more slowly in its result. None: not known, so `rows` are not the examples."""
    groups: int = 1
    channels_first: bool = False
    transposed: bool = False
    """Its weight is stored as (in, out), as in GPT-2."""
    broadcast: int = 0
    """If an embedding's one result is added to every example: the axes of an example there."""
    dense: bool = False
    """A linear layer with one row for each example."""
    last: bool = False
    """Its result is the network's output, with the same last axis."""
    sources: frozenset[int] = frozenset()
    """The first layers that the data passes on its way to this one's result, by their places."""

    @property
    def parameters(self) -> list[str]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    def inputs(self, function: Any, args: Any, kwargs: dict[str, Any], rows: int) -> Tensor:
        """The a of a call on `rows` examples, in memory of its own. Not for a shift."""
        assert self.input_at is not None
        x = argument(args, kwargs, self.input_at, "input").detach()
        if self.kind == "convolution":
            return self._from_channels(_patches(x, args, kwargs))
        if self.kind == "embedding":
            ids = x.reshape(1, -1).expand(rows, -1) if self.broadcast else x
            return self._from_rows(ids.clone()[None], rows, 1)[0]
        if (at := NORMALIZATION_WEIGHT_AT.get(function_name(function))) is None:
            width = x.shape[-1] if self.kind == "linear" else self.width
            return self._from_rows(x.clone()[None], rows, width)[0]
        rest = [None if i in (at, at + 1) else value for i, value in enumerate(args)]
        named = {k: None if k in ("weight", "bias") else value for k, value in kwargs.items()}
        with torch.no_grad():
            return self.arranged(function(*rest, **named)[None], rows)[0]

    def arranged(self, values: Tensor, rows: int) -> Tensor:
        """In the form of g, from (columns, *shape of s)."""
        if not self.channels_first:
            return self._from_rows(values, rows, self.width)
        together = self._from_channels(values.flatten(0, 1))
        return torch.unflatten(together, -3, (len(values), -1)).movedim(-4, 0)

    def _from_rows(self, values: Tensor, rows: int, width: int) -> Tensor:
        if self.order == "example":
            return values.reshape(len(values), rows, -1, width)
        if self.order == "position":
            return values.reshape(len(values), -1, rows, width).transpose(1, 2)
        return values.reshape(len(values), -1, 1, width)

    def _from_channels(self, values: Tensor) -> Tensor:
        values = values.reshape(len(values), self.groups, values.shape[1] // self.groups, -1)
        return values.permute(1, 0, 3, 2).squeeze(0)


def _patches(x: Tensor, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """(rows, channels × kernel, *positions), in the order of the flattened weight.

    Padding modes other than zeros need nothing here: the module pads before it convolves.
    """
    kernel = argument(args, kwargs, 1, "weight").shape[2:]

    def per_axis(position: int, keyword: str, default: int) -> list[Any]:
        value = argument(args, kwargs, position, keyword) or default
        values = list(value) if isinstance(value, tuple | list) else [value]
        return values * (len(kernel) // len(values))

    strides, dilations = per_axis(3, "stride", 1), per_axis(5, "dilation", 1)
    spans = [dilation * (size - 1) + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    margins: list[int] = []
    for span, padding in zip(spans, per_axis(4, "padding", 0), strict=True):
        named = {"same": ((span - 1) // 2, span // 2), "valid": (0, 0)}
        margins[:0] = named.get(padding, (padding, padding))
    windows = functional.pad(x, margins)
    for axis, (span, stride, dilation) in enumerate(zip(spans, strides, dilations, strict=True)):
        windows = windows.unfold(2 + axis, span, stride)[..., ::dilation]
    n = len(kernel)
    return windows.permute(0, 1, *range(2 + n, 2 + 2 * n), *range(2, 2 + n)).flatten(1, 1 + n)
