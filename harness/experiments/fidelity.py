"""Fidelity: each estimate against the true FSD, for many pairs of networks (Section 5.2).

The second network of a pair is the anchor fine-tuned, adapted, quantized or pruned. On text and
photographs, the control `new-inputs` shows whether the old data is needed at all. One fit of a
random estimator can be lucky, so it gets several.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fsdbench.estimators import FsdError, Summary, Unsupported, fit
from fsdbench.estimators.basics.randomness import derive_seed, private_randomness
from fsdbench.estimators.coreset import Exact
from fsdbench.harness.architectures import task_view
from fsdbench.harness.engine.jobs import FORWARD, Cost, Job, Result, Row
from fsdbench.harness.planning.experiment import Entry, Experiment, Request, register_experiment
from fsdbench.harness.planning.methods import Control, Method
from fsdbench.harness.planning.profiles import Profile
from fsdbench.harness.training import compression
from fsdbench.harness.training.anchors import Anchor, distinct_state
from fsdbench.harness.training.loop import train
from fsdbench.harness.training.truth import Truth

_CHEAP_FIT = 1.5
"""A fit with its estimates is cheap up to so many epochs of plain training."""


class NewInputs(Control):
    """Both real networks on task 2's inputs, as in "Learning without Forgetting"."""

    name = "new-inputs"


def sampling(method: Method, samples: int) -> Method:
    """The method with that many rows a call. The control has no such option of its own."""
    if method.control is NewInputs:
        return dataclasses.replace(method, options={"samples": samples})
    return method.with_samples(samples)


def runner_of(method: Method) -> Method:
    """The estimator that does its work."""
    if method.name != NewInputs.name:
        return method
    return Method.from_spec(f"exact[samples={method.options['samples']}]")


def summary_of(
    method: Method, anchor: Anchor, network: nn.Module, distance: str, number: int = 0
) -> Summary:
    """The fit of that number. The first has the anchor's seed, in every experiment."""
    examples = anchor.examples(2 if method.name == NewInputs.name else 1)
    seed = derive_seed(anchor.seed, "fit", number) if number else anchor.seed
    return runner_of(method).fit(network, anchor.summarized(examples), distance, seed)


@dataclass(frozen=True, eq=False)
class PairRun(Job):
    """Changes the anchor in turn, and keeps the weights and the true FSD after each change."""

    anchor: Anchor
    distance: str

    @property
    def count(self) -> int:
        raise NotImplementedError

    def changes(self, model: nn.Module) -> Iterator[Row]:
        """Changes `model` in place, and yields the columns that describe each change."""
        raise NotImplementedError

    def needs(self) -> list[Job]:
        return [self.anchor]

    def cost(self) -> Cost:
        return self.anchor.cost_of(self.count * FORWARD * self.anchor.size(1))

    def run(self, *needed: Result) -> Result:
        model, result = self.anchor.network(needed[0]), Result()
        truth = Truth(model, self.anchor.examples(1), self.distance)
        for number, row in enumerate(self.changes(model)):
            true_fsd, error = truth.with_error(model)
            if not math.isfinite(true_fsd):
                raise FsdError(f"Training diverged within {row['steps']} steps.")
            result.rows.append(row | {"true_fsd": true_fsd, "true_error": error})
            state = distinct_state(model).items()
            result.tensors.update({f"{number}/{name}": tensor.clone() for name, tensor in state})
        return result


@dataclass(frozen=True, eq=False)
class FinetuneRun(PairRun):
    """One training run on a later task, with a pair at each stop."""

    task: int
    lr: float
    steps: list[int]
    batch_size: int
    rank: int = 0
    """LoRA's rank. 0: all weights are trained."""

    @property
    def title(self) -> str:
        kind = "LoRA pairs" if self.rank else "pairs"
        return f"the {kind} of task {self.task}, lr {self.lr:g}, seed {self.anchor.seed}"

    @property
    def count(self) -> int:
        return len(self.steps)

    def cost(self) -> Cost:
        return self.anchor.cost_of(max(self.steps) * self.batch_size + super().cost().rows)

    def changes(self, model: nn.Module) -> Iterator[Row]:
        seed = derive_seed(self.anchor.seed, "departure", self.task, repr(self.lr))
        with private_randomness(seed):
            trained = compression.with_lora(model, self.rank) if self.rank else model
        family = {"family": "lora" if self.rank else "finetuned", "level": float(self.rank)}
        for step in train(
            task_view(trained, self.anchor.data, self.task),
            self.anchor.examples(self.task),
            lr=self.lr,
            batch_size=self.batch_size,
            stops=self.steps,
            seed=seed,
            loss=self.anchor.data.loss,
            keep_buffers=True,
        ):
            if self.rank:
                compression.merge_lora(trained, model)
            yield {"task": self.task, "lr": self.lr, "steps": step, **family}


@dataclass(frozen=True, eq=False)
class CompressionRun(PairRun):
    family: Literal["quantized", "pruned"]
    levels: list[float]
    """Bits, or the shares that are pruned."""

    @property
    def title(self) -> str:
        return f"the {self.family} pairs, seed {self.anchor.seed}"

    @property
    def count(self) -> int:
        return len(self.levels)

    def changes(self, model: nn.Module) -> Iterator[Row]:
        original = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        compress = compression.quantize if self.family == "quantized" else compression.prune
        for level in self.levels:
            model.load_state_dict(original)
            compress(model, level)
            yield {"task": 0, "lr": 0.0, "steps": 0, "family": self.family, "level": float(level)}


@register_experiment("fidelity")
@dataclass(frozen=True)
class Fidelity(Experiment):
    """How close each estimate is to the true FSD (Figure 3a)."""

    order = 1
    runs_first = equalizes_bytes = True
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
    fits: Sequence[int] = (3, 20)
    """The least and the most that a random estimator gets. The cheaper it is, the more."""

    @classmethod
    def record(cls, profile: Profile) -> dict[str, Any]:
        """The rows number their fits, and scores of more and of fewer can be compared."""
        return {key: value for key, value in super().record(profile).items() if key != "fits"}

    def plan(self, request: Request, seed: int) -> Iterator[Entry]:
        anchor, (least, most) = request.anchor(seed), self.fits
        runs = [*self.runs(request, seed), *self._further_runs(anchor, request.distance)]
        gradients = TrueGradients(anchor, request.distance, runs)
        for method in map(self.configured, request.methods):
            cost = cost_of_pairs(anchor, runs, runner_of(method)).rows
            affordable = int(most * _CHEAP_FIT * anchor.size(1) / max(cost, 1))
            fits = request.options.fits or min(max(affordable, least), most)
            yield Entry(method, Estimates(anchor, request.distance, runs, method, gradients, fits))

    def configured(self, method: Method) -> Method:
        """The method with this experiment's samples, unless it takes every stored example."""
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
class TrueGradients(Job):
    """The gradient of the true FSD at each run's last pair, under the run's number."""

    anchor: Anchor
    distance: str
    runs: Sequence[PairRun]

    @property
    def title(self) -> str:
        return f"the true FSD's gradients, seed {self.anchor.seed}"

    def needs(self) -> list[Job]:
        return [self.anchor, *self.runs]

    def cost(self) -> Cost:
        return self.anchor.cost_of(len(self.runs) * self.anchor.size(1))

    def run(self, *needed: Result) -> Result:
        model, result = self.anchor.network(needed[0]), Result()
        data = self.anchor.summarized(self.anchor.examples(1))
        with suppress(Unsupported):  # The other scores do without.
            truth = fit(Exact(), model, data, distance=self.distance)
            for number, run in enumerate(needed[1:]):
                self.anchor.load(model, run, f"{len(run.rows) - 1}/")
                if (gradient := _gradient(truth, model)) is not None:
                    result.tensors[str(number)] = gradient
        return result


@dataclass(frozen=True, eq=False)
class Estimates(Job):
    """Each fit's estimate for every pair."""

    anchor: Anchor
    distance: str
    runs: Sequence[PairRun]
    method: Method
    gradients: TrueGradients
    fits: int
    """An estimator that turns out not to be random gets one."""

    @property
    def title(self) -> str:
        return f"fidelity of {self.method.label}, seed {self.anchor.seed}"

    def needs(self) -> list[Job]:
        return [self.anchor, self.gradients, *self.runs]

    def cost(self) -> Cost:
        one = cost_of_pairs(self.anchor, self.runs, runner_of(self.method))
        return one._replace(rows=self.fits * one.rows)

    def run(self, *needed: Result) -> Result:
        trained, gradients, *runs = needed
        network, model = self.anchor.network(trained), self.anchor.network(trained)
        rows: list[Row] = []
        for number in range(self.fits):
            summary = summary_of(self.method, self.anchor, network, self.distance, number)
            # All pairs share one draw, as they share one coreset.
            estimator = partial(summary, draw=0)
            of_fit = {"fit": number, "nbytes": summary.nbytes - summary.anchor_nbytes}
            for index, run in enumerate(runs):
                pairs = estimate_pairs(self.anchor, model, [run], estimator)
                if (number, index) == (1, 0) and _same_estimates(pairs, rows):
                    return Result(rows)
                # The model is now that of the run's last pair.
                cosine = _cosine(summary, model, gradients.tensors.get(str(index)))
                rows += [pair | of_fit | {"gradient_cosine": None} for pair in pairs]
                rows[-1]["gradient_cosine"] = cosine
        return Result(rows)


def _same_estimates(some: list[Row], others: list[Row]) -> bool:
    """But for rounding, as when all the examples are stored in another order."""
    pairs = zip(some, others, strict=False)
    return all(math.isclose(a["estimate"], b["estimate"], rel_tol=1e-5) for a, b in pairs)


def _gradient(summary: Summary, model: nn.Module) -> Tensor | None:
    """As one vector. None if the estimate cannot be differentiated, which a measure need not be."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        parts = torch.autograd.grad(summary(model, draw=0), trained, materialize_grads=True)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return None
    return torch.cat([part.flatten() for part in parts]).cpu()


def _cosine(summary: Summary, model: nn.Module, true: Tensor | None) -> float | None:
    if true is None or not true.any() or (found := _gradient(summary, model)) is None:
        return None
    cosine = float(torch.cosine_similarity(found.double(), true.double(), dim=0, eps=1e-150))
    return min(max(cosine, -1), 1) if math.isfinite(cosine) else None


def cost_of_pairs(anchor: Anchor, runs: Sequence[PairRun], method: Method) -> Cost:
    """Of one fit."""
    examples, pairs = anchor.size(1), sum(run.count for run in runs)
    return anchor.cost_of(method.fit_cost(examples) + pairs * FORWARD * method.call_cost(examples))


def estimate_pairs(
    anchor: Anchor,
    model: nn.Module,
    runs: Sequence[Result],
    estimator: Callable[[nn.Module], Tensor],
) -> list[Row]:
    """The runs' rows, each with its estimate. `model` takes each pair's weights in turn."""
    rows = []
    for run in runs:
        for number, pair in enumerate(run.rows):
            anchor.load(model, run, f"{number}/")
            with torch.no_grad():
                estimate = float(estimator(model))
            if not math.isfinite(estimate):
                raise FsdError(f"The estimate is {estimate} for the pair {pair}.")
            rows.append({**pair, "estimate": estimate})
    return rows
