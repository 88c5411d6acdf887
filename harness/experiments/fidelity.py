"""Fidelity: each estimate against the true FSD, for many pairs of networks (Section 5.2)."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.randomness import derive_seed
from fsdbench.harness.engine.costs import FORWARD, Cost
from fsdbench.harness.engine.jobs import Job, Result, Row
from fsdbench.harness.models.heads import task_view
from fsdbench.harness.planning.experiment import Entry, Experiment, Request, register_experiment
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.training.anchors import Anchor, distinct_state
from fsdbench.harness.training.loop import train
from fsdbench.harness.training.truth import Truth


@register_experiment("fidelity")
@dataclass(frozen=True)
class Fidelity(Experiment):
    """How close each estimate is to the true FSD (Figure 3a)."""

    order = 1

    tasks: list[int]
    lrs: list[float]
    steps: list[int]
    batch_size: int
    samples: int
    """Draws per estimate, for estimators that sample."""

    def plan(self, request: Request, seed: int) -> Iterator[Entry]:
        anchor, runs = request.anchor(seed), self.runs(request, seed)
        for method in map(self.configured, request.methods):
            yield Entry(method, Estimates(anchor, request.distance, runs, method))

    def configured(self, method: Method) -> Method:
        """With this experiment's samples. An estimator's None means every stored example."""
        return (
            method if method.options.get("samples") is None else method.with_samples(self.samples)
        )

    def runs(self, request: Request, seed: int) -> list["FinetuneRun"]:
        anchor = request.anchor(seed)
        return [
            FinetuneRun(anchor, request.distance, task, lr, self.steps, self.batch_size)
            for task in self.tasks
            if task <= request.data.tasks
            for lr in self.lrs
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

    def cost(self) -> Cost:
        truths = len(self.steps) * FORWARD * self.anchor.size(1)
        return self.anchor.cost_of(max(self.steps) * self.batch_size + truths)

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
                {f"{step}/{name}": tensor.clone() for name, tensor in distinct_state(model).items()}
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

    def cost(self) -> Cost:
        return cost_of_pairs(self.anchor, self.runs, self.method)

    def run(self, *needed: Result) -> Result:
        anchor, examples = self.anchor.network(needed[0]), self.anchor.examples(1)
        data = self.anchor.summarized(examples)
        summary = self.method.fit(anchor, data, self.distance, self.anchor.seed)
        # All pairs share one draw, as they share one coreset.
        return Result(estimate_pairs(self.anchor, needed[1:], lambda model: summary(model, draw=0)))


def cost_of_pairs(anchor: Anchor, runs: Sequence[FinetuneRun], method: Method) -> Cost:
    examples, pairs = anchor.size(1), sum(len(run.steps) for run in runs)
    return anchor.cost_of(method.fit_cost(examples) + pairs * FORWARD * method.call_cost(examples))


def estimate_pairs(
    anchor: Anchor, runs: Sequence[Result], estimator: Callable[[nn.Module], Tensor]
) -> list[Row]:
    """The runs' rows, each with the estimate for its model."""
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
