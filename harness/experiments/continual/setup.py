"""A method with all its options for continual learning, and taking it through the tasks."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import nn

from fsdbench.datasets import Examples, TaskSequence
from fsdbench.estimators import FsdError, Unsupported
from fsdbench.estimators.basics.options import Option, build, options_of
from fsdbench.estimators.basics.randomness import derive_seed, private_randomness
from fsdbench.estimators.core.interface import State
from fsdbench.estimators.networks.running import placement
from fsdbench.harness.architectures import Architecture
from fsdbench.harness.engine.jobs import OVERHEAD, Checkpoint, Cost, Row, task_size
from fsdbench.harness.engine.worker import load_sources, plugin_sources
from fsdbench.harness.learners import LEARNERS
from fsdbench.harness.learners.interface import Learner, Predictor, Scenario, require_finite
from fsdbench.harness.learners.penalized import Penalized, PenaltyOptions
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.planning.selection import EXTRAS, option_names
from fsdbench.harness.training.anchors import Weights
from fsdbench.harness.training.loop import score_of


@dataclass(frozen=True)
class Measured:
    """For `--dry-run`: costs that were measured on one benchmark, in place of the usual ones."""

    overhead: float = OVERHEAD
    fits: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """By method: its work between tasks in rows of plain training, an example and a task."""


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
    measured: Measured = field(default_factory=Measured, compare=False)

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
        *,
        trained: State | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> Iterator[tuple[State, list[Row]]]:
        """After each task past `learned`: the state, and that row of the accuracy matrix.

        Raises `Diverged`. `tested` says after which tasks the row is wanted. `trained` is the
        state that a `FirstTask` job has reached. `checkpoint` is for within a task.
        """
        state, tests = state or {}, {}
        for task in range(learned + 1, self.scenario.tasks + 1):
            scenario = dataclasses.replace(
                self.scenario,
                trained=trained if trained and task == 1 else {},
                checkpoint=(checkpoint or Checkpoint()).part(f"task-{task}"),
            )
            with self._randomness("learn", task):
                state = _compact(learner.learn(state, task, self.training_set(task), scenario))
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

    def placed(self, state: State) -> State:
        """A state that was read from a file, on the device."""
        return {name: state[name].to(self.device) for name in sorted(state)}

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


TUNED = ("strength", "distance", "temperature")
"""The options that have no default here, since a search sets them."""

AUTHORS = "authors"
"""The variant that has a method's published settings."""

# The options that mean the same in every estimator that has them, plugins included.
_COMMON = ("size", "budget", "samples", "reuse")


@dataclass(frozen=True)
class ConfiguredMethod:
    method: Method
    """For an estimator, its `options` are those that the profile gives it here."""
    options: dict[str, Option]
    """The learner's. Those in `TUNED` are there only if they were set."""
    network: str | None
    fixed: tuple[str, ...] = ()
    """Those of `lr` and `epochs` that the user has set, and a search must leave."""
    authors: "ConfiguredMethod | None" = None
    """The same with its authors' settings, if they are known and the user has set none of them."""

    @classmethod
    def of(cls, method: Method, shared: Mapping[str, Any], specific: Mapping[str, Any]) -> Self:
        """Options come from the user, else from `specific`, else from `shared` where they apply."""
        kind = LEARNERS.find(method.name) if method.is_learner else PenaltyOptions
        # TOML has no None.
        specific = {k: None if v == "none" and k != "decay" else v for k, v in specific.items()}
        offered = {key: shared[key] for key in _COMMON if key in shared} | dict(specific)
        theirs = {key: value for key, value in offered.items() if key in method.options}
        method = dataclasses.replace(method, options=method.options | theirs | method.written)
        method = method.augmented() if shared.get("augment") else method
        # To a learner, `samples` are draws of weights, not rows.
        given = {
            key: shared[key] for key in option_names(kind) if key in shared and key != "samples"
        }
        given |= {
            key: specific[key] for key in specific if key not in method.options
        } | method.learning
        if "epochs" in method.learning and "least_steps" not in method.learning:
            given.pop("least_steps", None)
        network, _ = (given.pop(key, None) for key in EXTRAS)
        options = options_of(build(method.name, kind, given))
        unset = {*TUNED, *kind.later_options} - given.keys()
        kept = {key: value for key, value in options.items() if key not in unset}
        return cls(method, kept, network, tuple(sorted({"lr", "epochs"} & method.learning.keys())))

    def with_schedule(self, lr: float | None, epochs: int | None) -> Self:
        """Where given. `least_steps` keeps its proportion to the epochs."""
        options: dict[str, Any] = dict(self.options)
        if lr is not None:
            options["lr"] = lr
        if epochs is not None:
            least = math.ceil(options["least_steps"] * epochs / options["epochs"])
            options |= {"epochs": epochs, "least_steps": least}
        return dataclasses.replace(self, options=options)

    def shortened(self, share: float) -> Self:
        """With this share of its epochs, rounded up, at the first task too."""
        options: dict[str, Any] = dict(self.options)
        if options.get("first_epochs"):
            options["first_epochs"] = math.ceil(share * options["first_epochs"])
        shorter = dataclasses.replace(self, options=options)
        return shorter.with_schedule(None, math.ceil(share * options["epochs"]))

    @property
    def kind(self) -> type[Learner]:
        return LEARNERS.find(self.method.name) if self.method.is_learner else Penalized

    @property
    def is_penalized(self) -> bool:
        return self.kind.penalized

    @property
    def shown(self) -> Method:
        """The method as the tables have it, with the options of both kinds."""
        network = {} if self.network is None else {"network": self.network}
        return dataclasses.replace(
            self.method, options=self.options | network | self.method.options
        )

    @property
    def shown_if_searched(self) -> Method:
        """Without the schedule, which is not known until the search has ended."""
        unknown = {"lr", "epochs"} - {*self.fixed, *self.method.options}
        options = {key: value for key, value in self.shown.options.items() if key not in unknown}
        return dataclasses.replace(self.method, options=options)

    def learner(self, **changes: Any) -> Learner:
        method = self.method
        options: dict[str, Any] = self.options | changes
        if method.is_learner:
            load_sources(plugin_sources(method.plugins))
            return LEARNERS.find(method.name)(**options)
        if method.name in LEARNERS:  # It would be set beside that learner's published numbers.
            raise Unsupported(f"{method.name} is also a learner's name. Give the plugin another.")
        return Penalized(estimator=method.estimator(), **options)

    def cost(
        self, setup: ContinualSetup, epoch_share: float = 1, learned: int = 0, trained: bool = False
    ) -> Cost:
        """The cost of the tasks past `learned`, with this share of its epochs.

        `trained`: another job has done the training on task 1.
        """
        method, options, total = self.method, dict[str, Any](self.options), 0.0
        epochs, batch = math.ceil(epoch_share * options["epochs"]), options["batch_size"]
        usual = (0 if method.is_learner else method.fit_cost(1), 0)
        per_example, per_fit = setup.measured.fits.get(method.name, usual)
        for old_tasks, step in list(enumerate(self._step_costs(setup)))[learned:]:
            size = task_size(setup.data, old_tasks + 1) * (1 - (setup.validation_share or 0))
            size = min(size, setup.max_examples or math.inf)
            passes = (None if old_tasks else options.get("first_epochs")) or epochs
            if old_tasks or not trained:
                total += step * max(passes * size, options["least_steps"] * batch)
            total += per_example * size + per_fit
        return Cost(total, setup.data, setup.architecture, setup.measured.overhead)

    def _step_costs(self, setup: ContinualSetup) -> list[float]:
        method, options, tasks = self.method, dict[str, Any](self.options), setup.scenario.tasks
        if method.is_learner:
            network = partial(setup.architecture.new, setup.data, setup.seed)
            return self.learner().step_costs(tasks, network, setup.data.input_shape)
        # The old tasks' samples share one pass.
        visits = 1 if "samples" in method.options else options["visits"] or tasks
        call = method.call_cost() / options["batch_size"]
        return [1 + min(old_tasks, visits) * call for old_tasks in range(tasks)]
