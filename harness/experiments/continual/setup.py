"""Taking a learner through a sequence of tasks, and testing it after each."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import nn

from fsdbench.datasets import Examples, TaskSequence
from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.randomness import derive_seed, private_randomness
from fsdbench.estimators.core.interface import State
from fsdbench.estimators.networks.running import placement
from fsdbench.harness.architectures import Architecture
from fsdbench.harness.engine.jobs import Row
from fsdbench.harness.learners.interface import Learner, Predictor, Scenario, require_finite
from fsdbench.harness.training.anchors import Weights
from fsdbench.harness.training.losses import score_of


@dataclass(frozen=True)
class ContinualSetup:
    """The tasks, the network and the seed of one run."""

    data: TaskSequence
    architecture: Architecture
    seed: int
    device: str = "cpu"
    weights: Weights | None = None
    """What the network starts from, in place of a random initialization."""
    tasks: int | None = None
    """The most tasks to learn."""
    validation_share: float | None = None
    """If set, this share of each training set is held out and tested on. No test set is read."""
    max_examples: int | None = None
    """To train on in each task, where some are held out."""

    @cached_property
    def scenario(self) -> Scenario:
        data = self.data
        tasks = min(data.tasks, self.tasks or data.tasks)
        shape, device = data.input_shape, torch.device(self.device)
        return Scenario(
            self._build, tasks, data.classes, data.multi_head, data.loss, shape, self.seed, device
        )

    def training_set(self, task: int) -> Examples:
        examples = self.data.divided(task, "train")
        if self.validation_share is not None:
            examples = examples.select(self._division(task, examples)[1][: self.max_examples])
        return self._placed(examples)

    def test_set(self, task: int) -> Examples:
        if self.validation_share is None:
            examples = self.data.divided(task, "test")
            if not len(examples.inputs):
                raise FsdError(f"Task {task} of {self.data.name} has no test examples.")
            return self._placed(examples)
        examples = self.data.divided(task, "train")
        return self._placed(examples.select(self._division(task, examples)[0]))

    def predictor(self, learner: Learner, state: State, learned: int) -> Predictor | None:
        with self._randomness("predictor", learned):
            return learner.predictor(state, learned, self.scenario)

    def stages(
        self,
        learner: Learner,
        state: State | None = None,
        learned: int = 0,
        tested: Callable[[int], bool] = lambda learned: True,
    ) -> Iterator[tuple[State, list[Row]]]:
        """After each task past `learned`: the state, and that row of the accuracy matrix.

        Raises `Diverged`. `tested` says after which tasks the row is wanted.
        """
        state, tests = state or {}, {}
        for task in range(learned + 1, self.scenario.tasks + 1):
            with self._randomness("learn", task):
                state = _compact(learner.learn(state, task, self.training_set(task), self.scenario))
            kept = {
                "nbytes": sum(tensor.nbytes for tensor in state.values()),
                "datapoints": learner.datapoints(state),
            }
            predict = self.predictor(learner, state, task) if tested(task) else None
            rows = []
            for old in range(1, task + 1):
                accuracy = None
                if predict is not None:
                    if old not in tests:
                        tests[old] = self.test_set(old)
                    with self._randomness("test", task, old):
                        outputs = predict(old, tests[old].inputs)
                    require_finite([outputs.clamp_min(-1e30)])  # A class may have no chance at all.
                    accuracy = score_of(self.data.loss, outputs, tests[old].labels, self.data.score)
                rows.append({"learned": task, "task": old, "accuracy": accuracy, **kept})
            yield state, rows

    def with_network(self, name: str | None) -> "ContinualSetup":
        if name is None:
            return self
        if self.weights is not None:
            raise FsdError(f"The weights of --anchor are not those of the network {name}.")
        return dataclasses.replace(self, architecture=Architecture.named(name))

    def _build(self) -> nn.Module:
        network = self.architecture.new(self.data, self.seed)
        if self.weights is not None:
            network.load_state_dict(self.weights.tensors)
        return network.to(self.device)

    @cached_property
    def _dtype(self) -> torch.dtype:
        return placement(self._build())[0]

    def _placed(self, examples: Examples) -> Examples:
        inputs, labels = examples.to(self.device)
        return Examples(inputs.to(self._dtype) if inputs.is_floating_point() else inputs, labels)

    def _division(self, task: int, examples: Examples) -> tuple[torch.Tensor, torch.Tensor]:
        """The rows that are held out, and the others."""
        generator = torch.Generator().manual_seed(derive_seed(self.seed, "validation", task))
        order = torch.randperm(len(examples.inputs), generator=generator)
        held_out = max(2, round((self.validation_share or 0) * len(order)))
        return order[:held_out], order[held_out:]

    def _randomness(self, *stream: int | str) -> AbstractContextManager[None]:
        return private_randomness(derive_seed(self.seed, *stream), self.scenario.device)


def _compact(state: State) -> State:
    """Each tensor with just its own bytes, laid out as it would be after resuming.

    A view could otherwise keep a whole training set alive and uncounted.
    """

    def compact(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes:
            return tensor.detach()
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    return {name: compact(state[name]) for name in sorted(state)}
