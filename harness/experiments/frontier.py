"""Frontier: accuracy against memory and time, with each estimator's memory knob swept.

A point joins one setting's fidelity, minimization and cost. Those are the very jobs of the three
experiments, so whatever they have stored is not run again.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd
import torch

from fsdbench.estimators.statistics.examples import pack
from fsdbench.harness.engine.costs import Cost
from fsdbench.harness.engine.jobs import Job, Result, Row
from fsdbench.harness.engine.meters import best_seconds
from fsdbench.harness.engine.provenance import processor
from fsdbench.harness.experiments import ablation
from fsdbench.harness.experiments.cost import Costs
from fsdbench.harness.experiments.fidelity import Fidelity
from fsdbench.harness.experiments.minimization import Minimization
from fsdbench.harness.planning.experiment import Entry, Experiment, Request, register_experiment
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.training.anchors import Anchor
from fsdbench.reports.folder.schema import GROUP
from fsdbench.reports.sections.fidelity import scores_of
from fsdbench.reports.sections.minimization import minimization_scores


@register_experiment("frontier")
@dataclass(frozen=True)
class Frontier(Experiment):
    """Accuracy against memory and time, and where BGLN's error comes from."""

    order = 4

    budgets: list[float]
    """Extra bytes, counted in float32 examples."""
    fidelity: Fidelity
    minimization: Minimization
    cost: Costs

    def plan(self, request: Request, seed: int) -> Iterator[Entry]:
        anchor, machine = request.anchor(seed), processor(request.device)
        swept = {method.label: method for method in _sweep(request.methods, self.budgets, anchor)}
        request = dataclasses.replace(request, methods=list(swept.values()))
        estimates, sweeps, costs = (
            {entry.method.label: entry for entry in experiment.plan(request, seed)}
            for experiment in (self.fidelity, self.minimization, self.cost)
        )
        for label, method in swept.items():
            jobs = estimates[label].job, sweeps[label].job, costs[label].job
            timing = costs[label].job
            if estimates[label].method != costs[label].method:
                timing = MeasuringTime(anchor, request.distance, estimates[label].method, machine)
            yield Entry(method, Point(*jobs, timing, anchor, label))
        yield from ablation.plan(self.fidelity, request, seed)


def _sweep(methods: Sequence[Method], budgets: list[float], anchor: Anchor) -> Iterator[Method]:
    """Each method, and its variants if it has a `budget` or a `size` that the user left unset."""
    inputs = dataclasses.replace(anchor, device="cpu").examples(1).inputs  # Planning needs no GPU.
    values = inputs[0].numel()
    # A coreset's table of levels is not held against it, so that it gets the whole budget.
    example_nbytes = values * (1 if "codes" in pack(inputs[:1000]) else inputs.element_size())
    for method in methods:
        yield method
        knob = next((name for name in ("budget", "size") if name in method.options), None)
        if knob is None or knob in method.written:
            continue
        for examples in budgets:
            nbytes = round(4 * values * examples)
            value = nbytes if knob == "budget" else max(1, nbytes // example_nbytes)
            is_default = examples == method.estimator_class.default_examples
            if value != method.options[knob] and not is_default:
                options, written = method.options | {knob: value}, method.written | {knob: value}
                yield dataclasses.replace(method, options=options, written=written)


@dataclass(frozen=True, eq=False)
class MeasuringTime(Job):
    """A gradient's time with as many samples as the factor was measured with, once drawn."""

    alone = True

    anchor: Anchor
    distance: str
    method: Method
    processor: str

    @property
    def title(self) -> str:
        return f"time of {self.method.label} as a measure, seed {self.anchor.seed}"

    def needs(self) -> list[Job]:
        return [self.anchor]

    def cost(self) -> Cost:
        fit = self.method.fit_cost(self.anchor.size(1))
        return self.anchor.cost_of(fit + 6 * self.method.call_cost())

    def run(self, *needed: Result) -> Result:
        model, data = self.anchor.network(needed[0]), self.anchor.examples(1)
        summary = self.method.fit(
            model, self.anchor.summarized(data), self.distance, self.anchor.seed
        )
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        with torch.no_grad():
            for parameter in trainable:
                parameter.add_(0.01 * torch.randn_like(parameter))

        def gradient() -> None:
            torch.autograd.grad(summary(model, draw=0), trainable, allow_unused=True)

        gradient()
        return Result([{"gradient_seconds": best_seconds([gradient], 1, 5, self.anchor.device)[0]}])


@dataclass(frozen=True, eq=False)
class Point(Job):
    estimates: Job
    sweep: Job
    costs: Job
    measuring_time: Job
    anchor: Anchor
    label: str = dataclasses.field(compare=False)

    @property
    def title(self) -> str:
        return f"frontier of {self.label}, seed {self.anchor.seed}"

    def needs(self) -> list[Job]:
        return [self.estimates, self.sweep, self.costs, self.measuring_time]

    def cost(self) -> Cost:
        return self.anchor.cost_of(0)

    def run(self, *needed: Result) -> Result:
        pairs, checkpoints, (costs, *_), (measuring, *_) = (result.rows for result in needed)
        scores = scores_of(*([pair[name] for pair in pairs] for name in ("true_fsd", "estimate")))
        kept = ("nbytes", "anchor_nbytes", "gradient_seconds", "reference_seconds", "processor")
        row = {name: value if math.isfinite(value) else None for name, value in scores.items()}
        row |= _penalty(checkpoints) | {name: costs[name] for name in kept}
        return Result([row | {"measuring_seconds": measuring["gradient_seconds"]}])


def _penalty(checkpoints: list[Row]) -> Row:
    """The minimization score of one seed."""
    table = pd.DataFrame(checkpoints).assign(seed=0, **dict.fromkeys(GROUP, ""))
    scores = minimization_scores(table).iloc[0]
    penalty_fsd = float(scores["true_fsd"]) if scores["seeds_reached"] else None
    return {"penalty_fsd": penalty_fsd, "at_edge": bool(scores["at_edge"])}
