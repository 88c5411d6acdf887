"""The layers whose per-example gradients are products of their inputs and their outputs' gradients.

Every such layer is put in one form, s = Wa + b at each of P positions:

    a    (rows, P, in)              a convolution's patches; a normalization's standardized inputs
    g    (columns, rows, P, out)    ∂(vᵀz)/∂s for each column v

An elementwise layer's W is diagonal: it is a normalization, a learned scale, or a learned shift,
whose a is 1. An embedding's a is the token's number. A grouped convolution has an axis of groups
before `rows`.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsdbench.estimators.basics.footprint import tensors_in
from fsdbench.estimators.tracing.calls import (
    Call,
    Trace,
    argument,
    batch_axis,
    function_name,
    other_batch,
    trace,
)
from fsdbench.estimators.tracing.operations import CONVOLUTIONS, NORMALIZATIONS, RESHAPES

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


def find_layers(anchor: nn.Module, traced: Trace) -> list[Layer]:
    """In the order of their calls. Their parameters may have other uses too."""
    search = _Search(anchor, traced)
    layers: list[Layer] = []
    sources: dict[int, frozenset[int]] = {}
    for call in traced.calls:
        earlier = frozenset(place for t in call.given for place in sources.get(id(t), ()))
        if (layer := search.layer_of(call)) is not None:
            earlier = earlier or frozenset([len(layers)])
            layers.append(replace(layer, sources=earlier))
        sources |= {id(t): earlier.union(sources.get(id(t), ())) for t in call.changed}
        search.uses.update(map(id, read_by(call)))
    return layers


def is_idle(function: Any, args: Any, result: object) -> bool:
    """Whether a call just hands its tensor back, as a cast to the same type does."""
    return function_name(function) in RESHAPES and bool(args) and result is args[0]


def read_by(call: Call) -> list[Tensor]:
    return [] if is_idle(call.function, call.args, call.result) else call.given


class _Search:
    """Recognizes the layers in a trace, and finds where each keeps its examples."""

    def __init__(self, anchor: nn.Module, traced: Trace) -> None:
        self.uses: Counter[int] = Counter()
        self._names = {id(parameter): name for name, parameter in anchor.named_parameters()}
        self._last = _last_call(traced)
        self._axes = _batch_axes(anchor, traced)
        self._readers: defaultdict[int, list[Call]] = defaultdict(list)
        for call in traced.calls:
            for tensor in read_by(call):
                self._readers[id(tensor)].append(call)

    def layer_of(self, call: Call) -> Layer | None:
        # What a call in place returns may be thrown away, and so cannot be tapped.
        if not isinstance(call.result, Tensor) or any(call.result is t for t in call.given):
            return None
        if call.name == "addmm":
            return self._transposed_linear(call)
        if call.name in ("add", "mul", "expand"):
            return self._scale_or_shift(call)
        if call.function is not getattr(functional, call.name, None):
            return None
        return self._embedding(call) if call.name == "embedding" else self._functional(call)

    def _start(self, weight: object, bias: object = None) -> "partial[Layer] | None":
        """A layer with these parameters, if that is what they are."""
        if id(weight) not in self._names or not (bias is None or id(bias) in self._names):
            return None
        names = self._names[id(weight)], self._names.get(id(bias))
        return partial(Layer, weight=names[0], bias=names[1], use=self.uses[id(weight)])

    def _functional(self, call: Call) -> Layer | None:
        if not call.live or call.name not in {"linear", *CONVOLUTIONS, *NORMALIZATIONS}:
            return None
        at = NORMALIZATION_WEIGHT_AT.get(call.name, 1)
        x, weight = call.argument(0, "input"), call.argument(at, "weight")
        bias = None if call.name == "rms_norm" else call.argument(at + 1, "bias")
        if (start := self._start(weight, bias)) is None:
            return None
        shape = weight.shape if call.name in NORMALIZATIONS else weight.shape[:1]
        if bias is not None and bias.shape != shape:
            return None
        width, channels_first = shape.numel(), call.name not in ("linear", "layer_norm", "rms_norm")
        batch_first = self._axes.get(id(call.result)) == 0
        order = self._order(call.result, width) if batch_first or not channels_first else None
        start = partial(start, input_at=0, width=width, order=order, channels_first=channels_first)
        if call.name in NORMALIZATIONS:
            return start("elementwise") if weight.ndim < x.ndim else None
        if call.name in CONVOLUTIONS:
            groups = call.argument(6, "groups") or 1
            return start("convolution", groups=groups) if weight.ndim == x.ndim else None
        if weight.ndim != 2 or x.ndim < 2:
            return None
        return start("linear", dense=x.ndim == 2 and batch_first, last=call is self._last)

    def _transposed_linear(self, call: Call) -> Layer | None:
        if call.kwargs or len(call.args) != 3 or not call.live:
            return None
        bias, _, weight = call.args
        if (start := self._start(weight, bias)) is None or bias.shape != weight.shape[1:]:
            return None
        order, last = self._order(call.result, len(bias)), call is self._last
        return start("linear", input_at=1, width=len(bias), order=order, transposed=True, last=last)

    def _scale_or_shift(self, call: Call) -> Layer | None:
        """A parameter that spans the last axes of what it multiplies, joins or is expanded to."""
        operands = call.args[:1] if call.name == "expand" else call.args
        places = [at for at, operand in enumerate(operands) if id(operand) in self._names]
        if call.kwargs or len(places) != 1 or (call.name != "expand" and len(operands) != 2):
            return None
        weight, result = operands[places[0]], call.result
        input_at = 1 - places[0] if call.name == "mul" else None
        if input_at is not None and getattr(operands[input_at], "shape", None) != result.shape:
            return None
        start, order = self._start(weight), self._order(result, weight.numel())
        if start is None or order is None or not _spans_last_axes(weight, result):
            return None
        return start("elementwise", input_at=input_at, width=weight.numel(), order=order)

    def _embedding(self, call: Call) -> Layer | None:
        weight = call.argument(1, "weight")
        rescales = call.argument(3, "max_norm") is not None or call.argument(
            5, "scale_grad_by_freq"
        )
        if (start := self._start(weight)) is None or rescales:
            return None
        width = weight.shape[1]
        order = self._order(call.result, width)
        layer = start("embedding", input_at=0, width=width, order=order)
        if order is None and (axes := self._broadcast_axes(call.result)):
            return replace(layer, order="example", broadcast=axes)
        return layer if order is not None or call.live else None

    def _broadcast_axes(self, tensor: Tensor) -> int:
        """An example's axes, if the tensor's one use is to be added to each example. Else 0."""
        readers = self._readers[id(tensor)]
        if len(readers) != 1 or readers[0].name not in ("add", "iadd"):
            return 0
        total = readers[0].result
        fits = tensor.shape in (total.shape[1:], (1, *total.shape[1:]))
        return int(total.ndim) - 1 if fits and self._axes.get(id(total)) == 0 else 0

    def _order(self, result: Tensor, width: int) -> Order | None:
        """Where examples and positions share an axis, the reshaping that parts them tells."""
        while (axis := self._axes.get(id(result))) is None:
            reshapes = [call for call in self._readers[id(result)] if call.name in RESHAPES]
            if not reshapes:
                return None
            result = reshapes[0].result
        after = math.prod(result.shape[axis + 1 :])
        if axis == 0 and after % width == 0:
            return "example"
        return "position" if after == width else None


def _spans_last_axes(small: Tensor, large: Tensor) -> bool:
    shape = tuple(small.shape)
    while shape[:1] == (1,):
        shape = shape[1:]
    return len(shape) < large.ndim and tuple(large.shape[large.ndim - len(shape) :]) == shape


def _batch_axes(anchor: nn.Module, traced: Trace) -> dict[int, int | None]:
    """The batch's axis in each call's result, by the result's id."""
    other = trace(anchor, other_batch(traced.sample))
    if [call.name for call in traced.calls] != [call.name for call in other.calls]:
        return {}
    return {
        id(one.result): batch_axis(one.result, two.result, len(traced.sample))
        for one, two in zip(traced.calls, other.calls, strict=True)
    }


def _last_call(traced: Trace) -> Call | None:
    """The call that makes the outputs, if only reshaping that keeps the last axis follows it."""
    current = traced.outputs
    for call in reversed(traced.calls):
        if call.result is not current or current.shape[-1] != traced.outputs.shape[-1]:
            return None
        if call.name not in RESHAPES:
            return call
        current = next(tensors_in([call.args, call.kwargs]))
    return None


class Positions:
    """Tells a batch's real positions from padding, which no gradient reaches in any layer.

    One layer alone cannot tell: a classifier's last block has a gradient at just one token, and the
    query of a text's first token has none. So layers at the same positions are taken together.
    Before any gradient is added, all positions count.
    """

    def __init__(self, layers: list[Layer]) -> None:
        self._layers = layers
        self._reached: dict[Hashable, Tensor] = {}

    def add(self, gradients: list[Tensor]) -> None:
        """Each layer's g, for some columns."""
        for layer, g in zip(self._layers, gradients, strict=True):
            key = _family(layer, g)
            self._reached[key] = g.any(-1).flatten(0, -3).any(0) | self._reached.get(key, False)

    def counted(self, layer: Layer, a: Tensor) -> Tensor:
        """The a of the positions that count, as ([groups,] positions, in)."""
        reached = self._reached.get(_family(layer, a))
        # Layers that no gradient reaches though it reaches others are detached, or behind zeros.
        if reached is None or (not reached.any() and any(map(Tensor.any, self._reached.values()))):
            return a.flatten(-3, -2)
        return a[..., reached, :]


def _family(layer: Layer, values: Tensor) -> Hashable:
    """An encoder's positions are not its decoder's, even where they are equally many."""
    return layer if layer.order is None else (layer.sources, values.shape[-3:-1])
