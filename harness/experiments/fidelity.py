"""Fidelity: each estimate against the true FSD, for many pairs of networks (Section 5.2)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.randomness import derive_seed
from fsdbench.harness.engine.jobs import Job, Result, Row
from fsdbench.harness.models.heads import task_view
from fsdbench.harness.planning.experiment import Entry
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.training.anchors import Anchor, Truth
from fsdbench.harness.training.loop import train


@dataclass(frozen=True)
class Settings:
    tasks: list[int]
    lrs: list[float]
    steps: list[int]
    batch_size: int
    samples: int
    """Draws per estimate, for estimators that sample."""


def plan(
    settings: Settings, anchor: Anchor, distance: str, methods: Sequence[Method]
) -> list[Entry]:
    runs = departures(settings, anchor, distance)
    # `samples=None` already means every stored example.
    methods = [
        method if method.options.get("samples") is None else method.with_samples(settings.samples)
        for method in methods
    ]
    return [Entry(method, Estimates(anchor, distance, runs, method)) for method in methods]


def departures(settings: Settings, anchor: Anchor, distance: str) -> list["FinetuneRun"]:
    return [
        FinetuneRun(anchor, distance, task, lr, settings.steps, settings.batch_size)
        for task in settings.tasks
        if task <= anchor.data.tasks
        for lr in settings.lrs
    ]


@dataclass(frozen=True, eq=False)
class FinetuneRun(Job):
    """One training run away from the anchor, with the weights and true FSD at each stop."""

    anchor: Anchor
    distance: str
    task: int
    lr: float
    steps: list[int]
    batch_size: int

    @property
    def title(self) -> str:
        return f"the pairs of task {self.task}, lr {self.lr:g}, seed {self.anchor.seed}"

    def needs(self) -> list[Job]:
        return [self.anchor]

    def run(self, *needed: Result) -> Result:
        model = self.anchor.network(needed[0])
        truth = Truth(model, self.anchor.examples(1), self.distance)
        result = Result()
        for step in train(
            task_view(model, self.anchor.data, self.task),
            self.anchor.examples(self.task),
            lr=self.lr,
            batch_size=self.batch_size,
            stops=self.steps,
            seed=derive_seed(self.anchor.seed, "departure", self.task, repr(self.lr)),
            loss=self.anchor.data.loss,
            keep_buffers=True,
        ):
            true_fsd = truth(model)
            if not math.isfinite(true_fsd):
                raise FsdError(f"Training diverged within {step} steps.")
            result.rows.append(
                {"task": self.task, "lr": self.lr, "steps": step, "true_fsd": true_fsd}
            )
            result.tensors.update(
                {f"{step}/{name}": tensor.clone() for name, tensor in model.state_dict().items()}
            )
        return result


@dataclass(frozen=True, eq=False)
class Estimates(Job):
    """One summary's estimate for every pair."""

    anchor: Anchor
    distance: str
    runs: list[FinetuneRun]
    method: Method

    @property
    def title(self) -> str:
        return f"fidelity of {self.method.label}, seed {self.anchor.seed}"

    def needs(self) -> list[Job]:
        return [self.anchor, *self.runs]

    def run(self, *needed: Result) -> Result:
        anchor, examples = self.anchor.network(needed[0]), self.anchor.examples(1)
        data = self.anchor.summarized(examples)
        summary = self.method.fit(anchor, data, self.distance, self.anchor.seed)
        # All pairs share one draw, as they share one coreset.
        return Result(estimate_pairs(self.anchor, needed[1:], lambda model: summary(model, draw=0)))


def estimate_pairs(
    anchor: Anchor, runs: Sequence[Result], estimator: Callable[[nn.Module], Tensor]
) -> list[Row]:
    """The departures' rows, each with the estimate for its model."""
    rows = []
    for run in runs:
        for pair in run.rows:
            model = anchor.network(run, f"{pair['steps']}/")
            with torch.no_grad():
                estimate = float(estimator(model))
            if not math.isfinite(estimate):
                raise FsdError(f"The estimate is {estimate} for the pair {pair}.")
            rows.append({**pair, "estimate": estimate})
    return rows
