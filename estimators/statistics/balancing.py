"""Choosing a few weighted rows whose mean features are those of many.

It is survey sampling's design: strata, chances in proportion to size, and balance. See Deville and
Tillé, "Efficient Balanced Sampling: The Cube Method". The balance is found by swaps here.
"""

import torch
from torch import Tensor

from fsdbench.estimators.statistics.strata import chances_of

_SWEEPS = 4


def balanced_sample(
    features: Tensor, shares: Tensor, sizes: Tensor, count: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """`count` row numbers, and their weights.

    The rows are sorted by size and cut into strata of equal total size, which give one row each.
    In turn, each stratum's row is replaced by the one that leaves the least error in the features.

    Args:
        features: (rows, k), on the CPU like the others.
        shares: How much of the data each row stands for. They sum to 1.
        sizes: Positive. Larger rows are chosen more often, and get less weight.
        count: Fewer than the rows.
        generator: For the first choice, and the order of the swaps.
    """
    chances = chances_of(shares * sizes, count)
    order = sizes.where(chances < 1, torch.inf).argsort(stable=True)
    middles = chances[order].cumsum(0) - chances[order] / 2
    strata = order.split(middles.long().unique_consecutive(return_counts=True)[1].tolist())
    weights = shares / chances
    for members in strata:
        weights[members] *= chances[members].sum()
    terms = [features[members] * weights[members, None].to(features) for members in strata]
    chosen = [int(chances[members].multinomial(1, generator=generator)) for members in strata]
    error = sum((t[k] for t, k in zip(terms, chosen, strict=True)), -shares.to(features) @ features)
    for _ in range(_SWEEPS):
        for stratum in torch.randperm(len(strata), generator=generator, device="cpu").tolist():
            errors = terms[stratum] + (error - terms[stratum][chosen[stratum]])
            chosen[stratum] = int(errors.square().sum(1).argmin())
            error = errors[chosen[stratum]]
    rows = torch.stack([members[k] for members, k in zip(strata, chosen, strict=True)])
    return rows, weights[rows]
