"""What `merging` and `repair` share: a network is trained on summaries alone, and then tested."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fsdbench.estimators import Summary, minimize
from fsdbench.estimators.networks.running import placement
from fsdbench.harness.architectures import task_view
from fsdbench.harness.engine.jobs import FORWARD, Row
from fsdbench.harness.engine.meters import work_clock
from fsdbench.harness.planning.experiment import Entry, Experiment, Request
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.planning.profiles import Profile
from fsdbench.harness.training.anchors import Anchor
from fsdbench.harness.training.loop import count_labels, score_on
from fsdbench.harness.training.truth import Truth

_WITH_TRIALS = 1.4
"""What the search for a rate, and the judging, multiply the cost of the steps by."""

_NOT_TRAINED: Row = {
    **{"nbytes": 0, "fit_seconds": 0.0, "seconds": 0.0, "steps": 0},
    **dict.fromkeys(("lr", "estimate_before", "estimate_after")),
}


@dataclass(frozen=True)
class SummaryTraining(Experiment):
    only_if_named = True

    steps: int
    """The same for every method. `minimize` finds the rate."""
    samples: int
    """Rows from each summary in a step, for estimators that sample or store examples."""
    augment: bool = field(default=False, kw_only=True)
    """For photographs: whether every method that can shift and flip its images does so."""
    methods: Sequence[str] = field(default=(), kw_only=True, compare=False)
    """If the user names none, these take the place of the profile's built-in ones."""

    @classmethod
    def record(cls, profile: Profile) -> dict[str, Any]:
        return {key: value for key, value in super().record(profile).items() if key != "methods"}

    def estimators(self, request: Request) -> Iterator[Method]:
        """With this experiment's options, and with `exact` as a reference."""
        methods = [method for method in request.methods if method.control is None]
        if self.methods and "estimators" not in request.named:
            plugins = [method for method in methods if not method.is_built_in]
            methods = [*map(Method.from_spec, self.methods), *plugins]
        by_label = {method.label: method for method in methods}
        by_label.setdefault("exact", Method.from_spec("exact"))
        for method in by_label.values():
            yield (method.augmented() if self.augment else method).with_samples(self.samples)

    def remarks(self, request: Request, entries: Sequence[Entry]) -> Iterator[str]:
        if self.tests_task_1(request) and not len(request.data.examples(1, "test").inputs):
            yield (
                "Task 1 has no test split, so a fifth of it is kept from the summaries and serves "
                "as one. The anchor may have been trained on it, which would flatter its scores."
            )

    def tests_task_1(self, request: Request) -> bool:
        return True


def training_cost(method: Method, anchor: Anchor, task: int, steps: int) -> float:
    """Of one summary: its fit, its part of the steps, and the test on its task."""
    fit = method.fit_cost(anchor.size(task))
    return fit + _WITH_TRIALS * steps * method.call_cost() + testing_cost(anchor, task)


def testing_cost(anchor: Anchor, task: int) -> float:
    """Three passes over a test split, which has about a fifth as many examples."""
    return 3 * FORWARD * anchor.size(task) / 5


class Stopwatch:
    """Times the work on a network's device."""

    def __init__(self, network: nn.Module) -> None:
        self._device = placement(network)[1]
        self._last = work_clock(self._device)

    def lap(self) -> float:
        start, self._last = self._last, work_clock(self._device)
        return self._last - start


def fitted(summary: Summary, seconds: float) -> Row:
    return {"nbytes": summary.nbytes - summary.anchor_nbytes, "fit_seconds": seconds}


def trained(
    model: nn.Module, summaries: Sequence[Summary], steps: int, keep_zeros: bool = False
) -> Row:
    """Trains the model in place."""
    watch = Stopwatch(model)
    found = minimize(model, *summaries, steps=steps, keep_zeros=keep_zeros, progress=False)
    estimates = {"estimate_before": found.before, "estimate_after": found.after}
    return {"seconds": watch.lap(), "steps": found.steps, "lr": found.lr, **estimates}


def tested(model: nn.Module, target: nn.Module, anchor: Anchor, task: int, distance: str) -> Row:
    """On a task's test split: the model's score, and its true FSD from `target`."""
    data, examples = anchor.data, anchor.divided(task, "test")
    view = task_view(model, data, task)
    score, fsd, error = score_on(view, examples, data), 0.0, 0.0
    if model is not target:
        fsd, error = Truth(task_view(target, data, task), examples, distance).with_error(view)
    is_text = data.score == "likelihood"
    return {
        "task": task,
        "test_accuracy": score,
        "test_loss": loss_from(score) if is_text else None,
        "true_fsd": fsd,
        "true_error": error,
        "positions": count_labels(examples.labels) / len(examples.labels) if is_text else 1.0,
        **_NOT_TRAINED,
    }


def loss_from(likelihood: float) -> float:
    """In nats a token, from a score in percent."""
    return -math.log(max(likelihood / 100, math.ulp(0)))
