"""Choosing examples: a coreset from a stream, and a minibatch from a coreset."""

import torch
from torch import Tensor

from fsdbench.estimators.batches import Batches
from fsdbench.estimators.interface import Context


def choose_coreset(data: Batches, size: int, context: Context) -> Tensor:
    """`size` inputs, or all if there are fewer, uniformly without replacement, in one pass.

    Each row gets a random key and the smallest keys stay. With one seed and size, every estimator
    therefore keeps the same examples.
    """
    keys: list[Tensor] = []
    rows: list[Tensor] = []

    def thin() -> None:
        smallest = torch.cat(keys).argsort(stable=True)[:size]
        keys[:], rows[:] = [torch.cat(keys)[smallest]], [torch.cat(rows)[smallest]]

    for inputs, _ in data:
        rows.append(inputs)
        keys.append(
            torch.rand(
                len(inputs), generator=context.generator, dtype=torch.float64, device=context.device
            )
        )
        if sum(map(len, keys)) > 2 * size:
            thin()
    thin()
    return rows[0]


def choose_rows(stored: int, samples: int, context: Context) -> Tensor:
    """`samples` random row numbers. No row comes again before every row has come."""
    rounds = [
        torch.randperm(stored, generator=context.generator, device=context.device)
        for _ in range(-(-samples // stored))
    ]
    return torch.cat(rounds)[:samples]
