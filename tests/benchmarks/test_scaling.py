"""More old tasks, more rows and more pairs; and the command's start."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from problems import mlp
from speed_problems import problem
from torch.nn import functional

from fsdbench.estimators import Penalty, fit, true_fsd
from fsdbench.estimators.influence.response import Response

_OLD_TASKS, _SAMPLES = 9, 256


@pytest.mark.parametrize(("name", "batch"), [("plain", 384), ("bgln-s", 128), ("mixture", 128)])
def test_step(timed, name, batch):
    """With fused Adam and a batch of the new task, as `continual` takes it."""
    anchor, model, (inputs, labels) = problem("mlp")
    model, penalty = copy.deepcopy(model).train(), None
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)
    if name != "plain":
        old = [fit(name, anchor, (inputs, labels), seed=task) for task in range(_OLD_TASKS)]
        penalty = Penalty(*old, samples=_SAMPLES)

    def step():
        rows = torch.randint(len(inputs), (batch,))
        loss = functional.cross_entropy(model(inputs[rows]), labels[rows])
        optimizer.zero_grad()
        (loss if penalty is None else loss + penalty(model)).backward()
        optimizer.step()
        return loss

    assert timed(step, 32 if penalty is None else 32 * old[0].estimator.reuse, 6).isfinite()


@pytest.mark.parametrize("scale", [1, 10])
@pytest.mark.parametrize("name", ["ewc", "kfac", "bgln-d", "mixture"])
def test_rows(timed, name, scale):
    anchor, _, (inputs, labels) = problem("mlp")
    inputs, labels = inputs.repeat(scale, 1), labels.repeat(scale)
    inputs *= 1 + 0.1 * torch.randn_like(inputs)
    assert timed(lambda: fit(name, anchor, (inputs, labels)), rounds=6).count == 4000 * scale


@pytest.mark.parametrize("scale", [1, 10])
@pytest.mark.parametrize("name", ["mixture"])
def test_pairs(timed, name, scale):
    """The truth and an estimate for each, as `fidelity` and `measure` need."""
    anchor, model, data = problem("mlp")
    summary = fit(name, anchor, data, samples=4000)
    models = [copy.deepcopy(model) for _ in range(2 * scale)]

    @torch.no_grad()
    def pairs():
        return [summary(model, draw=0) / true_fsd(anchor, model, data) for model in models]

    assert timed(pairs, rounds=6)[-1] == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("together", [1, 50])
def test_removals(timed, together):
    """Five steps for each of 50 removed points, on the influence experiment's network."""
    inputs, targets = torch.randn(1000, 8), torch.randn(1000, 1)
    summary = fit("exact", mlp(8, 128, 128, 1).float(), inputs, samples=128)
    response = Response(
        summary.anchor, lambda m, k: summary(m, draw=k), 1000, "euclidean", 0, 0.01, 5
    )
    found = timed(lambda: response.solve(inputs[:50], targets[:50], together), rounds=6)
    assert not found.diverged.any()


def test_help(timed):
    command = [Path(sys.executable).with_name("fsdbench"), "--help"]
    assert b"compare" in timed(lambda: subprocess.check_output(command))
