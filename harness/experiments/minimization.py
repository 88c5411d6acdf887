"""Minimization: the true FSD while task 2 is learned with an estimate as the penalty.

The loss is equation 2. An estimator that measures well can still be exploited by an optimizer,
which is what this experiment shows.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from fsdbench.estimators import FsdError, Summary, Unsupported
from fsdbench.estimators.basics.randomness import derive_seed
from fsdbench.harness.architectures import task_view
from fsdbench.harness.engine.jobs import FORWARD, Cost, Job, Result, Row
from fsdbench.harness.experiments.fidelity import NewInputs, runner_of, sampling, summary_of
from fsdbench.harness.planning.experiment import Entry, Experiment, Request, register_experiment
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.training.anchors import Anchor
from fsdbench.harness.training.loop import Training, score_name, score_on, train
from fsdbench.harness.training.truth import Truth

NO_PENALTY = Method("none", {}, keeps_examples=False)
_AIM = 0.97
"""A match aims this far towards the target, since a run that ends just below it would not count."""


@register_experiment("minimization")
@dataclass(frozen=True)
class Minimization(Training, Experiment):
    """How low the true FSD stays with each estimate as the penalty (Figure 3b)."""

    order = 2
    runs_first = True
    controls = (NewInputs,)

    samples: int
    """Rows per step, for estimators that sample or store examples."""
    strengths: list[float]
    """A grid of decades."""
    refinements: int
    """Rounds that try both sides of the best strength: half a decade away, then a quarter, ..."""
    checkpoints: int
    validation_share: float
    margin: float
    """The target is this many points below the accuracy reached with no penalty."""
    margin_share: float | None = None
    """If set, the margin is at most this share of what training gains over the anchor."""
    scores_task_1: bool = False
    """Whether each checkpoint is scored on task 1's test split too."""
    matches: int = 0
    """Further runs that aim to end just above the target, so that methods meet at one score."""
    augment: bool = False
    """For photographs: whether every method that can shift and flip its images does so."""

    def plan(self, request: Request, seed: int) -> Iterator[Entry]:
        """The methods, beside two references: no penalty, and the true FSD as the penalty."""
        unpenalized = Unpenalized(request.anchor(seed), request.distance, self)
        yield Entry(NO_PENALTY, unpenalized)
        methods = {method.label: method for method in request.methods}
        methods.setdefault("exact", Method.from_spec("exact"))
        for method in methods.values():
            method = sampling(method.augmented() if self.augment else method, self.samples)
            yield Entry(method, Sweep(unpenalized, method))


@dataclass(frozen=True, eq=False)
class Unpenalized(Job):
    """Task 2 with no penalty, which sets the target accuracy."""

    anchor: Anchor
    distance: str
    settings: Minimization

    @property
    def title(self) -> str:
        return f"task 2 with no penalty, seed {self.anchor.seed}"

    def needs(self) -> list[Job]:
        return [self.anchor]

    def cost(self) -> Cost:
        truths = self.settings.checkpoints * FORWARD * self.anchor.size(1)
        return self.anchor.cost_of(self.settings.rows(self.anchor.size(2)) + truths)

    def run(self, *needed: Result) -> Result:
        task = _SecondTask(self, needed[0])
        rows = task.learn(None, 0.0)
        if rows[-1]["diverged"]:
            raise FsdError("Training diverged.")
        reached, margin = rows[-1]["accuracy"], self.settings.margin
        if self.settings.margin_share is not None:
            start = task.anchors_accuracy()
            if reached <= start:
                raise Unsupported(
                    f"Training on task 2 gains nothing: its {score_name(self.anchor.data)} "
                    f"goes from {start:.1f}% to {reached:.1f}%. So there is no trade-off to score."
                )
            margin = min(margin, self.settings.margin_share * (reached - start))
        # Rounded, so that an accuracy of exactly the target is not lost to the subtraction.
        target = round(reached - margin, 9)
        return Result([{**row, "target_accuracy": target} for row in rows])


@dataclass(frozen=True, eq=False)
class Sweep(Job):
    """Task 2 under one estimator's penalty, at every strength."""

    unpenalized: Unpenalized
    method: Method

    @property
    def title(self) -> str:
        return f"minimization of {self.method.label}, seed {self.unpenalized.anchor.seed}"

    def needs(self) -> list[Job]:
        return [self.unpenalized.anchor, self.unpenalized]

    def cost(self) -> Cost:
        anchor, settings = self.unpenalized.anchor, self.unpenalized.settings
        steps = settings.rows(anchor.size(2)) / settings.batch_size
        method = runner_of(self.method)
        run = self.unpenalized.cost().rows + steps * method.call_cost()
        runs = len(settings.strengths) + 2 * settings.refinements + settings.matches
        return anchor.cost_of(method.fit_cost(anchor.size(1)) + runs * run)

    def run(self, *needed: Result) -> Result:
        anchor, settings = self.unpenalized.anchor, self.unpenalized.settings
        task, target = (
            _SecondTask(self.unpenalized, needed[0]),
            needed[1].rows[0]["target_accuracy"],
        )
        network = anchor.network(needed[0])
        summary = summary_of(self.method, anchor, network, self.unpenalized.distance)
        rows = [row for strength in settings.strengths for row in task.learn(summary, strength)]
        if all(row["diverged"] for row in rows):
            raise FsdError("Training diverged at every strength. Is the gradient finite?")
        for round_ in range(1, settings.refinements + 1):
            best, spacing = _best_strength(rows, target), 10 ** (0.5**round_)
            sides = {float(f"{side:.3g}") for side in (best / spacing, best * spacing)}
            for strength in sides - {row["strength"] for row in rows}:
                rows += task.learn(summary, strength)
        for _ in range(settings.matches):
            if (matched := matching_strength(rows, target)) is not None:
                rows += task.learn(summary, matched)
        rows.sort(key=lambda row: (row["strength"], row["steps"]))
        return Result([{**row, "target_accuracy": target} for row in rows])


def _best_strength(rows: list[Row], target: float) -> float:
    """That of the lowest true FSD at the target; where none reaches it, of the best accuracy."""
    best = min(
        (row for row in rows if not row["diverged"]),
        key=lambda row: (max(target - row["accuracy"], 0), row["true_fsd"]),
    )
    return float(best["strength"])


def matching_strength(rows: list[Row], target: float) -> float | None:
    """Where a run should end at the target, by interpolation in the strength's logarithm.

    If all runs ended on one side of it, a decade beyond them. None once it has been tried.
    """
    ends = {row["strength"]: row["accuracy"] for row in rows}  # A run's last row stays.
    enough = [s for s, score in ends.items() if score is not None and score >= target]
    if not enough:
        return float(min(ends) / 10)
    weak = max(enough)
    strong = min((s for s in ends if s > weak), default=None)
    if strong is None:
        return float(10 * weak)
    share = 0.5
    if ends[strong] is not None:
        share = _AIM * (ends[weak] - target) / (ends[weak] - ends[strong])
    strength = float(f"{weak * (strong / weak) ** share:.3g}")
    return None if strength in ends else strength


class _SecondTask:
    """Task 2's data. Points are chosen on a validation split; the test set is only reported."""

    def __init__(self, job: Unpenalized, trained: Result) -> None:
        self._anchor, self._settings, self._trained = job.anchor, job.settings, trained
        self._truth = Truth(job.anchor.network(trained), job.anchor.examples(1), job.distance)
        examples, share = job.anchor.examples(2), job.settings.validation_share
        self._training, self._validation = job.anchor.set_aside(examples, share)
        self._test = job.anchor.examples(2, "test")

    def anchors_accuracy(self) -> float:
        data = self._anchor.data
        untrained = task_view(self._anchor.network(self._trained), data, 2)
        return score_on(untrained, self._validation, data)

    def learn(self, summary: Summary | None, strength: float) -> list[Row]:
        """A row per checkpoint. Every run sees the same batches and starts from the same draw."""
        settings, model = self._settings, self._anchor.network(self._trained)
        learner, data = task_view(model, self._anchor.data, 2), self._anchor.data
        steps, count = settings.steps(self._training), settings.checkpoints
        rows: list[Row] = []
        for step in train(
            learner,
            self._training,
            lr=settings.lr,
            batch_size=settings.batch_size,
            stops={math.ceil(steps * k / count) for k in range(1, count + 1)},
            seed=derive_seed(self._anchor.seed, "task 2"),
            penalty=None if summary is None else _penalty(summary, strength, model),
            loss=data.loss,
            keep_buffers=True,
        ):
            row: Row = {"strength": strength, "steps": step}
            measured = {
                "true_fsd": self._truth(model),
                "accuracy": score_on(learner, self._validation, data),
                "test_accuracy": score_on(learner, self._test, data),
            }
            if settings.scores_task_1:
                measured["old_accuracy"] = score_on(model, self._anchor.examples(1, "test"), data)
            if not all(map(math.isfinite, measured.values())):
                return [*rows, {**row, **dict.fromkeys(measured), "diverged": True}]
            rows.append({**row, **measured, "diverged": False})
        return rows


def _penalty(summary: Summary, strength: float, model: nn.Module) -> Callable[[nn.Module], Tensor]:
    """The estimate for `model`: task 1's view, whose parameters the learner shares."""
    draws = itertools.count()

    def penalty(learner: nn.Module) -> Tensor:
        value = summary(model, draw=next(draws))
        if not value.requires_grad:
            raise FsdError("The estimate has no gradient, so it cannot serve as a penalty.")
        return strength * value

    return penalty
