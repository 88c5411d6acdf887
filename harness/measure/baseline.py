"""An estimator's figures that have no noise, on two small fixed problems, against a stored copy.

The networks are trained and scored in float64, so that processors agree to many digits.
"""

import copy
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeAlias

import numpy as np
import torch
from torch import nn

from fsdbench.datasets import Examples
from fsdbench.estimators import FsdError, Unsupported, true_fsd
from fsdbench.estimators.basics.files import replacing
from fsdbench.estimators.basics.randomness import private_randomness
from fsdbench.harness.engine.meters import Meter
from fsdbench.harness.engine.worker import fixed_conditions
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.training.loop import train
from fsdbench.reports.sections.fidelity import scores_of

FORMAT_VERSION = 1
PROBLEMS = ("mlp", "cnn")

Figures: TypeAlias = dict[str, float | None]
"""Empty where the estimator refuses the problem. None stands for a score that is not finite."""
Baseline: TypeAlias = dict[str, dict[str, Figures]]
"""By label and problem."""

# Relative. Versions of torch split an operation differently, and a rounded weight can flip.
_TOLERANCES = {"factor": 0.003, "ratio": 0.003, "spearman": 0.01}
_COUNT_TOLERANCE = 0.02


@dataclass(frozen=True)
class _Problem:
    anchor: nn.Module
    data: Examples
    models: Sequence[nn.Module]
    truths: list[float]


def measure(method: Method) -> dict[str, Figures]:
    with fixed_conditions():
        return {name: _figures(method, _problem(name)) for name in PROBLEMS}


def changes(label: str, old: dict[str, Figures] | None, new: dict[str, Figures]) -> Iterator[str]:
    """For the better too: an improvement that is not accepted could be lost again unseen."""
    if old is None:
        yield f"{label} is not in the baseline."
        return
    for problem, found in new.items():
        expected, where = old.get(problem, {}), f"{label} on the {problem}"
        if bool(found) != bool(expected):
            yield f"{where} is {'no longer' if found else 'now'} refused."
            continue
        for name, value in found.items():
            before, tolerance = expected.get(name), _TOLERANCES.get(name, _COUNT_TOLERANCE)
            if value is None or before is None:
                same = value is before
            else:
                same = math.isclose(value, before, rel_tol=tolerance)
            if not same:
                yield f"{where}: {name} was {_shown(before)}, and is {_shown(value)}."


def read_baseline(path: Path) -> Baseline:
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] > FORMAT_VERSION:
            raise ValueError("it is of a later format. Upgrade fsdbench")
        baseline: Baseline = content["estimators"]
        for figures in (own for problems in baseline.values() for own in problems.values()):
            if any(type(value) not in (int, float, type(None)) for value in figures.values()):
                raise ValueError("a figure is not a number")
    except FileNotFoundError:
        raise FsdError(f"There is no baseline {path}. Write one with --accept.") from None
    except (OSError, ValueError) as error:
        raise FsdError(f"Cannot read the baseline {path}: {error}.") from error
    except (AttributeError, KeyError, TypeError) as error:
        raise FsdError(f"{path} is not a baseline that fsdbench wrote.") from error
    return baseline


def write_baseline(path: Path, baseline: Baseline) -> None:
    content = {"format_version": FORMAT_VERSION, "estimators": dict(sorted(baseline.items()))}
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def _figures(method: Method, problem: _Problem) -> Figures:
    anchor, (inputs, labels) = copy.deepcopy(problem.anchor).float(), problem.data
    model = copy.deepcopy(problem.models[-1]).float()
    try:
        with Meter() as fitting:
            narrow = method.fit(anchor, Examples(inputs.float(), labels), "euclidean", 0)
        summary = method.fit(problem.anchor, problem.data, "euclidean", 0)
    except Unsupported:
        return {}
    with torch.no_grad():
        estimates = [float(summary(own, draw=0)) for own in problem.models]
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
        **{n: float(f"{scores[n]:.5g}") if np.isfinite(scores[n]) else None for n in _TOLERANCES},
    }


@cache
def _problem(name: str) -> _Problem:
    """600 of scikit-learn's 8×8 digits. The other models go on to learn them transposed."""
    from sklearn.datasets import load_digits  # Slow to import.

    pixels, classes = load_digits(return_X_y=True)
    data = Examples(torch.tensor(pixels[:600] / 16).view(-1, 1, 8, 8), torch.tensor(classes[:600]))
    with private_randomness(0):
        anchor = nn.Sequential(*_layers(name), nn.ReLU(), nn.Linear(32, 10)).double()
    list(train(anchor, data, lr=0.01, batch_size=64, stops=[60], seed=0))
    models, second = [], Examples(data.inputs.mT.contiguous(), data.labels)
    for lr in (1e-3, 3e-3, 1e-2):
        model = copy.deepcopy(anchor)
        steps = train(model, second, lr=lr, batch_size=64, stops=[1, 2, 6, 20], seed=1)
        models += [copy.deepcopy(model) for _ in steps]
    return _Problem(anchor, data, models, [true_fsd(anchor, own, data) for own in models])


def _layers(name: str) -> Sequence[nn.Module]:
    if name == "mlp":
        return [nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 32)]
    return [nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 32)]


def _shown(value: float | None) -> str:
    return "undefined" if value is None else f"{value:,}"
