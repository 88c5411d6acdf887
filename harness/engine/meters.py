"""Measuring work: operations and memory, which are deterministic, and time, which is not."""

import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from fsdbench.estimators.basics.footprint import tensors_in

_aten = torch.ops.aten
# torch's table has matrix products, convolutions and attention, but not these.
_VECTOR_PRODUCTS = {_aten.mv: 0, _aten.dot: 0, _aten.addmv: 1}
_REDUCTIONS = {_aten.sum, _aten.mean, _aten.linalg_vector_norm, _aten._softmax, _aten._log_softmax}
_COPIES = {_aten.clone, _aten.copy_, _aten._to_copy}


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
        result = func(*args, **kwargs)
        self.flops += _flops(func, args, kwargs, result)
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


def _flops(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    packet = func.overloadpacket
    if packet in flop_registry:
        return int(flop_registry[packet](*args, **kwargs, out_val=result))
    if packet in _VECTOR_PRODUCTS:
        return 2 * int(args[_VECTOR_PRODUCTS[packet]].numel())
    if not isinstance(result, Tensor) or not result.is_floating_point() or result.is_meta:
        return 0
    if packet in _REDUCTIONS:
        return int(args[0].numel())
    return result.numel() if torch.Tag.pointwise in func.tags and packet not in _COPIES else 0


def work_clock(device: torch.device) -> float:
    """Seconds, for timing work while other jobs run: on a CPU, this process's CPU time."""
    if device.type == "cpu":
        return time.process_time()
    torch.cuda.synchronize(device)
    return time.perf_counter()


def best_seconds(
    works: Sequence[Callable[[], object]], calls: int, repeats: int, device: str
) -> list[float]:
    """Seconds per call of each work, in the fastest of `repeats` blocks of `calls`. Warm up first.

    Other programs can only slow a block down, hence the fastest. The works take turns, so that a
    busy spell does not cover all blocks of one.
    """
    return [min(times) for times in zip(*block_seconds(works, calls, repeats, device), strict=True)]


def block_seconds(
    works: Sequence[Callable[[], object]], calls: int, repeats: int, device: str
) -> list[list[float]]:
    """For each of `repeats` rounds, the seconds per call of each work in turn."""

    def now() -> float:
        if torch.device(device).type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    def timed(work: Callable[[], object]) -> float:
        start = now()
        for _ in range(calls):
            work()
        return (now() - start) / calls

    return [[timed(work) for work in works] for _ in range(repeats)]
