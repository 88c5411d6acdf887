"""The search for a method's strength and distance, with the same budget for every method.

It sees shortened runs on validation data, and never a test set. Very short runs are ruled by how
fast a task is learned, and so favour too weak a penalty. They only screen the coarse grid; the
choice is made among longer ones.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count
from statistics import fmean
from typing import Any, NamedTuple, Self

from fsdbench.estimators import FsdError, Unsupported
from fsdbench.estimators.distances import DISTANCES
from fsdbench.harness.engine.costs import Cost
from fsdbench.harness.engine.jobs import Checkpoint, Job, Result, Row
from fsdbench.harness.experiments.continual.methods import ConfiguredMethod
from fsdbench.harness.experiments.continual.setup import ContinualSetup
from fsdbench.harness.learners.interface import Diverged

SEED = 42

# In points of accuracy.
_SCREENING_SLACK = 0.5
_RUNNER_UP_TRIALS = 2


@dataclass(frozen=True)
class Budget:
    trials: int
    strengths: list[float]
    """The coarse grid, which is tried with each distance before the best point's neighbours."""
    validation_share: float
    epoch_share: float
    """Of each method's epochs, rounded up."""
    tasks: int | None = None
    screening_examples: int | None = None
    """If set, the first trials train on this many examples a task, and cannot win."""

    @property
    def screenings(self) -> int:
        """As many as the grid has points, with two distances."""
        return 0 if self.screening_examples is None else 2 * len(self.strengths)


class Point(NamedTuple):
    """A learner that has no distance to choose has None for it."""

    strength: float
    distance: str | None = None
    temperature: float | None = None

    @classmethod
    def of(cls, row: Row) -> Self:
        return cls(row["strength"], row["penalty_distance"] or None, row["temperature"])

    @property
    def columns(self) -> Row:
        return dict(zip(("strength", "penalty_distance", "temperature"), self, strict=True))

    @property
    def options(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}


class Tuned(NamedTuple):
    point: Point
    at_edge: bool = False
    """Whether no weaker strength was tried with its distance, or no stronger one."""


def best_of(trials: Sequence[Row]) -> Tuned:
    """The highest accuracy, past the screening once it is over; the earliest among equals."""
    finished = [trial for trial in trials if not trial["diverged"]]
    finished = [trial for trial in finished if not trial["screening"]] or finished
    if not finished:
        raise FsdError("Training diverged at every strength. Is the gradient finite?")
    best = Point.of(max(finished, key=lambda trial: trial["accuracy"]))
    strengths = [point.strength for point in map(Point.of, trials) if point[1:] == best[1:]]
    return Tuned(best, best.strength in (min(strengths), max(strengths)))


@dataclass(frozen=True, eq=False)
class Search(Job):
    """A row for each trial."""

    setup: ContinualSetup
    configured: ConfiguredMethod
    budget: Budget

    @classmethod
    def of(cls, setup: ContinualSetup, configured: ConfiguredMethod, budget: Budget) -> Self:
        shortened = dataclasses.replace(
            setup,
            seed=SEED,
            tasks=min(setup.scenario.tasks, budget.tasks or setup.data.tasks),
            validation_share=budget.validation_share,
        )
        return cls(shortened, configured, budget)

    @property
    def title(self) -> str:
        return f"tuning of {self.configured.method.label} on {self.setup.data.name}"

    def cost(self) -> Cost:
        budget = self.budget
        screened = dataclasses.replace(self.setup, max_examples=budget.screening_examples)
        short, full = (self.configured.cost(s, budget.epoch_share) for s in (screened, self.setup))
        rows = budget.screenings * short.rows + (budget.trials - budget.screenings) * full.rows
        return full._replace(rows=rows)

    def run(self, *needed: Result) -> Result:
        return self.resume(Checkpoint())

    def resume(self, checkpoint: Checkpoint, *needed: Result) -> Result:
        trials = list(checkpoint.read().rows)
        refusals: dict[str | None, Unsupported] = {}
        while len(trials) < self.budget.trials:
            screening = len(trials) < self.budget.screenings
            tried = {Point.of(trial) for trial in trials if trial["screening"] == screening}
            first = self._grid() if screening or not self.budget.screenings else _finalists(trials)
            is_late = len(trials) >= self.budget.trials - _RUNNER_UP_TRIALS
            second = _around_the_runner_up(trials) if is_late and not screening else ()
            candidates = chain(first, second, self._neighbours(trials, refusals))
            point = next(p for p in candidates if p not in tried and p.distance not in refusals)
            try:
                accuracy = self._accuracy(point, screening)
            except Unsupported as refusal:  # Of this distance, perhaps. It costs no trial.
                refusals[point.distance] = refusal
                continue
            outcome = {"screening": screening, "diverged": accuracy is None, "accuracy": accuracy}
            trials.append({"trial": len(trials) + 1, **point.columns, **outcome})
            checkpoint.write(Result(trials))
        best_of(trials)
        return Result(trials)

    def _grid(self) -> Iterator[Point]:
        options = self.configured.options
        if self.configured.method.is_learner:
            kinds: list[Any] = [(None, None)]
        elif "distance" in options:
            kinds = [(options["distance"], options.get("temperature", 1.0))]
        else:
            kinds = [("euclidean", 1.0), ("kl", 1.0)]
        return (Point(strength, *kind) for kind in kinds for strength in self.budget.strengths)

    def _neighbours(
        self, trials: list[Row], refusals: dict[str | None, Unsupported]
    ) -> Iterator[Point]:
        """Of the best so far: a decade to each side, another temperature, half a decade, ..."""
        if not trials:
            raise next(iter(refusals.values()))
        best = best_of(trials).point
        if best.distance in refusals:
            raise refusals[best.distance]
        takes_logits = best.distance is not None and DISTANCES.find(best.distance).activation
        for halvings in count():
            for sign in (1, -1):
                yield best._replace(strength=_shifted(best.strength, sign * 0.5**halvings))
            if not halvings and takes_logits and "temperature" not in self.configured.options:
                # A higher temperature weakens the penalty, which the strength makes up for.
                yield Point(
                    _shifted(best.strength, 0.5), best.distance, 2 * (best.temperature or 1)
                )
            if halvings > 8:
                raise FsdError(f"{self.budget.trials} trials are more than can be told apart.")

    def _accuracy(self, point: Point, screening: bool) -> float | None:
        share, full = self.budget.epoch_share, self.configured.learner()
        learner = self.configured.learner(
            **point.options,
            epochs=math.ceil(share * full.epochs),
            least_steps=math.ceil(share * full.least_steps),
        )
        examples = self.budget.screening_examples if screening else None
        setup = dataclasses.replace(self.setup, max_examples=examples)
        last = setup.scenario.tasks
        try:
            for _, rows in setup.stages(learner, tested=lambda learned: learned == last):
                final = rows
        except Diverged:
            return None
        return fmean(row["accuracy"] for row in final)


def _finalists(trials: list[Row]) -> Iterator[Point]:
    """For each distance, the strongest penalty that did about as well as any in the screening."""
    screened = [trial for trial in trials if trial["screening"] and not trial["diverged"]]
    for distance in dict.fromkeys(trial["penalty_distance"] for trial in screened):
        same = [trial for trial in screened if trial["penalty_distance"] == distance]
        threshold = max(trial["accuracy"] for trial in same) - _SCREENING_SLACK
        yield max(Point.of(trial) for trial in same if trial["accuracy"] >= threshold)


def _around_the_runner_up(trials: list[Row]) -> Iterator[Point]:
    """The other distance may be behind only because its peak lies between grid points."""
    finished = [trial for trial in trials if not trial["diverged"]]
    if not finished:
        return
    leading = best_of(finished).point.distance
    if others := [trial for trial in finished if trial["penalty_distance"] != leading]:
        point = best_of(others).point
        yield from (point._replace(strength=_shifted(point.strength, side)) for side in (1, -1))


def _shifted(strength: float, decades: float) -> float:
    """To three digits. Points reached along different paths come out the same."""
    exponent = round(256 * math.log10(strength)) / 256 + decades
    return float(f"{10**exponent:.3g}")
