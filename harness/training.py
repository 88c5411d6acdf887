"""The training loop."""

import copy
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fsdbench.datasets import Examples
from fsdbench.datasets.tasks import Loss
from fsdbench.estimators.networks import CHUNK_ROWS, evaluating, forward
from fsdbench.estimators.randomness import derive_seed, private_randomness
from fsdbench.harness.architectures import ConvNet
from fsdbench.harness.losses import loss_of, score_of

# Input values per forward pass, for images: their activations are many times their size.
_CHUNK_VALUES = 2**17


@dataclass(frozen=True)
class Training:
    epochs: int
    lr: float
    batch_size: int
    least_steps: int = field(default=0, kw_only=True)
    """For data so small that the epochs would be over before anything is learned."""

    def steps(self, examples: Examples) -> int:
        per_epoch = math.ceil(len(examples.inputs) / self.batch_size)
        return max(self.epochs * per_epoch, self.least_steps)


def train(
    model: nn.Module,
    examples: Examples,
    *,
    lr: float,
    batch_size: int,
    stops: Collection[int],
    seed: int,
    penalty: Callable[[nn.Module], Tensor] | None = None,
    loss: Loss = "cross-entropy",
    keep_buffers: bool = False,
) -> Iterator[int]:
    """Adam on the loss plus the penalty. Yields at each step count in `stops`.

    Batches and dropout masks depend on `seed` alone, whatever the penalty or the caller draws.
    With `keep_buffers`, layers such as BatchNorm stay in eval mode, so only parameters change.
    """
    model.train()
    if keep_buffers:
        for name in _layers_that_update_buffers(model, examples.inputs[:2]):
            model.get_submodule(name).training = False
    optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
    batches = _shuffled_batches(examples, batch_size, seed)
    if batch_size > 1 and any(isinstance(m, _BatchNorm) and m.training for m in model.modules()):
        # One row left over at an epoch's end has no variance.
        batches = (batch for batch in batches if len(batch.inputs) > 1)
    for step in range(1, max(stops) + 1):
        inputs, labels = next(batches)
        with private_randomness(derive_seed(seed, "dropout", step), inputs.device):
            value = loss_of(loss, model(inputs), labels)
        if penalty is not None:
            value = value + penalty(model)
        optimizer.zero_grad()
        value.backward()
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


def accuracy(model: nn.Module, examples: Examples, loss: Loss = "cross-entropy") -> float:
    """In percent. For real targets it is R²."""
    return score_of(loss, outputs_of(model, examples.inputs), examples.labels)


def _layers_that_update_buffers(model: nn.Module, inputs: Tensor) -> set[str]:
    """Found by a training pass of a copy, so that the user's own kinds of layer count too."""
    before = dict(model.named_buffers())
    if not before:
        return set()
    trial = copy.deepcopy(model)
    with torch.no_grad(), private_randomness(0, inputs.device):
        trial(inputs.clone())
    return {
        name.rpartition(".")[0]
        for name, buffer in trial.named_buffers()
        if name not in before or not torch.equal(buffer, before[name])
    }


def _shuffled_batches(examples: Examples, size: int, seed: int) -> Iterator[Examples]:
    generator = torch.Generator().manual_seed(seed)
    while True:
        order = torch.randperm(len(examples.inputs), generator=generator)
        yield from map(examples.select, order.to(examples.inputs.device).split(size))
