"""Merging by the weights alone. An expert's task vector is tᵢ = wᵢ − w₀, its change from the base.

Each rule gives a direction d, and the merged weights are w₀ + λd.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

_TIES_SHARE = 0.2
_MOST_EXTENSIONS = 8


def summed(vectors: Sequence[Tensor]) -> Tensor:
    """The rule of "Editing Models with Task Arithmetic"."""
    return sum(vectors[1:], vectors[0])


def ties(vectors: Sequence[Tensor], share: float = _TIES_SHARE) -> Tensor:
    """The rule of "TIES-Merging: Resolving Interference When Merging Models".

    Each vector keeps this share of its entries, the largest. Their sum gives each coordinate a
    sign, and the entries of that sign are averaged.
    """
    dropped = len(vectors[0]) - max(1, round(share * len(vectors[0])))
    trimmed = [t.where(t.abs() >= t.abs().kthvalue(dropped + 1).values, 0) for t in vectors]
    sign = summed(trimmed).sign()
    total, count = torch.zeros_like(sign), torch.zeros_like(sign)
    for vector in trimmed:
        agrees = vector * sign > 0
        total += vector * agrees
        count += agrees
    return total / count.clamp_min(1)


def ties_by_tensor(vectors: Sequence[Tensor], sizes: list[int]) -> Tensor:
    """`ties` within each tensor. Otherwise one, such as a tied embedding, can take all places."""
    parts = zip(*(vector.split(sizes) for vector in vectors), strict=True)
    return torch.cat([ties(same) for same in parts if len(same[0])])


def tried_scales(
    score: Callable[[float], float], grid: Iterable[float], refinements: int
) -> dict[float, float]:
    """The score of each λ that the search for the highest one has tried.

    The grid grows until its best lies inside it. Each refinement halves the gaps beside the best.
    """
    found: dict[float, float] = {}

    def best_after(*scales: float) -> float:
        for scale in (float(f"{scale:.4g}") for scale in scales):
            if scale not in found:
                found[scale] = score(scale)
        return max(found, key=found.__getitem__)

    best = best_after(*grid)
    for _ in range(_MOST_EXTENSIONS):
        if best in (min(found), max(found)):
            best = best_after(1.5 * best if best == max(found) else best / 2)
    for _ in range(refinements):
        below = max((scale for scale in found if scale < best), default=best)
        above = min((scale for scale in found if scale > best), default=best)
        best = best_after((below + best) / 2, (best + above) / 2)
    return found
