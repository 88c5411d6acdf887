"""Running a network on many rows in bounded memory, with gradients too."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from fsdbench.estimators.basics.footprint import tensors_in
from fsdbench.estimators.core.interface import Context

WHOLE_LIMIT = 2**27
"""The most activations, over all rows, that a call keeps for its backward pass."""
PASS_LIMIT = 2**24
"""The activations of each pass, in a call that has more."""
_LARGE_NETWORK = 2**25
"""Parameters that, with their gradients and Adam's two averages, take up `WHOLE_LIMIT`."""


def row_size(anchor: nn.Module, inputs: Tensor, context: Context) -> int:
    """What one example counts toward the limits: the numbers that the anchor computes for it.

    They count for less in a network so large that training it takes more memory than the limit.
    Its passes would otherwise be spent on reading the weights.
    """
    if "row size" not in context.cache:
        allowance = max(1, sum(p.numel() for p in anchor.parameters()) / _LARGE_NETWORK)
        context.cache["row size"] = math.ceil(measure_row_size(anchor, inputs) / allowance)
    size: int = context.cache["row size"]
    return size


def measure_row_size(anchor: nn.Module, inputs: Tensor) -> int:
    few, many = (_numbers_computed(anchor, inputs[[0] * rows]) for rows in (2, 3))
    return max(many - few, inputs[0].numel())


def fits_at_once(rows: int, size: int) -> bool:
    return rows * size <= WHOLE_LIMIT


def in_passes(run: Callable[[slice], Tensor], rows: int, size: int) -> Tensor:
    """`run` on one slice of the rows after another, with the results joined.

    No pass keeps its activations: the backward pass calls `run` again. So `run` must give the same
    later, whatever the caller does to the model meanwhile. `torch.func` allows no such
    recomputation, so under its transforms the activations are kept.
    """
    step = max(2, PASS_LIMIT // size)  # `forward` would run a lone row twice.
    slices = [slice(start, start + step) for start in range(0, rows, step)]
    if not torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
        return torch.cat([run(part) for part in slices])
    return torch.cat(
        [checkpoint(run, part, use_reentrant=False, preserve_rng_state=False) for part in slices]
    )


def _numbers_computed(anchor: nn.Module, inputs: Tensor) -> int:
    with torch.no_grad(), Counting() as counter:
        anchor(inputs)
    total: int = counter.total
    return total


class Counting(TorchFunctionMode):
    """Counts the numbers in new tensors. Views and in-place results take no memory."""

    def __init__(self) -> None:
        super().__init__()
        self.total = 0

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        given = {id(tensor) for tensor in tensors_in(args)}
        for tensor in tensors_in(result):
            if id(tensor) not in given and id(tensor._base) not in given:
                self.total += tensor.numel()
        return result
