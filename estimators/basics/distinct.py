"""Counting different examples. A summary that keeps none may only hold what ten of them share."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from fsdbench.estimators.basics.errors import Unsupported

MIN_EXAMPLES = 10

_WHOLE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int32}
_PIECE_VALUES = 2**20


def fingerprints(rows: Tensor) -> Tensor:
    """On the CPU, a whole number for each row: the same for equal rows, and else hardly ever."""
    flat = rows.reshape(len(rows), math.prod(rows.shape[1:])).contiguous()
    bits = flat.view(_WHOLE[min(8, flat.itemsize)])
    generator = torch.Generator().manual_seed(0)
    factors = torch.randint(2**62, bits.shape[1:], generator=generator, device="cpu")
    factors = factors.to(rows.device)
    pieces = bits.split(max(1, _PIECE_VALUES // bits.shape[1]))
    return torch.cat([piece.long().mul_(factors).sum(1) for piece in pieces]).cpu()


class FirstCopies:
    """Marks the rows of a stream that have not come before."""

    def __init__(self) -> None:
        self._seen: set[int] = set()

    def __call__(self, rows: Tensor) -> Tensor:
        marks = []
        for name in fingerprints(rows).tolist():
            marks.append(name not in self._seen)
            self._seen.add(name)
        return torch.tensor(marks, dtype=torch.bool, device=rows.device)


def by_example(names: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """For each different name, in ascending order: the value of its rows, and their number."""
    _, places, copies = names.unique(return_inverse=True, return_counts=True)
    return values.new_empty(len(copies)).scatter_(0, places, values), copies


def holders(items: Tensor, examples: Tensor, kinds: int) -> Tensor:
    """For each item from 0 to `kinds` − 1, in how many examples it occurs."""
    pairs = (examples * kinds + items).unique()
    counts: Tensor = (pairs % kinds).bincount(minlength=kinds)
    return counts


def to_merge(sizes: Mapping[int, int]) -> tuple[list[int], int]:
    """The classes with too few examples, and the one that they join.

    That is one of them, or the largest class for a lone one. A result that is still too small
    needs another round.
    """
    small = [group for group, size in sizes.items() if size < MIN_EXAMPLES and len(sizes) > 1]
    others = sizes.keys() - small
    return small, small[0] if len(small) > 1 else max(sorted(others), key=sizes.__getitem__)


def require_enough(different: int) -> None:
    if different < MIN_EXAMPLES:
        raise Unsupported(
            f"This estimator keeps no example, so it needs {MIN_EXAMPLES} different ones or more, "
            f"outliers apart: the statistics of {different} would give them away. Use exact."
        )
