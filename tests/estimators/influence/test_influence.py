"""Self-influence against closed forms, and against plain loops."""

import copy
import dataclasses
import math
import re

import pytest
import torch
from digits import ROOT
from problems import NAMES, mlp
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from fsdbench.estimators import FsdError, fit, load, self_influence
from fsdbench.estimators.influence.response import Response


def ridge(rows=40, features=3):
    """A linear model, its data, and the inputs with the bias's column."""
    inputs = torch.randn(rows, features).double() * torch.linspace(0.5, 1.5, features)
    model = nn.Linear(features, 1).double()
    return model, inputs, torch.randn(rows, 1).double(), functional.pad(inputs, (0, 1), value=1)


def leverages(design, damping):
    count, width = design.shape
    damped = design.T @ design / count + damping * torch.eye(width)
    return (design @ damped.inverse() * design).sum(1) / count


def classes(rows=48):
    return mlp(4, 6, 3), torch.randn(rows, 4).double(), torch.arange(rows) % 3


def response_of(summary, **changes):
    def penalty(model, step):
        return summary(model, draw=step)

    settings = {"damping": 0.01, "lr": 0.1, "steps": 12} | changes
    return Response(summary.anchor, penalty, summary.count, summary.distance.name, **settings)


@pytest.mark.parametrize("damping", [0, 0.1, 1])
@pytest.mark.parametrize("name", ["exact", "bgln-d", "kfac"])
def test_converged_on_ridge_regression(name, damping):
    """All three are exact for a linear model. Δℓ = ½r²((1 − h)⁻² − 1)."""
    model, inputs, targets, design = ridge()
    summary = fit(name, model, inputs)
    found = self_influence(summary, (inputs, targets), damping=damping, lr=0.4, steps=300)
    residuals = (model(inputs) - targets).detach().flatten()
    expected = residuals.square() / 2 * ((1 - leverages(design, damping)) ** -2 - 1)
    torch.testing.assert_close(found.scores, expected, rtol=1e-5, atol=0)
    assert not found.diverged.any()


@pytest.mark.parametrize("name", NAMES)
def test_solved_together_as_one_after_another(name):
    anchor, inputs, labels = classes()
    distance = "euclidean" if name.startswith("bgln-d") else "kl"
    summary = fit(name, anchor, (inputs, labels), distance=distance)
    targets = labels if distance == "kl" else functional.one_hot(labels).double()
    expected = []
    for row, target in zip(inputs[:3], targets, strict=False):

        def loss(model, row=row, target=target):
            if distance == "kl":
                return functional.cross_entropy(model(row), target)
            return (model(row) - target).square().sum() / 2

        model = copy.deepcopy(anchor)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(12):
            pairs = zip(model.parameters(), anchor.parameters(), strict=True)
            proximity = sum((new - old.detach()).square().sum() for new, old in pairs) / 2
            optimizer.zero_grad()
            (summary(model, draw=step) + 0.01 * proximity - loss(model) / len(inputs)).backward()
            optimizer.step()
        expected.append((loss(model) - loss(anchor)).item())
    assert min(expected) > 0
    for together in (None, 1, 2):
        found = response_of(summary).solve(inputs[:3], targets[:3], together)
        assert found.scores.tolist() == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(("steps", "damping"), [(1, 0.0), (7, 0.5), (40, 0.01)])
def test_the_first_order_limit_against_dense_matrices(steps, damping):
    anchor, inputs, labels = classes()
    sizes = {name: p.shape for name, p in anchor.named_parameters()}
    origin = nn.utils.parameters_to_vector(anchor.parameters()).detach()

    def outputs(point):
        parts = point.split([shape.numel() for shape in sizes.values()])
        named = {name: part.view(sizes[name]) for name, part in zip(sizes, parts, strict=True)}
        return torch.func.functional_call(anchor, named, inputs)

    j, p = torch.func.jacrev(outputs)(origin), outputs(origin).softmax(1)
    hessians = p.diag_embed() - p[:, :, None] * p[:, None]
    g = torch.einsum("ncp,ncd,ndq->pq", j, hessians, j) / len(inputs)
    gradients = torch.einsum("ncp,nc->np", j, p - functional.one_hot(labels))
    a = torch.eye(len(g)) - 0.3 * (g + damping * torch.eye(len(g)))
    m = 0.3 * sum(a.matrix_power(t) for t in range(steps))
    expected = (gradients @ m * gradients).sum(1) / len(inputs)

    summary = fit("exact", anchor, inputs, distance="kl")
    settings = {"damping": damping, "lr": 0.3, "steps": steps}
    found = self_influence(summary, (inputs, labels), chains=3000, **settings)
    # Four deviations of √(2/3000).
    torch.testing.assert_close(found.scores, expected, rtol=0.105, atol=0)
    assert (found.scores / expected).mean() == pytest.approx(1, abs=0.05)
    # It is the limit of the full optimization.
    light = dataclasses.replace(response_of(summary, **settings), count=10**6)
    solved = light.solve(inputs, labels).scores * 10**6 / len(inputs)
    torch.testing.assert_close(solved, expected, rtol=1e-3, atol=0)


def test_float32_chains_are_not_lost_to_rounding():
    anchor, inputs, labels = classes()
    summary = fit("exact", anchor, inputs, distance="kl")
    wide = self_influence(summary, (inputs, labels), chains=8).scores
    narrow = self_influence(summary.to(torch.float32), (inputs, labels), chains=8).scores
    torch.testing.assert_close(narrow, wide, rtol=0.01, atol=0)


def test_an_unbounded_objective_is_marked_and_the_others_are_kept():
    model, inputs, targets, _ = ridge()
    summary, outlier = fit("exact", model, inputs), torch.cat([30 * inputs[:1], inputs[1:]])
    with pytest.warns(UserWarning, match="diverged for 1 of 40"):
        found = self_influence(summary, (outlier, targets), lr=0.1, steps=60)
    assert found.diverged.tolist() == [True] + 39 * [False]
    assert found.scores[0].isnan()
    assert (found.scores[1:] > 0).all()


@pytest.mark.parametrize("chains", [None, 4])
def test_a_rate_just_past_stability_is_marked_while_the_numbers_are_finite(chains):
    model, inputs, targets, design = ridge()
    limit = 2 / torch.linalg.eigvalsh(design.T @ design / 40).max().item()
    summary, settings = fit("exact", model, inputs), {"damping": 0, "steps": 80, "chains": chains}
    with pytest.warns(UserWarning, match="diverged"):
        found = self_influence(summary, (inputs, targets), lr=1.05 * limit, **settings)
    stable = self_influence(summary, (inputs, targets), lr=limit / 2, **settings)
    assert found.diverged.sum() > 30
    assert not stable.diverged.any()
    # The others hardly touch the unstable direction.
    kept = ~found.diverged
    torch.testing.assert_close(found.scores[kept], stable.scores[kept], rtol=0.5, atol=0)


def test_from_a_saved_summary_alone_and_nothing_of_the_callers_changes(tmp_path):
    anchor, inputs, labels = classes()
    summary = fit("mixture", anchor, (inputs, labels), distance="kl")
    expected = self_influence(summary, (inputs[:5], labels[:5])).scores
    summary.save(tmp_path / "summary.safetensors")
    loaded, state = load(tmp_path / "summary.safetensors", mlp(4, 6, 3)), torch.get_rng_state()
    rows = torch.utils.data.TensorDataset(inputs[:5], labels[:5].float())
    with torch.inference_mode():
        found = self_influence(loaded, rows).scores
    torch.testing.assert_close(found, expected)
    assert loaded.calls == 0
    assert torch.equal(state, torch.get_rng_state())
    assert all(map(torch.equal, loaded.anchor.parameters(), anchor.parameters()))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.out = nn.LSTM(2, 3, batch_first=True), nn.Linear(3, 1)

    def forward(self, steps, gain):
        return {"value": self.out(self.rnn(steps)[0][:, -1]).squeeze() * gain}


def test_a_network_that_vmap_cannot_run_with_several_inputs():
    data = {"steps": torch.randn(30, 4, 2), "gain": torch.rand(30), "y": torch.randn(30)}
    keys = {"input_key": ["steps", "gain"], "label_key": "y"}
    summary = fit("coreset", Recurrent(), data, output_key="value", **keys)
    few = [{name: values[rows] for name, values in data.items()} for rows in (slice(3), [2])]
    three, one = (self_influence(summary, examples, steps=5, **keys).scores for examples in few)
    assert (three > 0).all()
    assert three[2].item() == pytest.approx(one.item(), rel=1e-3)


@pytest.mark.parametrize(
    ("fitted", "labels", "settings", "message"),
    [
        ({}, None, {}, "needs labels"),
        ({}, [0, 1, 2], {}, "distance='kl'"),
        ({}, [[0.0, 1, 2], [0, math.nan, 1], [1, 1, 1]], {}, "Example 1 has a label that is NaN"),
        ({"distance": "kl"}, [0, 1, 3], {}, "Example 2 has a label that is no class"),
        ({"distance": "kl"}, [0, -1, 2], {}, "Example 1 has a label that is no class"),
        ({"distance": "kl"}, [0.5, 1, 2], {}, "Example 0 has a label that is no class"),
        ({"distance": "kl"}, [[1, 0, 0]] * 3, {}, "one class number"),
        ({"distance": "kl", "temperature": 2}, [0, 1, 2], {}, "temperature 1"),
        ({"distance": "kl"}, [0, 1, 2], {"lr": 0}, "lr must"),
        ({"distance": "kl"}, [0, 1, 2], {"damping": -1}, "damping must"),
        ({"distance": "kl"}, [0, 1, 2], {"damping": 500}, "damping must"),
        ({"distance": "kl"}, [0, 1, 2], {"steps": 0}, "steps must"),
        ({"distance": "kl"}, [0, 1, 2], {"chains": True}, "chains must"),
    ],
)
def test_refusals(fitted, labels, settings, message):
    anchor, inputs, _ = classes()
    examples = inputs[:3] if labels is None else (inputs[:3], torch.tensor(labels))
    with pytest.raises(FsdError, match=message):
        self_influence(fit("weights", anchor, inputs, **fitted), examples, **settings)


def test_the_manuals_example_finds_the_wrong_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "influence.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {})
    assert len(set(names["suspects"].tolist()) & set(names["wrong"])) >= len(names["wrong"]) - 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("chains", [None, 2000])
def test_on_a_gpu(chains):
    anchor, inputs, labels = classes()
    summary = fit("exact", anchor, inputs, distance="kl")
    expected = self_influence(summary, (inputs, labels), chains=chains).scores
    found = self_influence(summary.to("cuda"), (inputs, labels), chains=chains).scores
    torch.testing.assert_close(found, expected, rtol=0.2 if chains else 1e-6, atol=0)


def test_scores_come_in_the_examples_order_or_not_at_all():
    anchor, inputs, labels = classes()
    summary, rows = fit("exact", anchor, inputs, distance="kl"), TensorDataset(inputs, labels)
    scores = [
        self_influence(summary, examples, steps=2).scores
        for examples in (DataLoader(rows, 5), rows.tensors)
    ]
    torch.testing.assert_close(*scores)
    shuffled = DataLoader(rows, 5, shuffle=True)
    for loader in (shuffled, DataLoader(rows, batch_sampler=shuffled.batch_sampler)):
        with pytest.raises(FsdError, match="Turn off shuffling"):
            self_influence(summary, loader, steps=2)
