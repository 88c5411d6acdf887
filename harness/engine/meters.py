"""Measuring work: operations and memory, which are deterministic, and time, which is not."""

import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fsdbench.estimators.basics.footprint import tensors_in
from fsdbench.harness.engine.flops import count_flops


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
