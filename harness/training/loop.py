"""The training loop, the losses that it lowers, and the scores that are reported of it."""

import copy
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from fsdbench.datasets import Examples, TaskSequence
from fsdbench.datasets.tasks import IGNORED, Loss
from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.randomness import (
    derive_seed,
    private_randomness,
    private_torch_randomness,
)
from fsdbench.estimators.networks.running import CHUNK_ROWS, evaluating, forward
from fsdbench.harness.architectures import ConvNet

Decay: TypeAlias = Literal["none", "cosine"]
"""How the learning rate falls: not at all, or to zero along half a cosine wave."""

# Input values per forward pass, for images: their activations are many times their size.
_CHUNK_VALUES = 2**17
_HELD_OUTPUTS = 2**24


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

    def rows(self, examples: int) -> int:
        """About how many rows all its steps take."""
        return max(self.epochs * examples, self.least_steps * self.batch_size)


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
        hold_buffers(model, examples.inputs)
    numbers = itertools.count(1)
    # Seeding NumPy and Python too would add a tenth to a small network's step.
    seeded = private_randomness if runs_users_code(model) else private_torch_randomness

    def objective(batch: Examples) -> Tensor:
        with seeded(derive_seed(seed, "dropout", next(numbers)), batch.inputs.device):
            value = loss_of(loss, model(batch.inputs), batch.labels)
        return value if penalty is None else value + penalty(model)

    optimizer = adam(model.parameters(), lr)
    batches = shuffled_batches(examples, batch_size, seed, model)
    return (step for step in descend(optimizer, objective, batches, max(stops)) if step in stops)


def runs_users_code(model: nn.Module) -> bool:
    return any(
        not type(module).__module__.startswith(("torch.nn.modules.", "fsdbench."))
        or module._forward_hooks
        or module._forward_pre_hooks
        or "forward" in vars(module)
        for module in model.modules()
    )


def adam(parameters: Iterable[Tensor] | Iterable[dict[str, Any]], lr: float) -> torch.optim.Adam:
    """Fused where that is right: the kernel takes the values to lie in memory without gaps.

    For a parameter that is a slice, such as `weight[:, :3]`, it would update other values.
    """
    given: list[Any] = list(parameters)
    tensors = [p for item in given for p in (item["params"] if isinstance(item, dict) else [item])]
    can_fuse = all(
        p.is_floating_point() and p.stride() == torch.empty_like(p).stride()
        for p in tensors
        if p.requires_grad
    )
    return torch.optim.Adam(given, lr, fused=can_fuse or None)


def descend(
    optimizer: torch.optim.Optimizer,
    objective: Callable[[Examples], Tensor],
    batches: Iterator[Examples],
    steps: int,
    *,
    decay: Decay = "none",
    clip: float | None = None,
    done: int = 0,
) -> Iterator[int]:
    """Yields after each step, whose gradients are still in place. `clip` bounds their norm.

    The first `done` of the steps were taken before, and their batches are passed over.
    """
    batches = itertools.islice(batches, done, None)
    groups = optimizer.param_groups
    rates, parameters = [g["lr"] for g in groups], [p for g in groups for p in g["params"]]
    for step in range(done, steps):
        if decay == "cosine":
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate * (1 + math.cos(math.pi * step / steps)) / 2
        value = objective(next(batches))
        optimizer.zero_grad()
        value.backward()
        if clip is not None:
            nn.utils.clip_grad_norm_(parameters, clip)
        optimizer.step()
        yield step + 1


def shuffled_batches(
    examples: Examples, size: int, seed: int, model: nn.Module | None = None
) -> Iterator[Examples]:
    """Epoch after epoch. If `model` normalizes batches, a lone last row is left out."""
    modules = () if model is None else model.modules()
    min_rows = (
        2 if size > 1 and any(isinstance(m, _BatchNorm) and m.training for m in modules) else 1
    )
    if len(examples.inputs) < min_rows:
        raise FsdError(f"Training needs {min_rows} examples or more, not {len(examples.inputs)}.")
    generator = torch.Generator().manual_seed(seed)
    while True:
        order = torch.randperm(len(examples.inputs), generator=generator)
        for rows in order.to(examples.inputs.device).split(size):
            if len(rows) >= min_rows:
                yield examples.select(rows)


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
    inputs, labels = examples
    if loss != "cross-entropy" or labels.ndim == 1:
        return score_of(loss, outputs_of(model, inputs), labels)
    chunks = inputs.split(rows_that_fit(model, inputs))
    predicted = torch.cat([outputs_of(model, chunk).argmax(-1) for chunk in chunks])
    return 100 * int((predicted == labels).sum()) / count_labels(labels)


def score_on(model: nn.Module, examples: Examples, data: TaskSequence) -> float:
    """The data set's kind of score, in percent."""
    if data.score == "accuracy":
        return accuracy(model, examples, data.loss)
    rows = rows_that_fit(model, examples.inputs)
    chunks = zip(*(tensor.split(rows) for tensor in examples), strict=True)
    losses = (
        count_labels(y) * float(loss_of(data.loss, outputs_of(model, x), y)) for x, y in chunks
    )
    return 100 * math.exp(-sum(losses) / count_labels(examples.labels))


def rows_that_fit(model: nn.Module, inputs: Tensor) -> int:
    """How many rows' outputs may be held at once."""
    return max(1, _HELD_OUTPUTS // outputs_of(model, inputs[:2])[0].numel())


def hold_buffers(model: nn.Module, inputs: Tensor) -> None:
    """Put layers such as BatchNorm in eval mode, so that training changes only parameters."""
    for name in _layers_that_update_buffers(model, inputs[:2]):
        model.get_submodule(name).training = False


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


def loss_of(loss: Loss, outputs: Tensor, labels: Tensor) -> Tensor:
    """Class scores lie on the last axis. `squared` has the Euclidean distance's scale."""
    if loss == "cross-entropy":
        return functional.cross_entropy(outputs.flatten(0, -2), labels.flatten())
    outputs, labels = outputs.reshape(labels.shape), labels.to(outputs.dtype)
    if loss == "binary":
        return functional.binary_cross_entropy_with_logits(outputs, labels)
    return (outputs - labels).square().sum() / (2 * len(labels))


def score_name(data: TaskSequence) -> str:
    return "R²" if data.loss == "squared" else data.score


def score_of(loss: Loss, outputs: Tensor, labels: Tensor, score: str = "accuracy") -> float:
    """In percent: the labels that are right, or the share of the targets' variance explained.

    The `likelihood` is the geometric mean of the probability that each label is given.
    """
    if loss == "squared":
        labels = labels.double()
        if (labels == labels[:1]).all():
            raise FsdError(f"R² is not defined on a split of {len(labels)} equal targets.")
        residual = (outputs.reshape(labels.shape).double() - labels).square().sum()
        return 100 * float(1 - residual / (labels - labels.mean(0)).square().sum())
    if score == "likelihood":
        return 100 * math.exp(-float(loss_of(loss, outputs, labels)))
    predicted = outputs.reshape(labels.shape) > 0 if loss == "binary" else outputs.argmax(-1)
    return 100 * int((predicted == labels).sum()) / count_labels(labels)


def count_labels(labels: Tensor) -> int:
    """A prompt's positions have none."""
    return int((labels != IGNORED).sum())


def constant_score(data: TaskSequence, labels: Tensor) -> float:
    """The score of the best guess that ignores the inputs."""
    if data.loss == "squared":
        return 0.0
    if data.score == "likelihood":
        shares = labels[labels != IGNORED].unique(return_counts=True)[1] / count_labels(labels)
        return 100 * math.exp(float((shares * shares.log()).sum()))
    guess = labels.cpu().mode(0).values.to(labels)
    return 100 * int(((labels == guess) & (labels != IGNORED)).sum()) / count_labels(labels)
