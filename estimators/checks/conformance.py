"""What every estimator must do, checked on the first tiny float64 problem that it takes."""

import copy
import pickle
import random
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from fsdbench.estimators.basics.archive import checksum
from fsdbench.estimators.basics.errors import FsdError, Unsupported, describe
from fsdbench.estimators.basics.randomness import private_randomness
from fsdbench.estimators.checks.leaks import LEAK_CHECKS
from fsdbench.estimators.checks.toys import TOYS, Toy
from fsdbench.estimators.core.fitting import fit, fit_batches
from fsdbench.estimators.core.interface import Estimator
from fsdbench.estimators.core.summary import Summary, load
from fsdbench.estimators.distances import DISTANCES
from fsdbench.estimators.inputs.batches import Batches, Data
from fsdbench.estimators.inputs.inspection import InputOptions
from fsdbench.estimators.networks.running import placement, tensors_of

# More rows than one batch holds, so that the last batch is short.
_ROWS, _OTHER_BATCH_ROWS = 700, 300


@dataclass(frozen=True)
class Finding:
    check: str
    distance: str
    status: Literal["passed", "failed", "skipped"]
    message: str = ""


def check(estimator: Estimator) -> list[Finding]:
    """Every check under each distance, and those for leaks if it claims to keep no example.

    A distance that the estimator refuses is skipped.
    """
    refusals = []
    for toy in TOYS:
        findings = [f for name in DISTANCES.available() for f in _check(estimator, name, toy)]
        if taken := [finding.distance for finding in findings if finding.status != "skipped"]:
            distance = "euclidean" if "euclidean" in taken else taken[0]
            if estimator.keeps_examples is False:
                findings += _check_leaks(estimator, distance)
            return findings
        refusals.append(findings[0])
    reason = "It refuses an MLP, a CNN and a language model, so nothing was checked."
    return [*refusals, Finding("fits", "any", "failed", reason)]


def _check(estimator: Estimator, distance: str, toy: Callable[[int], Toy]) -> list[Finding]:
    def attempt(name: str, run: Callable[["_Problem"], object]) -> Finding:
        try:
            with private_randomness(0):
                run(_Problem(estimator, distance, toy(_ROWS)))
        except (Exception, SystemExit) as error:
            refused = name == "fits" and isinstance(error, Unsupported)
            return Finding(name, distance, "skipped" if refused else "failed", describe(error))
        return Finding(name, distance, "passed")

    first = attempt("fits", lambda problem: problem.value(problem.fit()))
    if first.status != "passed":
        return [first]
    return [attempt(name, run) for name, run in _CHECKS.items()]


def _check_leaks(estimator: Estimator, distance: str) -> Iterator[Finding]:
    """On every toy that it takes. To refuse data gives nothing away."""
    for name, (run, toys) in LEAK_CHECKS.items():
        finding = None
        for toy in toys:
            try:
                with private_randomness(0):
                    run(estimator, distance, toy())
            except Unsupported:
                continue
            except (Exception, SystemExit) as error:
                finding = Finding(name, distance, "failed", describe(error))
                break
            finding = Finding(name, distance, "passed")
        if finding is not None:
            yield finding


class _Problem:
    """A toy, and a model near its anchor."""

    def __init__(self, estimator: Estimator, distance: str, toy: Toy) -> None:
        self.estimator, self.distance = estimator, distance
        self.anchor, self.inputs, self.other_inputs, self.labels = toy
        self.model = copy.deepcopy(self.anchor)
        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter.add_(0.1 * torch.randn_like(parameter))

    def fit(self, data: Data | None = None, seed: int = 1) -> Summary:
        data = (self.inputs, self.labels) if data is None else data
        return fit(self.estimator, self.anchor, data, distance=self.distance, seed=seed)

    def value(self, summary: Summary, draw: int | None = None) -> float:
        return summary(self.model, draw=draw).item()


def _require_close(found: float, expected: float, fault: str, tolerance: float = 1e-9) -> None:
    if not abs(found - expected) <= tolerance * abs(expected) + 1e-14:
        raise FsdError(f"{fault}: {found:.10g}, not {expected:.10g}.")


def _gradients(value: Tensor, model: nn.Module) -> tuple[Tensor, ...]:
    if not value.requires_grad:
        raise FsdError("The estimate is detached from the model's parameters.")
    return torch.autograd.grad(value, list(model.parameters()), materialize_grads=True)


def _zero_at_anchor(problem: _Problem) -> None:
    _require_close(problem.fit()(problem.anchor).item(), 0, "The anchor's distance from itself")


def _finite(problem: _Problem) -> None:
    for dtype in (torch.float64, torch.float32):
        problem.anchor.to(dtype)
        problem.model.to(dtype)
        summary = problem.fit()
        if not 0 < (value := problem.value(summary)) < float("inf"):
            raise FsdError(f"The estimate for a changed {dtype} model is {value}.")
        for role, network in (("anchor", problem.anchor), ("model", problem.model)):
            if not all(g.isfinite().all() for g in _gradients(summary(network), network)):
                raise FsdError(f"The {dtype} gradient at the {role} holds NaN or infinity.")


def _gradient(problem: _Problem) -> None:
    """Autograd against central differences, along a random direction in each parameter."""
    summary, step = problem.fit(), 1e-7
    gradients = _gradients(summary(problem.model, draw=3), problem.model)
    scale = abs(problem.value(summary, 3))
    for (name, parameter), g in zip(problem.model.named_parameters(), gradients, strict=True):
        direction, origin = torch.randn_like(parameter), parameter.detach().clone()
        ends = []
        with torch.no_grad():
            for shift in (step, -step):
                parameter.copy_(origin + shift * direction)
                ends.append(problem.value(summary, 3))
            parameter.copy_(origin)
        expected, found = (ends[0] - ends[1]) / (2 * step), float((g * direction).sum())
        if not abs(found - expected) <= 1e-3 * abs(expected) + 1e-5 * scale:
            raise FsdError(
                f"Along {name!r} autograd gives {found:.6g}, and differences give {expected:.6g}."
            )


def _same_seed(problem: _Problem) -> None:
    first = problem.fit()
    values = [problem.value(first) for _ in range(40)]
    with private_randomness(1):
        second = problem.fit()
        for draw in (39, 0, 17, 17, 1):
            fault = f"Call {draw}, repeated with the same seed"
            _require_close(problem.value(second, draw), values[draw], fault)


def _batch_size(problem: _Problem) -> None:
    summary = problem.fit()
    expected = problem.value(summary)
    for size in (1, 7, 50):
        loader = DataLoader(TensorDataset(problem.inputs, problem.labels), size)
        _require_close(problem.value(problem.fit(loader)), expected, f"With batches of {size}")
    # `fit` regroups any loader's batches, so only a change to its own size reaches the estimator.
    # A state that depends on the seed may rightly depend on how random numbers meet batches.
    if checksum(summary.state) == checksum(problem.fit(seed=2).state):
        data = (problem.inputs, problem.labels)
        batches = Batches(data, *placement(problem.anchor), rows=_OTHER_BATCH_ROWS)
        options = InputOptions(problem.distance)
        other = fit_batches(problem.estimator, problem.anchor, batches, summary.seed, options)
        fault = f"With summarize given batches of {_OTHER_BATCH_ROWS}"
        _require_close(problem.value(other), expected, fault, tolerance=1e-6)


def _untouched(problem: _Problem) -> None:
    for network in (problem.anchor, problem.model):
        network[0].eval()
        first = next(network.parameters())
        first.grad = torch.ones_like(first)

    def snapshot() -> dict[str, object]:
        facts: dict[str, object] = {
            "the data": checksum({"inputs": problem.inputs, "labels": problem.labels}),
            "torch's global random state": torch.get_rng_state().tolist(),
            "NumPy's global random state": pickle.dumps(np.random.get_state()),
            "Python's global random state": random.getstate(),
        }
        for role, network in (("anchor", problem.anchor), ("model", problem.model)):
            parameters, modules = dict(network.named_parameters()), list(network.modules())
            gradients = {name: p.grad for name, p in parameters.items() if p.grad is not None}
            facts[f"the {role}'s weights"] = checksum(tensors_of(network))
            facts[f"the {role}'s gradients"] = checksum(gradients)
            facts[f"the {role}'s requires_grad"] = [p.requires_grad for p in parameters.values()]
            facts[f"the {role}'s modes"] = [module.training for module in modules]
            facts[f"the {role}'s hooks"] = [
                len(held) for m in modules for key, held in vars(m).items() if key.endswith("hooks")
            ]
        return facts

    before = snapshot()
    problem.value(problem.fit())
    if changed := [what for what, fact in snapshot().items() if fact != before[what]]:
        raise FsdError(f"Fitting and calling changed {', '.join(changed)}.")


def _save_and_load(problem: _Problem) -> None:
    summary = problem.fit()
    problem.value(summary)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "summary.safetensors"
        summary.save(path)
        expected = problem.value(summary)
        # Another fit overwrites whatever the estimator keeps outside its state.
        problem.fit((problem.other_inputs, problem.labels))
        loaded = load(path, problem.model)
    _require_close(problem.value(loaded), expected, "The next call after saving and loading")


_CHECKS: dict[str, Callable[[_Problem], object]] = {
    "zero at the anchor": _zero_at_anchor,
    "finite": _finite,
    "gradient": _gradient,
    "same seed": _same_seed,
    "batch size": _batch_size,
    "caller untouched": _untouched,
    "save and load": _save_and_load,
}
