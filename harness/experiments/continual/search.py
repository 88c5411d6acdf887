"""The search for a method's strength, distance, rate and epochs, with one budget for all methods.

It sees validation data, and never a test set. Very short runs are ruled by how fast a task is
learned, and so favour too weak a penalty. They only screen the coarse grid. Any other trial can
win, and the method is then run exactly as in that trial. A search of the strength alone leaves the
method its schedule.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from statistics import fmean
from typing import Any, Literal, NamedTuple, Self

from fsdbench.estimators import FsdError, Unsupported
from fsdbench.estimators.distances import DISTANCES
from fsdbench.harness.engine.jobs import Checkpoint, Cost, Job, Result, Row, digest
from fsdbench.harness.experiments.continual.first_task import FirstTask
from fsdbench.harness.experiments.continual.setup import TUNED, ConfiguredMethod, ContinualSetup
from fsdbench.harness.learners.interface import Diverged, Learner
from fsdbench.harness.learners.penalized import Penalized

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
    """The short schedule has this share of each method's epochs, rounded up."""
    tasks: int | None = None
    screening_examples: int | None = None
    """Unless 0 or None, the first trials train on this many examples a task, and cannot win."""
    long_trials: int = 0
    """The last trials, which try the authors' settings and the full schedule."""
    distances: Sequence[str] = ("euclidean", "kl")
    """For an estimator that has not been given one."""
    only_strength: bool = False
    """Whether all trials have one schedule, the short one, and no temperature is tried."""

    @property
    def screenings(self) -> int:
        """As many as the grid has points, with two distances."""
        return 2 * len(self.strengths) if self.screening_examples else 0


class Point(NamedTuple):
    """A learner that has no distance to choose has None for it."""

    strength: float
    distance: str | None = None
    temperature: float | None = None
    lr: float | None = None
    """None, here and for the epochs: the profile's."""
    epochs: int | None = None
    authors: bool = False
    """Whether the other options are the authors', not the profile's."""

    @classmethod
    def of(cls, row: Row) -> Self:
        """Trials of earlier releases have no schedule of their own."""
        choice = row["strength"], row["penalty_distance"] or None, row["temperature"]
        return cls(*choice, row.get("lr"), row.get("epochs"), bool(row.get("authors")))

    @property
    def columns(self) -> Row:
        return dict(zip(("strength", "penalty_distance", *self._fields[2:]), self, strict=True))

    def configure(self, configured: ConfiguredMethod) -> ConfiguredMethod:
        """The method with this schedule. Its strength, distance and temperature are set apart."""
        if self.authors:
            if configured.authors is None:
                raise FsdError(
                    f"The authors' settings for {configured.method.label} are not known."
                )
            theirs = {k: v for k, v in configured.authors.options.items() if k not in TUNED}
            configured = dataclasses.replace(configured.authors, options=theirs)
        return configured.with_schedule(self.lr, self.epochs)

    def learner(self, configured: ConfiguredMethod) -> Learner:
        chosen = {name: getattr(self, name) for name in TUNED if getattr(self, name) is not None}
        return self.configure(configured).learner(**chosen)

    def shifted(self, name: Literal["strength", "lr"], decades: float) -> Self:
        """A rate that the profile gives need not be round, so each keeps to its own grid."""
        value = getattr(self, name)
        exponent = round(256 * math.log10(value)) / 256 if name == "strength" else math.log10(value)
        return self._replace(**{name: float(f"{10 ** (exponent + decades):.3g}")})  # type: ignore[arg-type]

    def is_near(self, other: "Point") -> bool:
        """Whether they differ only by the rounding of their rates."""
        same_rate = math.isclose(self.lr or 0, other.lr or 0, rel_tol=0.02)
        return same_rate and self._replace(lr=None) == other._replace(lr=None)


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
    strengths = [point.strength for point in map(Point.of, trials) if point[1:3] == best[1:3]]
    return Tuned(best, best.strength in (min(strengths), max(strengths)))


@dataclass(frozen=True, eq=False)
class Search(Job):
    """A row for each trial."""

    setup: ContinualSetup
    configured: ConfiguredMethod
    budget: Budget
    start: Result = field(default_factory=Result, compare=False)
    """During a trial: the state after task 1, if all trials share it."""
    progress: Checkpoint = field(default_factory=Checkpoint, compare=False)
    """During a trial: where it leaves its state after each task."""

    @classmethod
    def of(cls, setup: ContinualSetup, configured: ConfiguredMethod, budget: Budget) -> Self:
        shortened = dataclasses.replace(
            setup,
            seed=SEED,
            tasks=min(setup.scenario.tasks, budget.tasks or setup.data.tasks),
            validation_share=budget.validation_share,
        )
        if budget.only_strength:
            configured = configured.shortened(budget.epoch_share)
            budget = dataclasses.replace(budget, epoch_share=1.0)
        return cls(shortened, configured, budget)

    @property
    def title(self) -> str:
        return f"tuning of {self.configured.method.label} on {self.setup.data.name}"

    def needs(self) -> list[Job]:
        """Task 1, if the trials differ in nothing but their strength."""
        kinds = {(point.distance, point.temperature) for point in self._grid()}
        if not self.budget.only_strength or self.budget.screenings or len(kinds) > 1:
            return []
        chosen = dict(zip(TUNED[1:], kinds.pop(), strict=True))
        options = self.configured.options | {k: v for k, v in chosen.items() if v is not None}
        configured = dataclasses.replace(self.configured, options=options)
        return [first] if (first := FirstTask.for_any_strength(self.setup, configured)) else []

    def cost(self) -> Cost:
        budget, authors = self.budget, self.configured.authors
        screened = dataclasses.replace(self.setup, max_examples=budget.screening_examples)
        costs = [self.configured.cost(screened, budget.epoch_share)] * budget.screenings
        short = self.configured.cost(self.setup, budget.epoch_share, learned=len(self.needs()))
        costs += [short] * budget.trials
        long = [authors or self.configured] + [self.configured] * budget.trials
        long = long[: budget.long_trials]
        costs[budget.trials - len(long) :] = [method.cost(self.setup) for method in long]
        return costs[0]._replace(rows=sum(cost.rows for cost in costs))

    def run(self, *needed: Result) -> Result:
        return self.resume(Checkpoint(), *needed)

    def resume(self, checkpoint: Checkpoint, *needed: Result) -> Result:
        trials = list(checkpoint.read().rows)
        refusals: dict[str | None, Unsupported] = {}
        while len(trials) < self.budget.trials:
            screening = len(trials) < self.budget.screenings
            tried = [Point.of(trial) for trial in trials if trial["screening"] == screening]
            point = next(
                candidate
                for candidate in self._candidates(trials, refusals)
                if candidate.distance not in refusals and not any(map(candidate.is_near, tried))
            )
            progress = checkpoint.part(digest([point, screening])[:16])
            trial = dataclasses.replace(self, start=(*needed, self.start)[0], progress=progress)
            try:
                accuracy = trial._accuracy(point, screening)
            except Unsupported as refusal:  # Of this distance, perhaps. It costs no trial.
                refusals[point.distance] = refusal
                continue
            outcome = {"screening": screening, "diverged": accuracy is None, "accuracy": accuracy}
            where = {"trial": len(trials) + 1, "tasks": self.setup.scenario.tasks}
            trials.append(where | point.columns | outcome)
            checkpoint.write(Result(trials))
            progress.clear()
        best_of(trials)
        return Result(trials)

    def _candidates(
        self, trials: list[Row], refusals: dict[str | None, Unsupported]
    ) -> Iterator[Point]:
        """Points for the next trial, which takes the first that is new."""
        budget, done = self.budget, len(trials)
        screening, short_left = done < budget.screenings, budget.trials - budget.long_trials - done
        yield from self._grid() if screening or not budget.screenings else _finalists(trials)
        if not trials:
            raise next(iter(refusals.values()))
        if short_left <= 0:
            yield from self._long(trials)
        elif short_left <= _RUNNER_UP_TRIALS and not screening:
            yield from _around_the_runner_up(trials)
        best = best_of(trials).point
        if best.distance in refusals:
            raise refusals[best.distance]
        keeps_rate = screening or budget.only_strength or "lr" in self.configured.fixed
        yield from self._neighbours(best, rates=not keeps_rate)

    def _grid(self) -> Iterator[Point]:
        options: dict[str, Any] = self.configured.options
        if self.configured.method.is_learner:
            kinds: list[Any] = [(None, None)]
        elif "distance" in options:
            kinds = [(options["distance"], options.get("temperature", 1.0))]
        else:
            kinds = [(distance, 1.0) for distance in self.budget.distances]
        epochs = options["epochs"]
        if "epochs" not in self.configured.fixed:
            epochs = math.ceil(self.budget.epoch_share * epochs)
        schedule = (None, None) if self.budget.only_strength else (options["lr"], epochs)
        for (distance, temperature), strength in product(kinds, self.budget.strengths):
            yield Point(strength, distance, temperature, *schedule)

    def _long(self, trials: list[Row]) -> Iterator[Point]:
        """The authors' settings; the best short trial at full length, also with a lower rate."""
        if (authors := self.configured.authors) is not None:
            learner = authors.learner()
            yield point_of(learner, authors)._replace(
                lr=learner.lr, epochs=learner.epochs, authors=True
            )
        best = best_of(trials[: self.budget.trials - self.budget.long_trials] or trials).point
        longer = best._replace(epochs=self.configured.learner().epochs)
        if longer != best:
            yield longer
            if "lr" not in self.configured.fixed:
                yield longer.shifted("lr", -0.5)

    def _neighbours(self, best: Point, rates: bool) -> Iterator[Point]:
        """A decade of strength or half a decade of rate away, then half as far, and so on."""
        takes_logits = best.distance is not None and DISTANCES.find(best.distance).activation
        is_settled = self.budget.only_strength or "temperature" in self.configured.options
        for halvings in range(10):
            step = 0.5**halvings
            yield best.shifted("strength", step)
            if rates:
                yield best.shifted("lr", -step / 2)
            yield best.shifted("strength", -step)
            if rates:
                yield best.shifted("lr", step / 2)
            if not halvings and takes_logits and not is_settled:
                # A higher temperature weakens the penalty, which the strength makes up for.
                yield best.shifted("strength", 0.5)._replace(
                    temperature=2 * (best.temperature or 1)
                )
        raise FsdError(f"{self.budget.trials} trials are more than can be told apart.")

    def _accuracy(self, point: Point, screening: bool) -> float | None:
        examples = self.budget.screening_examples if screening else None
        setup = dataclasses.replace(self.setup, max_examples=examples)
        last, learner = setup.scenario.tasks, point.learner(self.configured)
        saved = self.progress.read()
        learned = saved.rows[0]["learned"] if saved.rows else int(bool(self.start.tensors))
        state = setup.placed(saved.tensors if saved.rows else self.start.tensors)
        stages = setup.stages(learner, state, learned, lambda learned: learned == last)
        del state, saved
        try:
            for state, final in stages:
                if final[0]["learned"] < last:
                    self.progress.write(Result(final, state))
        except Diverged:
            return None
        return fmean(row["accuracy"] for row in final)


def point_of(learner: Learner, configured: ConfiguredMethod) -> Point:
    """The point of a method whose strength is set already."""
    if configured.method.is_learner:
        return Point(learner.strength)
    assert isinstance(learner, Penalized)
    return Point(learner.strength, learner.distance, learner.temperature)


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
    leader = best_of(finished).point
    others = [trial for trial in finished if trial["penalty_distance"] != leader.distance]
    if others:
        point = best_of(others).point
        yield from (point._replace(lr=leader.lr).shifted("strength", side) for side in (1, -1))
