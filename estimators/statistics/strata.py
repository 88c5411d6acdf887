"""Splitting data by class, and sharing out draws in proportion."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from fsdbench.estimators.basics.float64 import double
from fsdbench.estimators.core.interface import Context
from fsdbench.estimators.inputs.batches import Batches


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
