"""The floating-point operations in one call of a torch kernel."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

_aten = torch.ops.aten
_REDUCTIONS = {_aten.sum, _aten.mean, _aten.linalg_vector_norm, _aten._softmax, _aten._log_softmax}
_COPIES = {_aten.clone, _aten.copy_, _aten._to_copy}


def count_flops(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    """A kernel for a whole layer, such as attention or an LSTM, counts as its matrix products."""
    packet = func.overloadpacket
    if packet in _MULTIPLY_ADDS:
        return 2 * _MULTIPLY_ADDS[packet](*args)
    if packet in flop_registry:
        return int(flop_registry[packet](*args, **kwargs, out_val=result))
    if not isinstance(result, Tensor) or not result.is_floating_point() or result.is_meta:
        return 0
    if packet in _REDUCTIONS:
        return int(args[0].numel())
    return result.numel() if torch.Tag.pointwise in func.tags and packet not in _COPIES else 0


def _linear(inputs: Tensor, *weights: Tensor) -> int:
    """Each position of the inputs meets each matrix once."""
    positions = inputs.numel() // inputs.size(-1)
    return positions * sum(weight.numel() for weight in weights if weight.ndim == 2)


def _pairs(query: Tensor, key: Tensor) -> int:
    """Each value of a query meets each of its sequence's keys once."""
    if query.is_nested:
        return sum(map(_pairs, query.unbind(), key.unbind()))
    return query.numel() * key.shape[-2]


def _added_product(_: Tensor, left: Tensor, right: Tensor) -> int:
    return left.numel() * right.shape[-1]


def _trilinear(tensors: Sequence[Tensor], new_axes: Sequence[Sequence[int]]) -> int:
    """The kernel of `nn.Bilinear` sums a product of three tensors, broadcast along new axes."""
    shapes = [list(tensor.shape) for tensor in tensors]
    for shape, axes in zip(shapes, new_axes, strict=True):
        for axis in sorted(axes):
            shape.insert(axis, 1)
    return math.prod(map(max, *shapes))


# What torch's table lacks, from each kernel's positional arguments. Attention's backward pass
# computes the scores again, so it has five products where the forward pass has two.
_MULTIPLY_ADDS: dict[Any, Callable[..., int]] = {
    _aten.mv: lambda *a: a[0].numel(),
    _aten.dot: lambda *a: a[0].numel(),
    _aten.addmv: lambda *a: a[1].numel(),
    _aten.addmv_: lambda *a: a[1].numel(),
    _aten.addbmm: _added_product,
    _aten.addbmm_: _added_product,
    _aten.addmm_: _added_product,
    _aten.baddbmm_: _added_product,
    _aten._trilinear: lambda *a: _trilinear(a[:3], a[3:6]),
    _aten._scaled_dot_product_flash_attention_for_cpu: lambda *a: 2 * _pairs(*a[:2]),
    _aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda *a: 5 * _pairs(*a[1:3]),
    _aten._native_multi_head_attention: lambda *a: _linear(a[0], a[5], a[7]) + 2 * _pairs(*a[:2]),
    _aten._transformer_encoder_layer_fwd: lambda x, *a: (
        _linear(x, a[2], a[4], a[13], a[15]) + 2 * _pairs(x, x)
    ),
    _aten.mkldnn_rnn_layer: lambda *a: _linear(*a[:3]),
    _aten.mkldnn_rnn_layer_backward: lambda *a: 2 * _linear(*a[:3]),
    _aten._cudnn_rnn: lambda x, weights, *_: _linear(x, *weights),
    _aten._cudnn_rnn_backward: lambda x, weights, *_: 2 * _linear(x, *weights),
}
