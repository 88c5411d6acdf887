"""A bounded sample of a stream that has the few rows which can make up most of the FSD."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.precision import widened
from fsdbench.estimators.core.interface import Context
from fsdbench.estimators.core.uncertainty import uncertainty
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.networks.handling import forward

_TYPICAL = 128


class Sample(NamedTuple):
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
) -> Sample:
    """The further out a row lies, and the less certain an `anchor` is, the likelier it is kept.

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
    return Sample(rows[:size], (weights[:size] / threshold).clamp_max(1), typical)
