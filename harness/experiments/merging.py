"""Merging: experts are fine-tuned from one base, and one network is to do all their tasks.

An estimator gets a summary of each expert on its training data, and their sum is minimized from
the mean of the experts. The rivals use the weights alone, and labelled data to tune one number.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from fsdbench.datasets import Examples
from fsdbench.estimators import FsdError, Unsupported, fit
from fsdbench.estimators.basics.randomness import derive_seed
from fsdbench.estimators.core.merging import mean_of_anchors
from fsdbench.estimators.networks.running import Head
from fsdbench.harness.architectures import task_view
from fsdbench.harness.engine.jobs import FORWARD, Cost, Job, Result, Row
from fsdbench.harness.experiments.summary_training import (
    Stopwatch,
    SummaryTraining,
    fitted,
    loss_from,
    tested,
    testing_cost,
    trained,
    training_cost,
)
from fsdbench.harness.planning.experiment import Entry, Request, register_experiment
from fsdbench.harness.planning.methods import Control, Method
from fsdbench.harness.training import task_vectors
from fsdbench.harness.training.anchors import Anchor, distinct_state
from fsdbench.harness.training.loop import Training, score_on, train


class Experts(Control):
    """Each task's own expert, with nothing merged."""

    name = "experts"


class Base(Control):
    """The network that the experts were fine-tuned from."""

    name = "base"


class PlainAverage(Control):
    """The mean of the experts' weights."""

    name = "plain-average"


class TaskArithmetic(Control):
    """The base plus λ times the sum of the experts' changes. λ is tuned on real data."""

    name = "task-arithmetic"
    keeps_examples = True


class Ties(Control):
    """TIES: the same with just the largest changes, where their signs agree."""

    name = "ties"
    keeps_examples = True


@register_experiment("merging")
@dataclass(frozen=True)
class Merging(SummaryTraining):
    """How well experts are merged by minimizing the sum of their summaries."""

    order = 10
    controls = (Experts, Base, PlainAverage, TaskArithmetic, Ties)

    tasks: list[int]
    """An expert for each. Data that has fewer than two of them gets experts on tasks 1 and 2."""
    experts: dict[str, Any]
    """The fields of their `Training`."""
    validation_share: float
    """Of each task's training data. It is kept from experts and summaries, and tunes λ."""
    scales: list[float]
    """The grid of λ at the start."""
    refinements: int

    def plan(self, request: Request, seed: int) -> Iterator[Entry]:
        anchor, training = request.anchor(seed), Training(**self.experts)
        experts = [
            Expert(anchor, task, training, self.validation_share) for task in self._tasks(request)
        ]
        given = experts, request.distance
        for method in map(Method.from_control, (Experts, Base, PlainAverage)):
            yield Entry(method, Untuned(*given, method.name))
        for method in map(Method.from_control, (TaskArithmetic, Ties)):
            yield Entry(method, Tuned(*given, method.name, self.scales, self.refinements))
        for method in self.estimators(request):
            yield Entry(method, Merge(*given, method, self.steps))

    def tests_task_1(self, request: Request) -> bool:
        return 1 in self._tasks(request)

    def _tasks(self, request: Request) -> list[int]:
        tasks = [task for task in self.tasks if task <= request.data.tasks]
        return tasks if len(tasks) > 1 else [1, 2]


@dataclass(frozen=True, eq=False)
class Expert(Job):
    """The anchor, with all its weights fine-tuned on one task."""

    anchor: Anchor
    task: int
    training: Training
    validation_share: float

    @property
    def title(self) -> str:
        return f"the expert on task {self.task}, seed {self.anchor.seed}"

    def needs(self) -> list[Job]:
        return [self.anchor]

    def cost(self) -> Cost:
        return self.anchor.cost_of(self.training.rows(self.anchor.size(self.task)))

    def split(self) -> tuple[Examples, Examples]:
        """For training, and for validation."""
        return self.anchor.set_aside(self.anchor.divided(self.task), self.validation_share)

    def run(self, *needed: Result) -> Result:
        model, examples = self.anchor.network(needed[0]), self.split()[0]
        for _ in train(
            task_view(model, self.anchor.data, self.task),
            examples,
            lr=self.training.lr,
            batch_size=self.training.batch_size,
            stops=[self.training.steps(examples)],
            seed=derive_seed(self.anchor.seed, "expert", self.task),
            loss=self.anchor.data.loss,
            keep_buffers=True,
        ):
            pass
        if not all(parameter.isfinite().all() for parameter in model.parameters()):
            raise FsdError("Training diverged.")
        return Result(tensors=distinct_state(model))


@dataclass(frozen=True, eq=False)
class _OnExperts(Job):
    """Gives a row for each task. `run` gets the base, and then the experts."""

    experts: Sequence[Expert]
    distance: str

    @property
    def anchor(self) -> Anchor:
        return self.experts[0].anchor

    def needs(self) -> list[Job]:
        return [self.anchor, *self.experts]

    def cost(self) -> Cost:
        return self.anchor.cost_of(sum(testing_cost(self.anchor, e.task) for e in self.experts))

    def rows(self, model: nn.Module | None, weights: Sequence[Result]) -> Iterator[Row]:
        """With no model, each task has its own expert."""
        for expert, its_weights in zip(self.experts, weights, strict=True):
            target = self.anchor.network(its_weights)
            judged = target if model is None else model
            row = tested(judged, target, self.anchor, expert.task, self.distance)
            yield row | dict.fromkeys(("scale", "lowest_scale", "highest_scale"))

    def vector(self, weights: Result) -> Tensor:
        return parameters_to_vector(_trainable(self.anchor.network(weights))).detach()


@dataclass(frozen=True, eq=False)
class Untuned(_OnExperts):
    name: str

    @property
    def title(self) -> str:
        return f"merging's reference {self.name}, seed {self.anchor.seed}"

    def run(self, *needed: Result) -> Result:
        base, *weights = needed
        model = self.anchor.network(base)
        if self.name == PlainAverage.name:
            mean = task_vectors.summed([self.vector(one) for one in weights]) / len(weights)
            vector_to_parameters(mean, _trainable(model))
        rows = self.rows(None if self.name == Experts.name else model, weights)
        return Result([row | {"keeps_examples": False} for row in rows])


@dataclass(frozen=True, eq=False)
class Tuned(_OnExperts):
    """A rival, at the λ of the best mean score on the validation data."""

    name: str
    scales: list[float]
    refinements: int

    @property
    def title(self) -> str:
        return f"merging by {self.name}, seed {self.anchor.seed}"

    def cost(self) -> Cost:
        rows = sum(e.validation_share * self.anchor.size(e.task) for e in self.experts)
        trials = (len(self.scales) + 1 + 2 * self.refinements) * (1 + (self.name == Ties.name))
        return self.anchor.cost_of(super().cost().rows + trials * FORWARD * rows)

    def run(self, *needed: Result) -> Result:
        (base, *weights), data = needed, self.anchor.data
        model, start = self.anchor.network(base), self.vector(base)
        watch = Stopwatch(model)
        vectors = [self.vector(one) - start for one in weights]
        directions = [task_vectors.summed(vectors)]
        if self.name == Ties.name:
            sizes = [parameter.numel() for parameter in _trainable(model)]
            directions = [task_vectors.ties(vectors), task_vectors.ties_by_tensor(vectors, sizes)]
        validation = {expert.task: expert.split()[1] for expert in self.experts}

        def score(direction: Tensor, scale: float) -> float:
            vector_to_parameters(start + scale * direction, _trainable(model))
            each = [score_on(task_view(model, data, t), x, data) for t, x in validation.items()]
            mean = -fmean(map(loss_from, each)) if data.score == "likelihood" else fmean(each)
            return -math.inf if math.isnan(mean) else mean

        searches = [
            (task_vectors.tried_scales(partial(score, one), self.scales, self.refinements), one)
            for one in directions
        ]
        tried, direction = max(searches, key=lambda search: max(search[0].values()))
        best = max(tried, key=tried.__getitem__)
        vector_to_parameters(start + best * direction, _trainable(model))
        found = {"scale": best, "lowest_scale": min(tried), "highest_scale": max(tried)}
        found |= {"seconds": watch.lap(), "keeps_examples": True}
        return Result([row | found for row in self.rows(model, weights)])


@dataclass(frozen=True, eq=False)
class Merge(_OnExperts):
    """What the library's `merge` does, with a record of it."""

    method: Method
    steps: int

    @property
    def title(self) -> str:
        return f"merging by {self.method.label}, seed {self.anchor.seed}"

    def cost(self) -> Cost:
        each = (training_cost(self.method, self.anchor, e.task, self.steps) for e in self.experts)
        return self.anchor.cost_of(sum(each))

    def run(self, *needed: Result) -> Result:
        weights, anchor, summaries, fits = needed[1:], self.anchor, [], []
        for expert, its_weights in zip(self.experts, weights, strict=True):
            network, examples = anchor.network(its_weights), anchor.summarized(expert.split()[0])
            watch, head = Stopwatch(network), None
            if isinstance(network, Head):
                network, head = _AllHeads(network), expert.task - 1
            options: dict[str, Any] = {"distance": self.distance, "output_key": head}
            seed = derive_seed(anchor.seed, "summary", expert.task)
            summaries.append(fit(self.method.estimator(), network, examples, seed=seed, **options))
            fits.append(fitted(summaries[-1], watch.lap()))
        merged = mean_of_anchors(summaries)
        if not _trainable(merged):
            raise Unsupported("Fine-tuning changed no weight, so there is nothing to merge.")
        found = trained(merged, summaries, self.steps)
        found["keeps_examples"] = self.method.keeps_examples
        summaries.clear()
        rows = self.rows(merged.first if isinstance(merged, _AllHeads) else merged, weights)
        return Result([row | one | found for row, one in zip(rows, fits, strict=True)])


class _AllHeads(nn.Module):
    """Returns every task's outputs, so that one network suits the summaries of all tasks."""

    def __init__(self, first: Head) -> None:
        super().__init__()
        self.first = first

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        return torch.split(self.first.network(inputs), self.first.stop, 1)


def _trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]
