"""Choosing rows: by class, by priority from a stream, or so that their features balance."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.precision import double, widened
from fsdbench.estimators.core.interface import Context
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.networks.running import forward
from fsdbench.estimators.statistics.uncertainty import uncertainty


@dataclass(frozen=True)
class Classes:
    """The data's classes. Data without one whole-number label per example is a single class."""

    labels: Tensor
    """Ascending. Empty for the single class."""
    counts: Tensor

    @classmethod
    def of(cls, data: Batches, device: torch.device) -> "Classes":
        """Takes one pass."""
        seen: Counter[int] = Counter()
        for _, labels in data:
            if labels is None or labels[0].numel() != 1 or (labels != labels.long()).any():
                return cls.single(data, device)
            seen.update(labels.flatten().long().tolist())
        return cls(*torch.tensor(sorted(seen.items()), device=device).T.contiguous())

    @classmethod
    def single(cls, data: Batches, device: torch.device) -> "Classes":
        counts = torch.tensor([data.count()], device=device)
        return cls(counts[:0], counts)

    def index(self, inputs: Tensor, labels: Tensor | None) -> Tensor:
        """Each row's position in `counts`."""
        if labels is None or len(self.labels) < 2:
            return torch.zeros(len(inputs), dtype=torch.int64, device=inputs.device)
        return torch.searchsorted(self.labels[:-1], labels.flatten().long())


def stratified(shares: Tensor, samples: int, context: Context) -> Tensor:
    """A group for each sample, in order. A group's count is its share, rounded at random."""
    edges = double(shares).cumsum(0)
    start = context.uniform(1).to(edges.device)
    points = torch.arange(samples, dtype=torch.float64, device=edges.device) + start
    groups = torch.searchsorted(edges[:-1], points / samples * edges[-1], right=True)
    return groups.to(context.device)


def chances_of(sizes: Tensor, samples: int) -> Tensor:
    """Each row's chance to be among `samples`: in proportion to its size, but at most 1."""
    ordered = sizes.sort(descending=True).values
    rests = ordered.flip(0).cumsum(0).flip(0)[:samples]
    # If the first k rows are certain, the others share what is left. The least such k serves.
    scales = (samples - torch.arange(len(rests), device=sizes.device)) / rests
    return (sizes * scales.max()).clamp_max(1)


def rank_within(groups: Tensor) -> Tensor:
    """For each entry, how many earlier entries have its group."""
    ordered, order = groups.sort(stable=True)
    ranks = torch.arange(len(groups), device=groups.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(ranks).scatter_(0, order, ranks)


_TYPICAL = 128


class PrioritySample(NamedTuple):
    inputs: Tensor
    chances: Tensor
    """That each had to be among them, in float64 on the CPU."""
    typical: Tensor
    """The least unusual of them. A step along an outlier's gradient would overstate its part."""

    @property
    def shares(self) -> Tensor:
        """How much of the data each stands for. They sum to 1."""
        return 1 / self.chances / (1 / self.chances).sum()


@torch.no_grad()
def priority_sample(
    data: Batches, size: int, context: Context, anchor: nn.Module | None = None
) -> PrioritySample:
    """A bounded sample that has the few rows which can make up most of the FSD.

    The further out a row lies, and the less certain an `anchor` is, the likelier it is kept.
    See Duffield, Lund and Thorup, "Priority Sampling for Estimation of Arbitrary Subset Sums".
    """
    first = next(iter(data))[0]
    centre = widened(first.reshape(len(first), -1) * 1.0).median(0).values

    def spread(inputs: Tensor) -> Tensor:
        if not inputs.is_floating_point():  # Ids are not far from each other, or near.
            return torch.zeros(len(inputs), dtype=torch.float64, device="cpu")
        lengths: Tensor = (inputs.reshape(len(inputs), -1) - centre).norm(dim=1)
        return lengths.cpu().double().square()

    def doubt(inputs: Tensor) -> Tensor:
        if anchor is None:
            return torch.ones(len(inputs), dtype=torch.float64, device="cpu")
        return uncertainty(forward(anchor, inputs), context.distance).sqrt()

    usual_spread, usual_doubt = float(spread(first).median()) or 1.0, float(doubt(first).mean())
    del first
    held: list[tuple[Tensor, Tensor, Tensor]] = []

    def thin() -> None:
        priorities, weights, rows = (torch.cat(column) for column in zip(*held, strict=True))
        held.clear()
        kept = priorities.argsort(descending=True)[: size + 1]
        held.append((priorities[kept], weights[kept], rows[kept.to(rows.device)]))

    for inputs, _ in data:
        weights = 1 + (spread(inputs) / usual_spread).nan_to_num(posinf=1e100)
        weights *= 0.2 + 0.8 * doubt(inputs) / usual_doubt
        held.append((weights / (1 - context.uniform(len(inputs)).cpu()), weights, inputs))
        if sum(len(part[0]) for part in held) > 2 * size:
            thin()
    thin()
    priorities, weights, rows = held[0]
    threshold = priorities[size] if len(rows) > size else 0
    typical = rows[weights[:size].argsort(stable=True)[:_TYPICAL].to(rows.device)]
    return PrioritySample(rows[:size], (weights[:size] / threshold).clamp_max(1), typical)


_SWEEPS = 4


def balanced_sample(
    features: Tensor, shares: Tensor, sizes: Tensor, count: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """`count` row numbers, and their weights.

    This is survey sampling's design: see Deville and Tillé, "Efficient Balanced Sampling: The Cube
    Method". The rows are sorted by size and cut into strata of equal total size, which give one
    row each. In turn, each stratum's row is replaced by the one that leaves the least error in the
    features.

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
