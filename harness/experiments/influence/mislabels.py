"""Mislabels: how soon a ranking by self-influence turns up corrupted labels (Figure 6).

Every training example is scored by the first-order limit of equation 12, which takes a few
optimizations in all. Some examples are then removed one by one, as a check on that limit.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.randomness import derive_seed
from fsdbench.estimators.influence.response import Response
from fsdbench.harness.engine.jobs import Cost, Job, Result, Row
from fsdbench.harness.experiments.influence.setup import (
    Division,
    InfluenceExperiment,
    InfluenceSetup,
    NoFsd,
    Pbrf,
    RandomOrder,
    TrainingLoss,
    gets,
    numbers,
)
from fsdbench.harness.planning.experiment import Entry, Request, register_experiment

CHECKS = "mislabel_checks"


@register_experiment("mislabels")
@dataclass(frozen=True)
class Mislabels(InfluenceExperiment):
    """How soon a ranking by self-influence finds corrupted labels (Figure 6)."""

    order = 9
    controls = (Pbrf, NoFsd, TrainingLoss, RandomOrder)
    references = (TrainingLoss, RandomOrder)

    chains: int
    checks: int
    """Examples that get the full optimization too. Half of them have a corrupted label."""
    seeds: int
    """How many of the profile's seeds are run."""

    def plan(self, request: Request, seed: int) -> Iterator[Entry]:
        if (data := request.data).loss != "cross-entropy":
            raise FsdError(f"mislabels needs classes, but {data.name} has the {data.loss} loss.")
        if not gets(request, seed, self.seeds):
            return
        for setup in self.setups(request, seed):
            job = Ranking(setup, self.chains, self.checks)
            further = (CHECKS,) if setup.optimizes else ()
            yield Entry(setup.method, job, distance=setup.base.distance, further_tables=further)


@dataclass(frozen=True, eq=False)
class Ranking(Job):
    """A row for each corrupted example, with its place among all; and the checks' rows."""

    setup: InfluenceSetup
    chains: int
    checks: int

    @property
    def title(self) -> str:
        return f"mislabels of {self.setup}"

    def needs(self) -> list[Job]:
        return [self.setup.base]

    def cost(self) -> Cost:
        return self.setup.cost(self.chains + self.checks)

    def run(self, *needed: Result) -> Result:
        division = self.setup.base.division()
        response = self.setup.response(needed[0], division.training)
        scores = self._scores(response, division)
        common = {
            "table": "mislabels",
            "method": self.setup.method.name,
            "examples": len(scores),
            "chains": self.chains if self.setup.optimizes else None,
            "steps": response.steps if self.setup.optimizes else None,
            "diverged": bool(scores.isnan().any()),
        }
        if common["diverged"]:
            return Result([common | {"point": None, "rank": None}])
        # The examples are in random order, so a stable sort breaks ties at random.
        order = scores.argsort(descending=True, stable=True)
        rows = [
            common | {"point": int(division.rows[order[place]]), "rank": place + 1}
            for place in division.corrupted[order].nonzero().flatten().tolist()
        ]
        checks = self._checks(response, division, scores) if self.setup.optimizes else ()
        return Result([*rows, *checks])

    def _scores(self, response: Response, division: Division) -> Tensor:
        seed = derive_seed(self.setup.base.anchor.seed, "mislabels")
        if self.setup.method.control is RandomOrder:
            generator = torch.Generator().manual_seed(seed)
            return torch.rand(response.count, generator=generator, dtype=torch.float64)
        if self.setup.method.control is TrainingLoss:
            return response.losses(*division.training).cpu()
        return response.first_order(*division.training, self.chains, seed).scores

    def _checks(self, response: Response, division: Division, scores: Tensor) -> Iterator[Row]:
        kinds = (division.corrupted, ~division.corrupted)
        chosen = torch.cat([kind.nonzero().flatten()[: self.checks // 2] for kind in kinds])
        solved = response.solve(*division.training.select(chosen)).scores
        columns = chosen.tolist(), numbers(scores[chosen]), numbers(solved)
        for index, first_order, full in zip(*columns, strict=True):
            yield {
                "table": CHECKS,
                "point": int(division.rows[index]),
                "corrupted": bool(division.corrupted[index]),
                "first_order": first_order,
                "full": full,
            }
