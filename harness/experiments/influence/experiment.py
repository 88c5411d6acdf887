"""Influence: each method's self-influence scores against those of the PBRF (Table 4)."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fsdbench.datasets import Examples
from fsdbench.estimators.influence.response import Response
from fsdbench.harness.engine.jobs import Job, Result, Row
from fsdbench.harness.engine.meters import work_clock
from fsdbench.harness.experiments.influence import setup as removals
from fsdbench.harness.experiments.influence.conjugate import classical_influence
from fsdbench.harness.experiments.influence.setup import Removal, gets, is_main, numbers
from fsdbench.harness.planning.experiment import Entry
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.runs.run import Request


@dataclass(frozen=True)
class Settings(removals.Settings):
    points: int
    dampings: list[float]
    """Tried beside the schedule's own, by the main methods."""
    sweep_seeds: int
    """How many of the profile's seeds get those."""
    cg_tolerance: float
    cg_iterations: int


def plan_request(settings: Settings, request: Request, seed: int) -> Iterator[Entry]:
    for removal in removals.removals(
        settings, request, seed, "influence", ("pbrf", "none", "loss")
    ):
        method, dampings = removal.method, [removal.schedule.damping]
        if is_main(settings, request, method) and gets(request, seed, settings.sweep_seeds):
            dampings += settings.dampings
        exact = dataclasses.replace(removal, method=Method.control("pbrf"))
        truths = tuple(GroundTruth(exact, settings.points, damping) for damping in dampings)
        job = Scores(removal, truths, settings.cg_tolerance, settings.cg_iterations)
        yield Entry(method, job, distance=removal.base.distance)


@dataclass(frozen=True, eq=False)
class GroundTruth(Job):
    removal: Removal
    points: int
    damping: float

    @property
    def title(self) -> str:
        return f"the truth at damping {self.damping:g}: {self.removal}"

    def needs(self) -> list[Job]:
        return [self.removal.base]

    def run(self, *needed: Result) -> Result:
        training = self.removal.base.division().training
        response = self.removal.response(needed[0], training, "truth")
        found = dataclasses.replace(response, damping=self.damping).solve(*self.removed(training))
        return Result(tensors={"scores": found.scores})

    def removed(self, training: Examples) -> Examples:
        """The training set is in random order."""
        return Examples(training.inputs[: self.points], training.labels[: self.points])


@dataclass(frozen=True, eq=False)
class Scores(Job):
    """A row for each damping and removed point."""

    removal: Removal
    truths: tuple[GroundTruth, ...]
    cg_tolerance: float
    cg_iterations: int

    @property
    def title(self) -> str:
        return f"influence of {self.removal}"

    def needs(self) -> list[Job]:
        return [self.removal.base, *self.truths]

    def run(self, *needed: Result) -> Result:
        trained, *solved = needed
        division, rows = self.removal.base.division(), []
        response = self.removal.response(trained, division.training)
        for truth, result in zip(self.truths, solved, strict=True):
            removed = truth.removed(division.training)
            own = dataclasses.replace(response, damping=truth.damping)
            start = work_clock(removed.inputs.device)
            scores, residuals = self._scores(own, division.training, removed)
            seconds = (work_clock(removed.inputs.device) - start) / len(scores)
            common: Row = {"method": self.removal.method.name, "damping": truth.damping}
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
        """And the residuals, which only `cg` has."""
        if self.removal.is_control("cg"):
            settings = response.distance, response.damping, self.cg_tolerance, self.cg_iterations
            return classical_influence(response.anchor, training.inputs, removed, *settings)
        if self.removal.is_control("loss"):
            scores = response.losses(*removed)
        else:
            scores = response.solve(*removed).scores
        return scores, torch.full_like(scores, torch.nan)
