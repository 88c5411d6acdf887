"""How long a job will take, roughly, without running it.

A job's work is counted in rows that go through a plain training step of its network, and that step
is timed here. The weights below were fitted to the standard profile's runs on a CPU.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from fsdbench.datasets import TaskSequence
from fsdbench.estimators.basics.randomness import private_randomness
from fsdbench.estimators.networks.handling import placement
from fsdbench.harness.architectures import Architecture
from fsdbench.harness.engine.jobs import Job
from fsdbench.harness.engine.meters import best_seconds
from fsdbench.harness.experiments import (
    ablation,
    cost,
    fidelity,
    frontier,
    linearization,
    minimization,
)
from fsdbench.harness.experiments.continual.jobs import ContinualJob
from fsdbench.harness.experiments.continual.methods import ConfiguredMethod
from fsdbench.harness.experiments.continual.search import Search
from fsdbench.harness.experiments.continual.setup import ContinualSetup
from fsdbench.harness.experiments.influence import experiment as influence
from fsdbench.harness.experiments.influence import mislabels
from fsdbench.harness.experiments.influence.base_networks import BaseNetwork
from fsdbench.harness.experiments.influence.setup import Removal
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.training.anchors import Anchor

_ROWS = 128
_FORWARD = 0.25
_OVERHEAD = 1.5
"""Of gathering batches, checking and testing."""

# For each old task that a step visits, in plain steps of 128 rows. Other penalties share one pass.
_A_VISIT = {"weights": 0.3, "ewc": 0.4, "kfac": 2, "ntk": 1.5}
_A_VISIT |= {"bgln-d": 1.7, "bgln-d-var": 1, "bgln-d-cw": 5}
# A learner's step, and what each old task adds to it.
_LEARNERS: dict[str, tuple[float, float]] = {"finetune": (1, 0), "joint": (1, 0)}
_LEARNERS |= {"online-ewc": (1.4, 0), "si": (2, 0)}
_LEARNERS |= {"osla": (1, 2), "vcl": (4, 0), "vcl-coreset": (5, 0), "frcl": (2, 0.5)}
_LEARNERS |= {"fromp": (1.3, 0.6), "s-fsvi": (5, 0.5), "var-gp": (10, 10)}
# Passes over the data that a fit is worth.
_FITS = {"mixture": 8, "ewc": 2, "kfac": 3, "bgln-s-cw": 4, "bgln-d-cw": 4}


@dataclass(frozen=True)
class _Scale:
    seconds: float
    """For one row of a plain step."""
    rows: list[int]
    """Of each task."""


class Forecast:
    def __init__(self, device: str) -> None:
        self._device = device
        self._scales: dict[tuple[str, str], _Scale] = {}

    def seconds(self, job: Job) -> float:
        """On one core, or on the GPU. NaN for a kind of job that is not known here."""
        if isinstance(job, frontier.Point):
            return 0
        if isinstance(job, Search | ContinualJob):
            scale = self._scale(job.course.data, job.course.architecture)
            return scale.seconds * _OVERHEAD * _learning(job, scale.rows)
        if (anchor := _anchor_of(job)) is None:
            return math.nan
        assert anchor.architecture is not None
        scale = self._scale(anchor.data, anchor.architecture)
        return scale.seconds * _OVERHEAD * _rows(job, scale.rows)

    def _scale(self, data: TaskSequence, architecture: Architecture) -> _Scale:
        key = data.name, architecture.name
        if key not in self._scales:
            first = data.examples(1, "train").inputs
            later = len(data.examples(min(2, data.tasks), "train").inputs)
            network = architecture.new(data, 0).to(self._device)
            inputs = first[torch.arange(_ROWS) % len(first)].to(self._device)
            if inputs.is_floating_point():
                inputs = inputs.to(placement(network)[0])
            seconds = _step_seconds(network, inputs, self._device) / _ROWS
            self._scales[key] = _Scale(seconds, [len(first), *[later] * max(1, data.tasks - 1)])
        return self._scales[key]


def _step_seconds(network: torch.nn.Module, inputs: torch.Tensor, device: str) -> float:
    optimizer = torch.optim.Adam(network.parameters(), 0, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        outputs = network(inputs)
        tensors = outputs.values() if isinstance(outputs, dict) else outputs
        (outputs if isinstance(outputs, torch.Tensor) else next(iter(tensors))).sum().backward()
        optimizer.step()

    with threadpool_limits(1), private_randomness(0, inputs.device):
        return best_seconds([step], 1, 6, device)[0]


def _anchor_of(job: Any) -> Anchor | None:
    if isinstance(job, Anchor | None):
        return job
    holders = ("anchor", "subject", "free", "departure", "removal", "base")
    return _anchor_of(next((getattr(job, name) for name in holders if hasattr(job, name)), None))


def _rows(job: Job, sizes: list[int]) -> float:
    old, new = sizes[:2]
    match job:
        case Anchor():
            return 0 if job.weights else _trained(job.training, old)
        case fidelity.FinetuneRun():
            return max(job.steps) * job.batch_size + len(job.steps) * _FORWARD * old
        case fidelity.Estimates() | ablation.Cell():
            method = job.method if isinstance(job, fidelity.Estimates) else job.input_source
            each = _FORWARD * _call(method, old if method.name == "exact" else _ROWS)
            return _fit(method, old) + each * sum(len(run.steps) for run in job.runs)
        case minimization.Unpenalized():
            return _trained(job.settings, new) + job.settings.checkpoints * _FORWARD * old
        case minimization.Sweep():
            settings = job.free.settings
            penalties = _trained(settings, new) / settings.batch_size * _call(job.method)
            runs = len(settings.strengths) + 2 * settings.refinements
            return _fit(job.method, old) + runs * (_rows(job.free, sizes) + penalties)
        case cost.Costs():
            calls = 100 * (3 + job.settings.call_repeats)
            return (1 + job.settings.fit_repeats) * _fit(job.method, old) + calls * _call(
                job.method
            )
        case frontier.MeasuringTime():
            return _fit(job.method, old) + 6 * _call(job.method)
        case linearization.LayerErrors():
            return 10 * job.examples * len(job.steps)
        case BaseNetwork():
            return len(job.recipe.rates) * job.recipe.epochs * _kept(job, old)
        case influence.GroundTruth():
            return job.points * _response(job.removal, old)
        case influence.Scores():
            return len(job.truths) * job.truths[0].points * _response(job.removal, old)
        case mislabels.Ranking():
            return (job.chains + job.checks) * _response(job.removal, old)
    return math.nan


def _trained(training: Any, rows: int) -> float:
    return float(max(training.epochs * rows, training.least_steps * training.batch_size))


def _fit(method: Method, rows: int) -> float:
    return _FITS.get(method.name, 1) * rows


def _call(method: Method, otherwise: int = _ROWS) -> float:
    """A value with its gradient. Drawing samples costs more, the less they are used again."""
    if "samples" not in method.options:
        return _ROWS * _A_VISIT.get(method.name, 1)
    samples, reuse = (method.options.get(name) for name in ("samples", "reuse"))
    drawing = 1.5 / reuse if isinstance(reuse, int) else 0
    rows = samples if isinstance(samples, int) else otherwise
    return rows * (_A_VISIT.get(method.name, 1) + drawing)


def _kept(base: BaseNetwork, rows: int) -> int:
    return min(rows, base.recipe.most_examples or rows)


def _response(removal: Removal, rows: int) -> float:
    """For one removed point, among many that are solved together."""
    if removal.is_control("loss") or removal.is_control("random"):
        return 0
    return 0.8 * removal.schedule.epochs * _kept(removal.base, rows)


def _learning(job: Search | ContinualJob, sizes: list[int]) -> float:
    if isinstance(job, ContinualJob):
        return _course(job.course, job.entrant, sizes)
    budget = job.budget
    screened = [min(size, budget.screening_examples or size) for size in sizes]
    short, full = (
        _course(job.course, job.entrant, own, budget.epoch_share) for own in (screened, sizes)
    )
    return budget.screenings * short + (budget.trials - budget.screenings) * full


def _course(
    course: ContinualSetup, entrant: ConfiguredMethod, sizes: list[int], epoch_share: float = 1
) -> float:
    method, options, total = entrant.method, dict[str, Any](entrant.options), 0.0
    for old, rows in enumerate(sizes[: course.scenario.tasks]):
        epochs, batch = math.ceil(epoch_share * options["epochs"]), options["batch_size"]
        trained = max(epochs * rows, options["least_steps"] * batch)
        if method.is_learner:
            own, each = _LEARNERS[method.name]
            draws = (1 + options.get("samples", 1)) / 2
            total += trained * (own * draws + each * old)
        else:
            visits = min(old, options["visits"] or old)
            if "samples" in method.options:
                visits = min(old, 1)
            total += trained * (1 + visits * _call(method) / batch) + _fit(method, rows)
    return total
