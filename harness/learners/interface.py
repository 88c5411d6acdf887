"""What a continual learner implements, and what it is given.

A learner has no memory of its own. `learn` gets one task's examples and the state that it returned
last time: named tensors. So it cannot look at an old task unless it pays for that in bytes, and a
run can resume from the state alone.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, TypeAlias, TypeVar

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor, nn

from fsdbench.datasets import Examples
from fsdbench.datasets.tasks import Loss
from fsdbench.estimators import FsdError, Unsupported
from fsdbench.estimators.basics.options import Count, require_bounds, require_plain_options
from fsdbench.estimators.basics.randomness import derive_seed
from fsdbench.estimators.basics.registry import METHOD_NAME, Registry, is_built_in
from fsdbench.estimators.core.interface import ESTIMATORS, State, under
from fsdbench.estimators.networks.running import Head
from fsdbench.harness.engine.jobs import Checkpoint
from fsdbench.harness.training.loop import (
    Decay,
    adam,
    descend,
    hold_buffers,
    loss_of,
    outputs_of,
    runs_users_code,
    shuffled_batches,
)
from fsdbench.harness.training.progress import SavedDescent

Predictor: TypeAlias = Callable[[int, Tensor], Tensor]
"""From a task's number and inputs to the outputs of that task's head: logits, for classes."""

NETWORK = "network/"
"""The prefix under which a state holds the network's weights."""


class Diverged(Exception):
    """Training left the finite numbers. The run is recorded as such, and is no failure."""


@dataclass(frozen=True)
class Scenario:
    """All that a learner knows of the task sequence. It holds no data."""

    build: Callable[[], nn.Module]
    """The whole network as it is initialized for this seed, on the device."""
    tasks: int
    classes: int
    """The outputs of one head."""
    multi_head: bool
    loss: Loss
    input_shape: tuple[int, ...]
    seed: int
    device: torch.device
    trained: State = field(default_factory=dict)
    """The state that this task's training ends with, if another job has found it."""
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    """For this task's descent."""

    @property
    def fisher_distance(self) -> str:
        """The distance whose Gauss-Newton matrix is the loss's Fisher matrix."""
        if self.loss == "binary":
            raise Unsupported("There is no Fisher matrix for the binary loss. Give two logits.")
        return "kl" if self.loss == "cross-entropy" else "euclidean"

    def head(self, task: int) -> slice:
        """A task's share of the whole network's outputs. Tasks count from 1."""
        if not self.multi_head:
            return slice(None)
        return slice((task - 1) * self.classes, task * self.classes)

    def by_head(self, outputs: Tensor, heads: Tensor) -> Tensor:
        """From the whole network's outputs, each row's own head. Here heads count from 0."""
        if not self.multi_head:
            return outputs
        apart = torch.unflatten(outputs, 1, (-1, self.classes))
        return apart.take_along_dim(heads[:, None, None], 1)[:, 0]

    def view(self, network: nn.Module, task: int) -> nn.Module:
        """A module that shares the network's parameters, and returns one task's outputs."""
        head = self.head(task)
        return Head(network, head.start, head.stop) if self.multi_head else network

    def network(self, state: State, prefix: str = NETWORK) -> nn.Module:
        """A new network, with the weights that the state holds under `prefix`, if it has any."""
        network = self.build()
        if weights := under(prefix, state):
            network.load_state_dict(weights)
        return network

    def require_classes(self, name: str) -> None:
        if self.loss != "cross-entropy":
            raise Unsupported(f"{name} is for classification, not for the {self.loss} loss.")


@dataclass(frozen=True)
class Schedule:
    """The options that all learners have."""

    later_options: ClassVar[tuple[str, ...]] = ("first_epochs", "first_lr")
    """Left out of the tables unless they are set, so that rows from before them still match."""

    strength: NonNegativeFloat = 1.0
    """The weight of whatever holds on to the old tasks."""
    epochs: Count = 10
    lr: PositiveFloat = 1e-3
    batch_size: Count = 128
    decay: Decay = "cosine"
    """How the learning rate falls within each task."""
    least_steps: NonNegativeInt = 0
    """For tasks so small that the epochs would be over before anything is learned."""
    first_epochs: Count | None = field(default=None, kw_only=True)
    first_lr: PositiveFloat | None = field(default=None, kw_only=True)
    """In place of `epochs` and `lr` at the first task."""

    def __post_init__(self) -> None:
        require_bounds(self)


@dataclass(frozen=True)
class Learner(Schedule, ABC):
    """A way to learn tasks in turn. A subclass's fields are its options.

    torch's global generators are seeded for each call of `learn` and of `predictor`, from the
    run's seed and the task's number, so a learner simply draws from them.
    """

    version: ClassVar[int] = 1
    """Raise it when a built-in learner's numbers change. A plugin needs none."""

    penalized: ClassVar[bool] = True
    """Whether `strength` does anything, and so needs tuning."""

    is_told_the_task: ClassVar[bool] = False
    """If so, it refuses a single head whose tasks have different classes, and gets no search."""

    keeps_buffers: ClassVar[bool] = True
    """Whether layers such as BatchNorm keep task 1's running statistics."""

    bayesian: ClassVar[bool] = False
    """Whether its predictions come from a posterior, so that `toy` draws their uncertainty."""

    starts_plainly: ClassVar[bool] = False
    """Whether, with `first_epochs`, it trains on task 1 just as `finetune` does, in one `descend`.

    It then takes the network that all such learners share. A subclass must say so itself.
    """

    step_cost: ClassVar[float] = 1
    """For `--dry-run`: the time of a step, in plain training steps."""

    old_task_cost: ClassVar[float] = 0
    """For `--dry-run`: what each old task adds to `step_cost`."""

    @abstractmethod
    def learn(self, state: State, task: int, examples: Examples, scenario: Scenario) -> State:
        """Learn one task, and return all that is carried past it.

        Args:
            state: What the last call returned; empty at task 1. It must not be changed.
            task: Counts from 1.
            examples: The task's training set.
            scenario: The network, the heads and the loss.
        """

    def predictor(self, state: State, learned: int, scenario: Scenario) -> Predictor | None:
        """A function from a task and inputs to outputs. None, if it cannot predict yet.

        Args:
            state: What `learn` returned last.
            learned: That task's number. The function must serve all tasks up to it.
            scenario: The network, the heads and the loss.
        """
        network = scenario.network(state)
        return lambda task, inputs: outputs_of(scenario.view(network, task), inputs)

    def datapoints(self, state: State) -> int | None:
        """The stored inputs, as the BGLN paper's Figure 2 counts them. None: it is not known.

        Args:
            state: What `learn` returned last.
        """
        return 0

    def step_costs(
        self, tasks: int, build: Callable[[], nn.Module], shape: tuple[int, ...]
    ) -> list[float]:
        """For `--dry-run`: the time of a step at each task, in plain training steps.

        Args:
            tasks: How many there are.
            build: Makes the network.
            shape: Of one input.
        """
        draws = (1 + (getattr(self, "samples", None) or 1)) / 2
        return [self.step_cost * draws + self.old_task_cost * old for old in range(tasks)]

    def descend(
        self,
        parameters: Iterable[Tensor] | torch.optim.Optimizer,
        objective: Callable[[Examples], Tensor],
        examples: Examples,
        task: int,
        scenario: Scenario,
        *,
        clip: float | None = None,
        network: nn.Module | None = None,
        resumable: bool = False,
    ) -> Iterator[int]:
        """The schedule, by default with a new Adam. Yields after each step.

        With one seed and batch size, every learner sees the same batches.

        Args:
            parameters: What to train, or an optimizer that has them.
            objective: From a batch to the value to minimize.
            examples: The training set.
            task: Its number, which seeds the order of the batches.
            scenario: Gives the run's seed.
            clip: A bound on the gradient's norm.
            network: After task 1 it keeps its running statistics, which no penalty could hold.
            resumable: Whether neither the objective nor the caller remembers anything between
                steps. A stopped run then goes on from within the task.
        """
        if network is not None and scenario.trained:
            network.load_state_dict(under(NETWORK, scenario.trained))
            return
        if network is not None and task > 1 and self.keeps_buffers:
            hold_buffers(network, examples.inputs)
        if isinstance(parameters, torch.optim.Optimizer):
            optimizer = parameters
        else:
            optimizer = adam(parameters, self.lr_at(task))
        per_epoch = math.ceil(len(examples.inputs) / self.batch_size)
        epochs = (self.first_epochs if task == 1 else None) or self.epochs
        steps = max(epochs * per_epoch, self.least_steps)
        seed = derive_seed(scenario.seed, "batches", task)
        batches = shuffled_batches(examples, self.batch_size, seed, network)
        saved = None
        # A user's network may draw from other generators, or keep count of its calls.
        resumable = resumable and scenario.device.type == "cpu"
        if resumable and network is not None and not runs_users_code(network):
            saved = SavedDescent(scenario.checkpoint, optimizer, list(network.buffers()))
        done = saved.restore() if saved else 0
        for step in descend(
            optimizer, objective, batches, steps, decay=self.decay, clip=clip, done=done
        ):
            if step % max(per_epoch, 100) == 0 or step == steps:  # Each look waits for a GPU.
                require_finite(p for group in optimizer.param_groups for p in group["params"])
            if saved and step < steps:
                saved.save_if_due(step)
            yield step

    def lr_at(self, task: int) -> float:
        """The learning rate with which a task begins.

        Args:
            task: Counts from 1.
        """
        return (self.first_lr if task == 1 else None) or self.lr

    def train(
        self,
        network: nn.Module,
        examples: Examples,
        task: int,
        scenario: Scenario,
        penalty: Callable[[], Tensor] | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        resumable: bool = False,
    ) -> Iterator[int]:
        """`descend` on the task's loss, plus `strength` times the penalty.

        Args:
            network: The whole network, which is trained in place as the steps are taken.
            examples: The training set.
            task: Its number, which picks the head.
            scenario: Gives the heads and the loss.
            penalty: Called at each step.
            optimizer: In place of a new Adam.
            resumable: As in `descend`.
        """
        view = scenario.view(network.train(), task)

        def objective(batch: Examples) -> Tensor:
            value = loss_of(scenario.loss, view(batch.inputs), batch.labels)
            return value if penalty is None else value.add(penalty(), alpha=self.strength)

        trained = optimizer or network.parameters()
        return self.descend(
            trained, objective, examples, task, scenario, network=network, resumable=resumable
        )


LEARNERS: Registry[type[Learner]] = Registry(
    "learner",
    group="fsdbench.learners",
    package="fsdbench.harness.learners",
    recurse=True,
    names=METHOD_NAME,
)

Kind = TypeVar("Kind", bound=type[Learner])


def register_learner(name: str) -> Callable[[Kind], Kind]:
    """Class decorator that adds a continual learner.

    Args:
        name: What `--estimators` calls it.
    """

    def check(kind: type) -> None:
        require_plain_options(kind)
        if not is_built_in(kind) and name in ESTIMATORS.available():
            raise FsdError(f"{name!r} is an estimator's name. Give the learner another.")

    return LEARNERS.class_decorator(name, Learner, check)


def finish(steps: Iterator[int]) -> None:
    """Take all the steps."""
    for _ in steps:
        pass


def require_finite(tensors: Iterable[Tensor]) -> None:
    if not torch.stack([tensor.isfinite().all() for tensor in tensors]).all():
        raise Diverged


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> State:
    return {prefix + name: tensor.detach() for name, tensor in tensors.items()}


def weights(network: nn.Module) -> State:
    return prefixed(NETWORK, network.state_dict())


def trainable(network: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in network.named_parameters() if p.requires_grad}


def flat(tensors: Iterable[Tensor]) -> Tensor:
    """As one vector, for learners that treat all weights alike."""
    return torch.cat([tensor.reshape(-1) for tensor in tensors])
