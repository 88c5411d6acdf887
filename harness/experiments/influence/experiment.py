"""Influence: each method's self-influence scores against those of the PBRF (Table 4)."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fsdbench.datasets import Examples
from fsdbench.estimators.influence.response import Response
from fsdbench.harness.engine.jobs import Cost, Job, Result, Row
from fsdbench.harness.engine.meters import work_clock
from fsdbench.harness.experiments.influence.conjugate import classical_influence
from fsdbench.harness.experiments.influence.setup import (
    ConjugateGradients,
    InfluenceExperiment,
    InfluenceSetup,
    NoFsd,
    Pbrf,
    TrainingLoss,
    gets,
    numbers,
)
from fsdbench.harness.planning.experiment import Entry, Request, register_experiment
from fsdbench.harness.planning.methods import Method


@register_experiment("influence")
@dataclass(frozen=True)
class Influence(InfluenceExperiment):
    """Self-influence with each estimate as the FSD term, against the PBRF (Table 4)."""

    order = 8
    controls = (Pbrf, ConjugateGradients, NoFsd, TrainingLoss)
    references = (Pbrf, NoFsd, TrainingLoss)

    points: int
    dampings: list[float]
    """Tried beside the schedule's damping, by the main methods."""
    sweep_seeds: int
    """How many of the profile's seeds get those."""
    cg_tolerance: float
    cg_iterations: int

    def plan(self, request: Request, seed: int) -> Iterator[Entry]:
        for setup in self.setups(request, seed):
            dampings = [setup.schedule.damping]
            if self.is_main(request, setup.method) and gets(request, seed, self.sweep_seeds):
                dampings += self.dampings
            exact = dataclasses.replace(setup, method=Method.from_control(Pbrf))
            truths = tuple(GroundTruth(exact, self.points, damping) for damping in dampings)
            job = Scores(setup, truths, self.cg_tolerance, self.cg_iterations)
            yield Entry(setup.method, job, distance=setup.base.distance)


@dataclass(frozen=True, eq=False)
class GroundTruth(Job):
    setup: InfluenceSetup
    points: int
    damping: float

    @property
    def title(self) -> str:
        return f"the truth at damping {self.damping:g}: {self.setup}"

    def needs(self) -> list[Job]:
        return [self.setup.base]

    def cost(self) -> Cost:
        return self.setup.cost(self.points)

    def run(self, *needed: Result) -> Result:
        training = self.setup.base.division().training
        response = self.setup.response(needed[0], training, "truth")
        found = dataclasses.replace(response, damping=self.damping).solve(*self.removed(training))
        return Result(tensors={"scores": found.scores})

    def removed(self, training: Examples) -> Examples:
        """The training set is in random order."""
        return Examples(training.inputs[: self.points], training.labels[: self.points])


@dataclass(frozen=True, eq=False)
class Scores(Job):
    """A row for each damping and removed point."""

    setup: InfluenceSetup
    truths: tuple[GroundTruth, ...]
    cg_tolerance: float
    cg_iterations: int

    @property
    def title(self) -> str:
        return f"influence of {self.setup}"

    def needs(self) -> list[Job]:
        return [self.setup.base, *self.truths]

    def cost(self) -> Cost:
        return self.setup.cost(sum(truth.points for truth in self.truths))

    def run(self, *needed: Result) -> Result:
        trained, *solved = needed
        division, rows = self.setup.base.division(), []
        response = self.setup.response(trained, division.training)
        for truth, result in zip(self.truths, solved, strict=True):
            removed = truth.removed(division.training)
            damped = dataclasses.replace(response, damping=truth.damping)
            start = work_clock(removed.inputs.device)
            scores, residuals = self._scores(damped, division.training, removed)
            seconds = (work_clock(removed.inputs.device) - start) / len(scores)
            common: Row = {"method": self.setup.method.name, "damping": truth.damping}
            if truth is not self.truths[0]:
                common["headline"] = False
            columns = division.rows.tolist(), *map(numbers, (result.tensors["scores"], scores))
            rows += [
                common
                | {"point": point, "true_influence": true, "estimate": estimate}
                | {"diverged": estimate is None, "residual": residual}
                | {"seconds": float(f"{seconds:.3g}"), "base_lr": trained.rows[0]["base_lr"]}
                for point, true, estimate, residual in zip(
                    *columns, numbers(residuals), strict=False
                )
            ]
        return Result(rows)

    def _scores(
        self, response: Response, training: Examples, removed: Examples
    ) -> tuple[Tensor, Tensor]:
        """The scores, and the residuals, which only `cg` has."""
        if self.setup.method.control is ConjugateGradients:
            settings = response.distance, response.damping, self.cg_tolerance, self.cg_iterations
            return classical_influence(response.anchor, training.inputs, removed, *settings)
        if self.setup.method.control is TrainingLoss:
            scores = response.losses(*removed)
        else:
            scores = response.solve(*removed).scores
        return scores, torch.full_like(scores, torch.nan)
