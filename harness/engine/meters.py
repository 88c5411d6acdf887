"""Measuring work: operations and memory, which are deterministic, and time, which is not."""

import math
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from fsdbench.estimators.basics.footprint import tensors_in

Clock: TypeAlias = Callable[[torch.device], float]


class Meter(TorchDispatchMode):
    """Within `with`, counts floating-point operations and the peak bytes of new tensors.

    A multiply-add is two operations. A pointwise operation or a reduction is one per element.
    Random numbers, copies, and scratch memory inside a kernel are not counted. With a GPU as the
    `device`, the peak is its allocator's, which does count that scratch memory.
    """

    def __init__(self, device: str = "cpu") -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self.flops = 0
        self.peak_nbytes = 0
        self._nbytes = 0
        self._gpu = device if torch.device(device).type == "cuda" else None
        self._allocated_before = 0
        if self._gpu:
            torch.cuda.reset_peak_memory_stats(device)
            self._allocated_before = torch.cuda.memory_allocated(device)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # There, `linear` and the like arrive in one piece.
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        self.flops += count_flops(func, args, kwargs, result)
        if self._gpu:
            self.peak_nbytes = torch.cuda.max_memory_allocated(self._gpu) - self._allocated_before
            return result
        known = {id(storage) for storage in _storages([args, kwargs])}
        for storage in _storages(result):
            if id(storage) not in known:
                known.add(id(storage))
                self._nbytes += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        self.peak_nbytes = max(self.peak_nbytes, self._nbytes)
        return result

    def _release(self, nbytes: int) -> None:
        self._nbytes -= nbytes


def _storages(value: object) -> list[torch.UntypedStorage]:
    return [
        tensor.untyped_storage()
        for tensor in tensors_in(value)
        if tensor.layout == torch.strided and not tensor.is_meta and not tensor._is_zerotensor()
    ]


def work_clock(device: torch.device) -> float:
    """Seconds, for timing work while other jobs run: on a CPU, this process's CPU time."""
    return time.process_time() if device.type == "cpu" else wall_clock(device)


def wall_clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def best_seconds(
    works: Sequence[Callable[[], object]],
    calls: int,
    repeats: int,
    device: str,
    clock: Clock = wall_clock,
) -> list[float]:
    """Seconds per call of each work, in the fastest of `repeats` blocks of `calls`. Warm up first.

    Other programs can only slow a block down, hence the fastest. The works take turns, so that a
    busy spell does not cover all blocks of one.
    """
    rounds = block_seconds(works, calls, repeats, device, clock)
    return [min(times) for times in zip(*rounds, strict=True)]


def block_seconds(
    works: Sequence[Callable[[], object]],
    calls: int,
    repeats: int,
    device: str,
    clock: Clock = wall_clock,
) -> list[list[float]]:
    """For each of `repeats` rounds, the seconds per call of each work in turn."""

    now = partial(clock, torch.device(device))

    def timed(work: Callable[[], object]) -> float:
        start = now()
        for _ in range(calls):
            work()
        return (now() - start) / calls

    return [[timed(work) for work in works] for _ in range(repeats)]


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
