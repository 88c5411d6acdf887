"""The training loop."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fsdbench.datasets import Examples
from fsdbench.estimators.networks import evaluating, forward


@dataclass(frozen=True)
class Training:
    epochs: int
    lr: float
    batch_size: int

    def steps(self, examples: Examples) -> int:
        return self.epochs * math.ceil(len(examples.inputs) / self.batch_size)


def train(
    model: nn.Module,
    examples: Examples,
    *,
    lr: float,
    batch_size: int,
    stops: Collection[int],
    seed: int,
    penalty: Callable[[nn.Module], Tensor] | None = None,
) -> Iterator[int]:
    """Adam on cross-entropy plus the penalty. Yields at each step count in `stops`."""
    optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
    batches = _shuffled_batches(examples, batch_size, seed)
    for step in range(1, max(stops) + 1):
        inputs, labels = next(batches)
        loss = nn.functional.cross_entropy(model(inputs), labels)
        if penalty is not None:
            loss = loss + penalty(model)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step in stops:
            yield step


def outputs_of(model: nn.Module, inputs: Tensor) -> Tensor:
    with torch.no_grad(), evaluating(model, inputs.device):
        return forward(model, inputs)


def accuracy(model: nn.Module, examples: Examples) -> float:
    """In percent."""
    right = outputs_of(model, examples.inputs).argmax(1) == examples.labels
    return 100 * int(right.sum()) / len(right)


def _shuffled_batches(examples: Examples, size: int, seed: int) -> Iterator[Examples]:
    generator = torch.Generator().manual_seed(seed)
    while True:
        order = torch.randperm(len(examples.inputs), generator=generator)
        yield from map(examples.select, order.to(examples.inputs.device).split(size))
