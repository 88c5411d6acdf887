"""A method's deterministic metrics on small fixed problems, which a baseline stores.

The networks are trained and scored in float64, so that processors agree to many digits.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import torch
from torch import nn

from fsdbench.datasets import Examples, Task
from fsdbench.datasets.given import given_tasks
from fsdbench.estimators import FsdError, Unsupported, true_fsd
from fsdbench.estimators.basics.randomness import private_randomness
from fsdbench.harness.architectures import Architecture
from fsdbench.harness.engine.meters import Meter
from fsdbench.harness.engine.worker import fixed_conditions
from fsdbench.harness.experiments.continual.methods import ConfiguredMethod
from fsdbench.harness.experiments.continual.setup import ContinualSetup
from fsdbench.harness.identity.code import Code
from fsdbench.harness.models.transformer import Transformer
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.training.loop import train
from fsdbench.harness.training.losses import loss_of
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
    """By problem."""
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
