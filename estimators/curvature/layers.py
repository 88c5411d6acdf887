"""The layers whose per-example gradients are products of their inputs and their outputs' gradients.

Every such layer is put in one form, s = Wa + b at each of P positions:

    a    (rows, P, in)              a convolution's patches; a normalization's standardized inputs
    g    (columns, rows, P, out)    ∂(vᵀz)/∂s for each column v

A normalization's W is diagonal. A grouped convolution has an axis of groups before `rows`.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsdbench.estimators.basics.footprint import tensors_in
from fsdbench.estimators.tracing.calls import Call, Trace, argument
from fsdbench.estimators.tracing.operations import CONVOLUTIONS, NORMALIZATIONS, RESHAPES

Kind = Literal["linear", "convolution", "normalization"]

# Where the functions of torch.nn.functional take their weight. The bias follows it.
_WEIGHT_AT = {"batch_norm": 3, "instance_norm": 3, "group_norm": 2, "layer_norm": 2, "rms_norm": 2}


@dataclass(frozen=True)
class Layer:
    """One call, whose parameters serve nothing else."""

    kind: Kind
    weight: str
    bias: str | None
    groups: int
    channels_first: bool
    batch_first: bool
    """Otherwise `rows` and P are not examples and positions; only their product has a meaning."""
    dense: bool
    """A linear layer with one row for each example."""
    last: bool
    """Its result is the network's output, with the same last axis."""

    def inputs(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """The a of a call, in memory of its own."""
        x = argument(args, kwargs, 0, "input").detach()
        if self.kind == "convolution":
            return self._arrange(_patches(x, args, kwargs))
        if self.kind == "linear":
            return self._arrange(x.clone())
        at = _WEIGHT_AT[function.__name__]
        rest = [None if i in (at, at + 1) else value for i, value in enumerate(args)]
        named = {k: None if k in ("weight", "bias") else value for k, value in kwargs.items()}
        with torch.no_grad():
            return self._arrange(
                function(*rest, **named), argument(args, kwargs, at, "weight").numel()
            )

    def gradients(self, g: Tensor, width: int) -> Tensor:
        """From (columns, *shape of s), for a layer of `width` outputs at each position."""
        arranged = self._arrange(g.flatten(0, 1), width)
        return torch.unflatten(arranged, -3, (len(g), -1)).movedim(-4, 0)

    def _arrange(self, values: Tensor, width: int | None = None) -> Tensor:
        if not self.channels_first:
            return values.reshape(len(values), -1, width or values.shape[-1])
        values = values.reshape(len(values), self.groups, values.shape[1] // self.groups, -1)
        return values.permute(1, 0, 3, 2).squeeze(0)


def find_layers(anchor: nn.Module, traced: Trace, axes: list[int | None]) -> list[Layer]:
    """`axes` has each call's batch axis."""
    names = {id(parameter): name for name, parameter in anchor.named_parameters()}
    uses = Counter(id(t) for call in traced.calls for t in call.given)
    last, layers = _last_call(traced), []
    for call, axis in zip(traced.calls, axes, strict=True):
        if (kind := _kind(call)) is None:
            continue
        at = _WEIGHT_AT.get(call.name, 1)
        x, weight = call.argument(0, "input"), call.argument(at, "weight")
        bias = None if call.name == "rms_norm" else call.argument(at + 1, "bias")
        keys = [id(weight)] if bias is None else [id(weight), id(bias)]
        if not all(key in names and uses[key] == 1 for key in keys):
            continue
        has_usual_axes = {
            "linear": weight.ndim == 2 and x.ndim >= 2,
            "convolution": weight.ndim == x.ndim,
            "normalization": weight.ndim < x.ndim,
        }[kind]
        bias_shape = weight.shape if kind == "normalization" else weight.shape[:1]
        if not has_usual_axes or (bias is not None and bias.shape != bias_shape):
            continue
        layers.append(
            Layer(
                kind,
                names[id(weight)],
                names.get(id(bias)),
                groups=(call.argument(6, "groups") or 1) if kind == "convolution" else 1,
                channels_first=call.name not in ("linear", "layer_norm", "rms_norm"),
                batch_first=axis == 0,
                dense=kind == "linear" and x.ndim == 2 and axis == 0,
                last=kind == "linear" and call is last,
            )
        )
    return layers


def _kind(call: Call) -> Kind | None:
    if not call.live or call.function is not getattr(functional, call.name, None):
        return None
    if call.name in CONVOLUTIONS:
        return "convolution"
    if call.name in NORMALIZATIONS:
        return "normalization"
    return "linear" if call.name == "linear" else None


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
