"""Fidelity: each estimate against the true FSD, for many pairs of networks (Section 5.2)."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fsdbench.estimators import FsdError
from fsdbench.harness.engine.costs import FORWARD, Cost
from fsdbench.harness.engine.jobs import Job, Result, Row
from fsdbench.harness.experiments.new_inputs import NewInputs, runner_of, sampling, summary_of
from fsdbench.harness.experiments.pairs import CompressionRun, FinetuneRun, PairRun
from fsdbench.harness.planning.experiment import Entry, Experiment, Request, register_experiment
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.training.anchors import Anchor


@register_experiment("fidelity")
@dataclass(frozen=True)
class Fidelity(Experiment):
    """How close each estimate is to the true FSD (Figure 3a)."""

    order = 1
    runs_first = True
    controls = (NewInputs,)

    tasks: list[int]
    lrs: list[float]
    steps: list[int]
    batch_size: int
    samples: int
    """Draws per estimate, for estimators that sample."""
    lora_lrs: list[float] = field(default_factory=list)
    """A further run for each, on the first of `tasks`."""
    lora_rank: int = 8
    bits: list[float] = field(default_factory=list)
    """A quantized copy of the anchor for each."""
    pruned: list[float] = field(default_factory=list)
    """A copy without each of these shares of its weights."""

    def plan(self, request: Request, seed: int) -> Iterator[Entry]:
        anchor = request.anchor(seed)
        runs = [*self.runs(request, seed), *self._further_runs(anchor, request.distance)]
        for method in map(self.configured, request.methods):
            yield Entry(method, Estimates(anchor, request.distance, runs, method))

    def configured(self, method: Method) -> Method:
        """With this experiment's samples. An estimator's None means every stored example."""
        takes_all = method.control is None and method.options.get("samples") is None
        return method if takes_all else sampling(method, self.samples)

    def runs(self, request: Request, seed: int) -> list[FinetuneRun]:
        """Those in which all weights are fine-tuned."""
        anchor = request.anchor(seed)
        return [
            FinetuneRun(anchor, request.distance, task, lr, self.steps, self.batch_size)
            for task in self.tasks
            if task <= request.data.tasks
            for lr in self.lrs
        ]

    def _further_runs(self, anchor: Anchor, distance: str) -> Iterator[PairRun]:
        for lr in self.lora_lrs:
            schedule = lr, self.steps, self.batch_size
            yield FinetuneRun(anchor, distance, self.tasks[0], *schedule, self.lora_rank)
        if self.bits:
            yield CompressionRun(anchor, distance, "quantized", self.bits)
        if self.pruned:
            yield CompressionRun(anchor, distance, "pruned", self.pruned)


@dataclass(frozen=True, eq=False)
class Estimates(Job):
    """One summary's estimate for every pair."""

    anchor: Anchor
    distance: str
    runs: Sequence[PairRun]
    method: Method

    @property
    def title(self) -> str:
        return f"fidelity of {self.method.label}, seed {self.anchor.seed}"

    def needs(self) -> list[Job]:
        return [self.anchor, *self.runs]

    def cost(self) -> Cost:
        return cost_of_pairs(self.anchor, self.runs, runner_of(self.method))

    def run(self, *needed: Result) -> Result:
        network = self.anchor.network(needed[0])
        summary = summary_of(self.method, self.anchor, network, self.distance)
        # All pairs share one draw, as they share one coreset.
        return Result(estimate_pairs(self.anchor, needed[1:], lambda model: summary(model, draw=0)))


def cost_of_pairs(anchor: Anchor, runs: Sequence[PairRun], method: Method) -> Cost:
    examples, pairs = anchor.size(1), sum(run.count for run in runs)
    return anchor.cost_of(method.fit_cost(examples) + pairs * FORWARD * method.call_cost(examples))


def estimate_pairs(
    anchor: Anchor, runs: Sequence[Result], estimator: Callable[[nn.Module], Tensor]
) -> list[Row]:
    """The runs' rows, each with the estimate for its model."""
    rows = []
    for run in runs:
        for number, pair in enumerate(run.rows):
            model = anchor.network(run, f"{number}/")
            with torch.no_grad():
                estimate = float(estimator(model))
            if not math.isfinite(estimate):
                raise FsdError(f"The estimate is {estimate} for the pair {pair}.")
            rows.append({**pair, "estimate": estimate})
    return rows
