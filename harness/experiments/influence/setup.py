"""What the two influence experiments share: controls, the base network, and the FSD terms."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from fsdbench.datasets import Examples
from fsdbench.estimators import FsdError, Unsupported
from fsdbench.estimators.basics.randomness import derive_seed, private_randomness
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.influence.response import Proximity, Response
from fsdbench.estimators.networks.copies import freeze
from fsdbench.estimators.networks.running import forward
from fsdbench.harness.engine.jobs import Cost, Job, Result
from fsdbench.harness.planning.experiment import (
    EXPERIMENTS,
    Entry,
    Experiment,
    Request,
    controls,
)
from fsdbench.harness.planning.methods import Control, Method
from fsdbench.harness.training.anchors import Anchor
from fsdbench.harness.training.loop import accuracy, descend, loss_of, outputs_of, shuffled_batches


class Pbrf(Control):
    """Equation 12 on the training set. In influence, a second run of the truth."""

    name = "pbrf"
    keeps_examples = True


class ConjugateGradients(Control):
    """Conjugate gradients on the Gauss-Newton matrix."""

    name = "cg"
    keeps_examples = True


class NoFsd(Control):
    """Equation 12 with no FSD term."""

    name = "none"


class TrainingLoss(Control):
    """The example's training loss."""

    name = "loss"


class RandomOrder(Control):
    """A random order."""

    name = "random"


_MIN_EXAMPLES = 20


@dataclass(frozen=True)
class Recipe:
    epochs: int
    batch_size: int
    rates: list[float]
    validation_share: float = 0.1
    most_examples: int | None = None
    """The most examples to train on."""
    corrupted_share: float = 0.0
    """This share of the labels, validation's too, gets another class, drawn uniformly."""


class Division(NamedTuple):
    training: Examples
    validation: Examples
    rows: Tensor
    """Where each training example is in the data set."""
    corrupted: Tensor
    """Whether each training example's label was changed."""


@dataclass(frozen=True, eq=False)
class BaseNetwork(Job):
    """Trains the network whose examples' influence is sought: plain SGD, at the best rate.

    The result has the weights, and a row with the rate that validated best.
    """

    anchor: Anchor
    """Gives the data, the architecture and the seed. It is not run."""
    recipe: Recipe

    @property
    def title(self) -> str:
        return f"the base network on {self.anchor.data.name}, seed {self.anchor.seed}"

    @property
    def distance(self) -> str:
        """The loss's Bregman divergence."""
        return "kl" if self.anchor.data.loss == "cross-entropy" else "euclidean"

    @property
    def _is_given(self) -> bool:
        """The user's weights are taken as they are, unless they have yet to meet wrong labels."""
        return self.anchor.weights is not None and not self.recipe.corrupted_share

    @property
    def size(self) -> int:
        """About how many examples it is trained on."""
        return min(self.anchor.size(1), self.recipe.most_examples or self.anchor.size(1))

    def cost(self) -> Cost:
        return self.anchor.cost_of(len(self.recipe.rates) * self.recipe.epochs * self.size)

    def run(self, *needed: Result) -> Result:
        division, loss = self.division(), self.anchor.data.loss
        if self._is_given:
            return Result([{"base_lr": None}], self.anchor.initial_network().state_dict())
        inputs, labels = division.validation
        best, lowest = None, math.inf
        for rate in self.recipe.rates:
            model = self._trained(division.training, rate)
            if (value := float(loss_of(loss, outputs_of(model, inputs), labels))) < lowest:
                best, lowest = (rate, model), value
        if best is None:
            raise FsdError("SGD diverged at every learning rate. Standardize the data.")
        row = {"base_lr": best[0], "score": accuracy(best[1], division.training, loss)}
        return Result([row], best[1].state_dict())

    def network(self, result: Result) -> nn.Module:
        return freeze(self.anchor.network(result))

    def division(self) -> Division:
        anchor, recipe = self.anchor, self.recipe
        if anchor.data.loss == "binary":
            raise Unsupported("No distance is the binary loss's divergence. Give two logits.")
        examples = anchor.examples(1)
        if len(examples.inputs) < _MIN_EXAMPLES:
            raise Unsupported(f"Influence needs {_MIN_EXAMPLES} examples or more.")
        generator = torch.Generator().manual_seed(derive_seed(anchor.seed, "influence"))
        order = torch.randperm(len(examples.inputs), generator=generator)
        share = 0 if self._is_given else recipe.validation_share
        count = min(round((1 - share) * len(order)), recipe.most_examples or len(order))
        rows, held_out = order[:count], order[count : round(count / (1 - share))]
        (training, corrupted), (validation, _) = (
            self._corrupted(examples.select(part), generator) for part in (rows, held_out)
        )
        return Division(training, validation, rows, corrupted)

    def _corrupted(self, examples: Examples, generator: torch.Generator) -> tuple[Examples, Tensor]:
        labels, data = examples.labels, self.anchor.data
        if not self.recipe.corrupted_share:
            return examples, torch.zeros(len(labels), dtype=torch.bool)
        if data.loss != "cross-entropy" or labels.ndim != 1 or data.classes < 2:
            raise Unsupported("Labels can be corrupted only where each example has one class.")
        count = round(self.recipe.corrupted_share * len(labels))
        chosen = torch.randperm(len(labels), generator=generator) < count
        shifts = torch.randint(1, data.classes, (len(labels),), generator=generator) * chosen
        return Examples(examples.inputs, (labels + shifts.to(labels)) % data.classes), chosen

    def _trained(self, examples: Examples, rate: float) -> nn.Module:
        model, seed, recipe = self.anchor.initial_network().train(), self.anchor.seed, self.recipe

        def objective(batch: Examples) -> Tensor:
            return loss_of(self.anchor.data.loss, model(batch.inputs), batch.labels)

        optimizer = torch.optim.SGD(model.parameters(), rate)
        batches = shuffled_batches(examples, recipe.batch_size, derive_seed(seed, "base"), model)
        steps = recipe.epochs * math.ceil(len(examples.inputs) / recipe.batch_size)
        with private_randomness(derive_seed(seed, "dropout"), examples.inputs.device):
            for step in descend(optimizer, objective, batches, steps):
                if step % 100 == 0 and not all(p.isfinite().all() for p in model.parameters()):
                    break
        return model


@dataclass(frozen=True)
class ResponseSchedule:
    """The SGD that seeks the response. A sampled FSD term gets `batch_size` rows a step."""

    epochs: int
    lr: float
    batch_size: int
    damping: float


@dataclass(frozen=True)
class InfluenceExperiment(Experiment):
    """It removes examples from one task, and takes the distance that goes with the task's loss."""

    only_if_named = True
    min_tasks = 1

    references: ClassVar[Collection[type[Control]]]
    """The controls that run whichever methods the user names."""

    base: dict[str, Any]
    """The fields of `Recipe`."""
    response: dict[str, Any]
    """The fields of `ResponseSchedule`."""
    main: list[str]
    """The built-in methods that get every seed, as plugins and methods that are named do."""
    other_seeds: int
    """How many of the profile's seeds the other built-in estimators get."""

    def remarks(self, request: Request, entries: Sequence[Entry]) -> Iterator[str]:
        if "distance" in request.named:
            name = EXPERIMENTS.name_of(type(self))
            yield f"In {name}, the distance follows from the loss, not from --distance."

    def setups(self, request: Request, seed: int) -> Iterator["InfluenceSetup"]:
        """One for each method that gets this seed."""
        base = BaseNetwork(request.anchor(seed), Recipe(**self.base))
        schedule, labels = (
            ResponseSchedule(**self.response),
            {method.label for method in request.methods},
        )
        wanted = self.references if "estimators" in request.named else self.controls
        joining = [c for c in self.controls if c in wanted and c.name not in labels]
        for method in [*map(Method.from_control, joining), *request.methods]:
            if self.is_main(request, method) or gets(request, seed, self.other_seeds):
                yield InfluenceSetup(
                    base, schedule, _fresh(method.with_samples(schedule.batch_size))
                )

    def is_main(self, request: Request, method: Method) -> bool:
        return method.label in self.main or "estimators" in request.named or not method.is_built_in


@dataclass(frozen=True)
class InfluenceSetup:
    """One method's part in one seed's experiment."""

    base: BaseNetwork
    schedule: ResponseSchedule
    method: Method

    def __str__(self) -> str:
        anchor = self.base.anchor
        return f"{self.method.label} on {anchor.data.name}, seed {anchor.seed}"

    @property
    def optimizes(self) -> bool:
        return self.method.control not in (TrainingLoss, RandomOrder)

    def cost(self, responses: int) -> Cost:
        """The cost of so many responses, which are solved together."""
        each = 0.8 * self.schedule.epochs * self.base.size if self.optimizes else 0
        return self.base.anchor.cost_of(responses * each)

    def response(self, trained: Result, training: Examples, stream: str = "method") -> Response:
        """`stream` keeps the batches of two runs of `pbrf` apart."""
        network, schedule, count = self.base.network(trained), self.schedule, len(training.inputs)
        return Response(
            network,
            self._penalty(network, training, stream),
            count,
            self.base.distance,
            schedule.damping,
            schedule.lr,
            schedule.epochs * math.ceil(count / schedule.batch_size),
        )

    def _penalty(self, network: nn.Module, training: Examples, stream: str) -> Proximity | None:
        anchor, distance = self.base.anchor, self.base.distance
        if self.method.control is Pbrf:
            seed = derive_seed(anchor.seed, "pbrf", stream)
            return _Epochs(network, training.inputs, distance, self.schedule.batch_size, seed)
        if self.method.control is not None:
            return None
        if self.method.name in controls():  # It would be taken for that control.
            raise Unsupported(
                f"{self.method.name} is also a control. Give the plugin another name."
            )
        summary = self.method.fit(network, anchor.summarized(training), distance, anchor.seed)
        return lambda model, step: summary(model, draw=step)


class _Epochs:
    """The true FSD on minibatches: every example once an epoch, in batches of nearly one size."""

    def __init__(
        self, anchor: nn.Module, inputs: Tensor, distance: str, batch_size: int, seed: int
    ) -> None:
        self._inputs, self._outputs = inputs, outputs_of(anchor, inputs)
        self._distance, self._batches = Distance(distance), math.ceil(len(inputs) / batch_size)

        @lru_cache(maxsize=1)
        def epoch(number: int) -> tuple[Tensor, ...]:
            generator = torch.Generator().manual_seed(derive_seed(seed, number))
            order = torch.randperm(len(inputs), generator=generator)
            return order.to(inputs.device).tensor_split(self._batches)

        self._epoch = epoch

    def __call__(self, model: nn.Module, step: int) -> Tensor:
        epoch, batch = divmod(step, self._batches)
        rows = self._epoch(epoch)[batch]
        return self._distance(self._outputs[rows], forward(model, self._inputs[rows]))


def gets(request: Request, seed: int, count: int) -> bool:
    """Whether the seed is among the profile's first. Seeds that the user chose all are."""
    return count > 0 and ("seeds" in request.named or seed in request.seeds[:count])


def numbers(values: Tensor | Sequence[float]) -> list[float | None]:
    """For a table: to six digits, and blank where a solve diverged."""
    return [float(f"{value:.6g}") if math.isfinite(value) else None for value in map(float, values)]


def _fresh(method: Method) -> Method:
    """All removed points share a step's draws, so there is nothing to save by using them again."""
    if "reuse" not in method.options or "reuse" in method.written:
        return method
    return dataclasses.replace(method, options={**method.options, "reuse": 1})
