"""A baseline: the methods' deterministic metrics on small fixed problems, and changes in them.

The networks are trained and scored in float64, so that processors agree to many digits.
"""

import copy
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self, TypeAlias

import torch
from pydantic import BaseModel
from torch import nn

from fsdbench.datasets import Examples, Task
from fsdbench.datasets.given import given_tasks
from fsdbench.estimators import FsdError, Unsupported, true_fsd
from fsdbench.estimators.basics.errors import describe
from fsdbench.estimators.basics.files import replacing
from fsdbench.estimators.basics.randomness import private_randomness
from fsdbench.harness.architectures import Architecture, Transformer
from fsdbench.harness.engine.meters import Meter
from fsdbench.harness.engine.worker import fixed_conditions
from fsdbench.harness.experiments.continual.setup import ConfiguredMethod, ContinualSetup
from fsdbench.harness.identity.code import Code
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.training.loop import loss_of, train
from fsdbench.reports.sections.fidelity import scores_of

Metrics: TypeAlias = dict[str, float | None]
"""Empty where the method refuses the problem. None stands for a score that is not finite."""


@dataclass(frozen=True)
class _Problem:
    anchor: nn.Module
    data: Examples
    models: Sequence[nn.Module]
    truths: list[float]


def measure(method: Method) -> dict[str, Metrics]:
    """The method's metrics on each problem."""
    if method.control is not None or (method.learning and not method.is_learner):
        raise FsdError("A baseline has estimators without options for learning, and learners.")
    with fixed_conditions():
        if method.is_learner:
            return {"mlp": _of_learner(method)}
        found = {name: _of_estimator(method, _problem(name)) for name in ("mlp", "cnn")}
        # Only for estimators of text alone: a stored baseline has no such entry for the others.
        if not any(found.values()):
            found["tokens"] = _of_estimator(method, _token_problem())
        return {name: metrics for name, metrics in found.items() if metrics or name != "tokens"}


def _of_estimator(method: Method, problem: _Problem) -> Metrics:
    anchor, (inputs, labels) = copy.deepcopy(problem.anchor).float(), problem.data
    model = copy.deepcopy(problem.models[-1]).float()
    inputs = inputs.float() if inputs.is_floating_point() else inputs
    try:
        with Meter() as fitting:
            narrow = method.fit(anchor, Examples(inputs, labels), "euclidean", 0)
        summary = method.fit(problem.anchor, problem.data, "euclidean", 0)
    except Unsupported:
        return {}
    with torch.no_grad():
        estimates = [float(summary(other, draw=0)) for other in problem.models]
        narrow.bind(model)  # The check of a new model is no part of a call.
        with Meter() as first:  # It draws its samples, which later calls find in a pool.
            narrow(model, draw=0)
        with Meter() as value:
            narrow(model, draw=0)
    if not all(map(math.isfinite, estimates)):
        raise FsdError("Its estimates are not all finite numbers.")
    with Meter() as gradient:
        if (estimate := narrow(model, draw=0)).requires_grad:
            estimate.backward()
    scores = scores_of(problem.truths, estimates)
    return {
        "nbytes": narrow.nbytes - narrow.anchor_nbytes,
        "fit_flops": fitting.flops,
        "first_value_flops": first.flops,
        "value_flops": value.flops,
        "gradient_flops": gradient.flops,
        **{name: _rounded(scores[name]) for name in ("factor", "ratio", "spearman")},
    }


@cache
def _problem(name: str) -> _Problem:
    """The anchor learns the digits, and the other models go on to learn them transposed."""
    data = _digits()
    with private_randomness(0):
        anchor = nn.Sequential(*_layers(name), nn.ReLU(), nn.Linear(32, 10)).double()
    list(train(anchor, data, lr=0.01, batch_size=64, stops=[60], seed=0))
    return _with_models(anchor, data, Examples(data.inputs.mT.contiguous(), data.labels))


@cache
def _token_problem() -> _Problem:
    """A language model learns the digits' rows as text, and then their columns."""
    levels = (16 * _digits().inputs[:100, 0]).long()
    data, second = (
        Examples(x[:, :-1], x[:, 1:]) for x in (levels.flatten(0, 1), levels.mT.flatten(0, 1))
    )
    with private_randomness(0):
        anchor = Transformer(vocabulary=17, length=7, width=16, depth=1).double()
    list(train(anchor, data, lr=0.01, batch_size=64, stops=[60], seed=0))
    return _with_models(anchor, data, second)


def _with_models(anchor: nn.Module, data: Examples, second: Examples) -> _Problem:
    models = []
    for lr in (1e-3, 3e-3, 1e-2):
        model = copy.deepcopy(anchor)
        steps = train(model, second, lr=lr, batch_size=64, stops=[1, 2, 6, 20], seed=1)
        models += [copy.deepcopy(model) for _ in steps]
    return _Problem(anchor, data, models, [true_fsd(anchor, other, data) for other in models])


def _layers(name: str) -> Sequence[nn.Module]:
    if name == "mlp":
        return [nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 32)]
    return [nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 32)]


def _of_learner(method: Method) -> Metrics:
    """After three tasks of two digits each, with a head for each task."""
    (pixels, digits), tasks = _digits(), []
    for pair in range(3):
        examples = pixels[digits // 2 == pair].flatten(1), digits[digits // 2 == pair] % 2
        tasks.append(Task(*examples, *examples))
    data = given_tasks("digits", "mlp", tasks, multi_head=True)

    def build(data: object) -> nn.Module:
        return nn.Sequential(nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 6)).double()

    setup = ContinualSetup(data, Architecture("mlp", Code(), build), seed=0)
    options = {"epochs": 4, "batch_size": 32, "lr": 0.02, "size": 8, "strength": 3.0}
    learner = ConfiguredMethod.of(method, options, {}).learner()
    try:
        *_, (state, cells) = setup.stages(learner, tested=lambda learned: False)
    except Unsupported:
        return {}
    metrics: Metrics = {"nbytes": cells[-1]["nbytes"]}
    if (predict := setup.predictor(learner, state, len(tasks))) is not None:
        for task in range(1, len(tasks) + 1):
            inputs, labels = setup.test_set(task)
            loss = loss_of(data.loss, predict(task, inputs), labels)
            metrics[f"loss_{task}"] = _rounded(float(loss))
    return metrics


def _rounded(score: float) -> float | None:
    return float(f"{score:.5g}") if math.isfinite(score) else None


@cache
def _digits() -> Examples:
    """600 of scikit-learn's 8×8 digits."""
    from sklearn.datasets import load_digits  # Slow to import.

    pixels, classes = load_digits(return_X_y=True)
    return Examples(torch.tensor(pixels[:600] / 16).view(-1, 1, 8, 8), torch.tensor(classes[:600]))


FORMAT_VERSION = 1

# Relative. Versions of torch split an operation differently, and a rounded weight can flip.
_TOLERANCES = {"flops": 0.02, "nbytes": 0.02, "spearman": 0.01}
_SCORE_TOLERANCE = 0.003


class Baseline(BaseModel, strict=True, extra="allow"):
    format_version: int
    estimators: dict[str, dict[str, dict[str, int | float | None]]]
    """By label and problem. Learners stand here too."""
    versions: dict[str, str] | None = None
    """The built-in methods' versions. A file that has them demands new ones for new numbers."""

    @classmethod
    def new(cls) -> Self:
        return cls(format_version=FORMAT_VERSION, estimators={})

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            baseline = cls.model_validate(json.loads(path.read_bytes()))
        except FileNotFoundError:
            raise FsdError(f"There is no baseline {path}. Write one with --accept.") from None
        except ValueError as error:
            raise FsdError(f"{path} is not a baseline: {describe(error)}") from error
        if baseline.format_version > FORMAT_VERSION:
            raise FsdError(f"The baseline {path} is of a later format. Upgrade fsdbench.")
        return baseline

    def write(self, path: Path) -> None:
        self.estimators = dict(sorted(self.estimators.items()))
        content = self.model_dump(exclude_unset=True)
        with replacing(path) as scratch:
            scratch.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")

    def changes(self, method: Method, found: dict[str, Metrics]) -> Iterator[str]:
        """Each difference, even an improvement: one that is not accepted could be lost unseen."""
        if method.label not in self.estimators:
            yield f"{method.label} is not in the baseline."
            return
        if self._version(method) not in (None, method.code.identity):
            yield f"{method.label} was {self._version(method)}, and is {method.code.identity}."
        for problem, name, text in self._differences(method, found):
            yield f"{method.label} on the {problem}{f': {name}' if name else ''} {text}."

    def lacks_new_version(self, method: Method, found: dict[str, Metrics]) -> bool:
        """Whether its numbers changed under the same version. FLOPs are no such numbers."""
        if self._version(method) != method.code.identity:
            return False
        return any(not name.endswith("flops") for _, name, _ in self._differences(method, found))

    def update(self, method: Method, found: dict[str, Metrics]) -> None:
        self.estimators[method.label] = found
        if self.versions is not None and method.is_built_in:
            self.versions[method.label] = method.code.identity

    def _version(self, method: Method) -> str | None:
        return (self.versions or {}).get(method.label)

    def _differences(
        self, method: Method, found: dict[str, Metrics]
    ) -> Iterator[tuple[str, str, str]]:
        """The problem, the metric if it is about one, and what happened."""
        for problem, metrics in found.items():
            expected = self.estimators.get(method.label, {}).get(problem, {})
            if bool(metrics) != bool(expected):
                yield problem, "", f"is {'no longer' if metrics else 'now'} refused"
                continue
            for name, value in metrics.items():
                before = expected.get(name)
                tolerance = _TOLERANCES.get(name.rpartition("_")[2], _SCORE_TOLERANCE)
                if value is None or before is None:
                    same = value is before
                else:
                    same = math.isclose(value, before, rel_tol=tolerance)
                if not same:
                    yield problem, name, f"was {_shown(before)}, and is {_shown(value)}"


def _shown(value: float | None) -> str:
    return "undefined" if value is None else f"{value:,}"
