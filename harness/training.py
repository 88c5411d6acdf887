"""The training loop."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fsdbench.datasets import Examples
from fsdbench.estimators.networks import CHUNK_ROWS, evaluating, forward
from fsdbench.estimators.randomness import derive_seed, private_randomness
from fsdbench.harness.architectures import ConvNet

# Input values per forward pass, for images: their activations are many times their size.
_CHUNK_VALUES = 2**17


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
    """Adam on cross-entropy plus the penalty. Yields at each step count in `stops`.

    Batches and dropout masks depend on `seed` alone, whatever the penalty or the caller draws.
    """
    model.train()
    optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
    batches = _shuffled_batches(examples, batch_size, seed)
    for step in range(1, max(stops) + 1):
        inputs, labels = next(batches)
        with private_randomness(derive_seed(seed, "dropout", step), inputs.device):
            loss = nn.functional.cross_entropy(model(inputs), labels)
        if penalty is not None:
            loss = loss + penalty(model)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step in stops:
            yield step


def outputs_of(model: nn.Module, inputs: Tensor) -> Tensor:
    rows = CHUNK_ROWS if inputs.ndim <= 2 else max(1, _CHUNK_VALUES // math.prod(inputs.shape[1:]))
    chunks: Iterable[Tensor] = inputs.split(rows)
    if any(isinstance(module, ConvNet) for module in model.modules()):
        # A third less time on a CPU.
        chunks = (chunk.contiguous(memory_format=torch.channels_last) for chunk in chunks)
    with torch.no_grad(), evaluating(model, inputs.device):
        return torch.cat([forward(model, chunk) for chunk in chunks])


def accuracy(model: nn.Module, examples: Examples) -> float:
    """In percent."""
    right = outputs_of(model, examples.inputs).argmax(1) == examples.labels
    return 100 * int(right.sum()) / len(right)


def _shuffled_batches(examples: Examples, size: int, seed: int) -> Iterator[Examples]:
    generator = torch.Generator().manual_seed(seed)
    while True:
        order = torch.randperm(len(examples.inputs), generator=generator)
        yield from map(examples.select, order.to(examples.inputs.device).split(size))
