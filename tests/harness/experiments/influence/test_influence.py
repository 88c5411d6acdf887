"""Conjugate gradients, and the experiments influence and mislabels."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import torch
from planning import anchor_on
from plugins import write_plugin
from problems import mlp
from torch import nn
from torch.nn import functional

from fsdbench.datasets import Examples
from fsdbench.estimators.influence.response import Response
from fsdbench.harness.experiments.influence.conjugate import classical_influence
from fsdbench.harness.experiments.influence.setup import BaseNetwork, Recipe, _Epochs
from fsdbench.harness.training.loop import Training


@pytest.mark.parametrize("damping", [1e-3, 1])
def test_cg_and_the_converged_pbrf_on_ridge_regression(damping):
    inputs, targets = torch.randn(30, 4).double(), torch.randn(30, 1).double()
    model, design = nn.Linear(4, 1).double(), functional.pad(inputs, (0, 1), value=1)
    inverse = (design.T @ design / 30 + damping * torch.eye(5)).inverse()
    h = (design @ inverse * design).sum(1) / 30
    squares = (model(inputs) - targets).detach().flatten().square()
    # More systems than unknowns, which would break a plain block method.
    found = classical_influence(
        model, inputs, Examples(inputs, targets), "euclidean", damping, 1e-9, 9
    )
    torch.testing.assert_close(found.scores, squares * h)
    assert found.residuals.max() < 1e-9
    penalty = _Epochs(model, inputs, "euclidean", 30, seed=0)
    solved = Response(model, penalty, 30, "euclidean", damping, 0.4, 300).solve(inputs, targets)
    torch.testing.assert_close(solved.scores, squares / 2 * ((1 - h) ** -2 - 1), rtol=1e-5, atol=0)


def test_cg_on_a_classifier_against_the_dense_matrix_and_its_residual_when_cut_short():
    model, inputs, labels = mlp(4, 8, 3), torch.randn(50, 4).double(), torch.arange(50) % 3
    parameters, logits = list(model.parameters()), model(inputs)

    def gradient(value):
        return nn.utils.parameters_to_vector(
            torch.autograd.grad(value, parameters, retain_graph=True)
        )

    # For softmax, the Gauss-Newton matrix is the Fisher matrix.
    log_p = logits.log_softmax(1)
    slopes = torch.stack([gradient(value) for value in log_p.flatten()])
    fisher = slopes.T @ (log_p.detach().exp().reshape(-1, 1) * slopes) / 50
    g = slopes.reshape(50, 3, -1)[range(4), labels[:4]]
    expected = (g @ (fisher + 0.01 * torch.eye(len(fisher))).inverse() * g).sum(1) / 50
    problem = model, inputs, Examples(inputs[:4], labels[:4]), "kl", 0.01, 1e-8
    found, short = classical_influence(*problem, 50), classical_influence(*problem, 1)
    torch.testing.assert_close(found.scores, expected)
    assert found.residuals.max() < 1e-7 < 0.1 < short.residuals.min()


def test_an_epoch_of_the_pbrf_meets_every_example_once():
    anchor, inputs, seen = nn.Linear(1, 1), torch.arange(10.0)[:, None], []
    penalty = _Epochs(anchor, inputs, "euclidean", 4, seed=0)
    for step in range(6):
        penalty(lambda rows: seen.append(rows.flatten().tolist()) or rows, step)
    assert [len(batch) for batch in seen] == [4, 3, 3] * 2
    assert sorted(np.concatenate(seen[:3])) == sorted(np.concatenate(seen[3:])) == list(range(10))
    assert seen[:3] != seen[3:]


def base(dataset, **recipe):
    anchor = anchor_on(dataset, Training(1, 1, 1))
    return BaseNetwork(anchor, Recipe(**{"epochs": 5, "batch_size": 128, "rates": [0.1]} | recipe))


def test_the_rate_is_chosen_on_examples_that_are_not_trained_on():
    job = base("housing-embedded", rates=[1e3, 0.05, 1e-6])
    assert job.run().rows[0]["base_lr"] == 0.05
    training, validation, *_ = job.division()
    assert (len(training.inputs), len(validation.inputs)) == (455, 51)
    assert torch.cdist(training.inputs, validation.inputs).min() > 0.01


def test_exactly_the_marked_labels_are_corrupted():
    job = base("mnist-5k", most_examples=600, corrupted_share=0.1)
    training, validation, rows, corrupted = job.division()
    original = job.anchor.examples(1).select(rows)
    assert torch.equal(training.inputs, original.inputs)
    assert torch.equal(training.labels != original.labels, corrupted)
    assert (len(rows), corrupted.sum(), len(validation.labels)) == (600, 60, 67)
    other = dataclasses.replace(job, anchor=dataclasses.replace(job.anchor, seed=2))
    assert not torch.equal(other.division().rows, rows)


@pytest.fixture
def fsdbench(command, tiny, tmp_path, monkeypatch):
    tiny["influence"] |= {"points": 8, "cg_iterations": 2}
    tiny["influence"]["base"] |= {"epochs": 10, "rates": [0.1]}
    tiny["influence"]["response"] |= {"epochs": 5}
    tiny["mislabels"] |= {"chains": 8, "checks": 4}
    tiny["mislabels"]["base"] |= {"epochs": 15, "most_examples": 400, "rates": [0.2]}
    return lambda *words: command("run", *words, "--out", tmp_path / "out", "--jobs", 1)


@pytest.fixture
def table(tmp_path):
    return lambda name: pd.read_csv(tmp_path / f"out/tables/{name}.csv")


def test_influence_with_plugins_that_branch_diverge_and_take_a_controls_name(
    fsdbench, table, tmp_path
):
    plugins = {
        "branching": "value = value if value.item() >= 0 else -value",
        "stiff": "value = 1e5 * value",
        "cg": "",
    }
    flags = ["--estimators", f"mixture,{','.join(plugins)}"]
    for name, line in plugins.items():
        flags += ["--plugin", write_plugin(tmp_path / f"p_{name}.py", name, estimate=line)]
    done = fsdbench("influence", *flags)
    assert done.status == 0
    assert "cg is also a control" in done.out
    assert "enter no score: stiff" in done.out
    scores = table("influence_scores")
    assert list(scores["headline"]) == list(scores["damping"] == 0.001)
    scores = scores[scores["headline"]].set_index("method")
    assert set(scores.index) == {"mixture", "branching", "stiff", "pbrf", "none", "loss"}
    assert 1 < scores["factor"]["pbrf"] < scores["factor"]["mixture"] < scores["factor"]["none"]
    assert scores["factor"]["branching"] < scores["factor"]["none"]
    assert scores["points_diverged"].to_dict() == {m: 8 * (m == "stiff") for m in scores.index}
    assert scores.loc["stiff", ["pearson", "spearman", "factor"]].isna().all()
    assert set(table("influence").groupby(["damping", "point"])["true_influence"].nunique()) == {1}


def test_cg_that_is_cut_short_says_so(fsdbench, table):
    done = fsdbench("--dataset", "housing-embedded", "--estimators", "cg")
    assert "Conjugate gradients did not converge: cg (housing-embedded)." in done.out
    rows = table("influence")
    assert list(rows["residual"].notna()) == list(rows["method"] == "cg")


def test_mislabels(fsdbench, table, tmp_path):
    assert fsdbench("mislabels", "--estimators", "pbrf,bgln-d").status == 0
    scores, checks = table("mislabels_scores").set_index("method"), table("mislabel_checks")
    assert set(scores.index) == {"pbrf", "loss", "random"}
    assert 0.35 < scores["area"]["random"] < 0.65 < 0.8 < scores["area"][["pbrf", "loss"]].min()
    assert set(table("mislabels").groupby("point").size()) == {3}
    assert list(checks["corrupted"]) == [True, True, False, False]
    assert (checks["first_order"] / checks["full"]).between(0.2, 5).all()
    assert (tmp_path / "out/figures/figure-6.pdf").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fidelity --dataset housing-embedded", "needs 2 tasks or more"),
        ("mislabels --dataset housing-embedded", "needs classes"),
        ("fidelity --estimators cg", "cg is for the experiment influence only"),
        ("influence --estimators random", "random is for the experiment mislabels only"),
        ("influence --estimators si", "si is for the experiments continual and toy only"),
        ("influence --estimators pbrf[lr=1]", "takes no options"),
    ],
)
def test_refusals(fsdbench, arguments, message):
    done = fsdbench(*arguments.split())
    assert done.status == 2
    assert message in done.err
