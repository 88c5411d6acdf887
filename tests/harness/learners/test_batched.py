"""All old tasks in batched products, against one summary after another."""

import dataclasses

import pytest
import torch
from continual_setups import blob_setup, states
from problems import assert_same, labelled, mlp, moved
from torch import nn

from fsdbench.estimators import bgln_s, create, fit, register
from fsdbench.estimators.core.together import combined
from fsdbench.estimators.kfac import Kfac
from fsdbench.harness.learners.penalized import Penalized
from fsdbench.harness.models.heads import Head

NAMES = ["ewc", "kfac", "kfac[probes=1]", "ntk", "bgln-d", "bgln-d-var", "bgln-d-cw"]


def assert_combines(summaries, views, weights):
    expected = sum(w * s(view) for w, s, view in zip(weights, summaries, views, strict=True))
    assert_same(combined(summaries, weights)(views[0]), expected, views[0])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("heads", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_it_is_the_weighted_sum(name, heads, bias):
    def view(network, task):
        return Head(network, 2 * task, 2 * task + 2) if heads else network

    model = nn.Sequential(nn.Flatten(), *mlp(4, 7, 5, 6, bias=bias))
    distance = "euclidean" if name.startswith("bgln") else "kl"
    summaries = [
        fit(name, view(moved(model), t), labelled(150), distance=distance) for t in range(3)
    ]
    weights = [2, 2, 2] if name == "ntk" else [1, 0.5, 3]
    assert_combines(summaries, [view(model, task) for task in range(3)], weights)


@pytest.mark.parametrize("name", ["ewc", "kfac", "kfac[probes=1]"])
def test_with_grouped_convolutions_and_normalizations(name):
    layers = nn.Conv1d(2, 4, 3, groups=2), nn.GroupNorm(1, 4), nn.Flatten(), nn.Linear(12, 3)
    model = nn.Sequential(*layers).double()
    summaries = [fit(name, moved(model), torch.randn(9, 2, 5)) for _ in range(2)]
    assert_combines(summaries, [model] * 2, [1, 3])


def test_ntks_samples_are_unbiased_and_come_from_each_task():
    model = mlp(4, 6, 3)
    pairs = [(moved(model), labelled(6)) for _ in range(2)]
    total = combined([fit("ntk", *pair, samples=3) for pair in pairs], [1, 1])
    values = torch.stack([total(model) for _ in range(2000)])
    expected = sum(fit("ntk", *pair)(model) for pair in pairs)
    assert values.std() > 0
    assert abs(values.mean() - expected) < 4 * values.std() / 2000**0.5


def test_what_cannot_be_batched_is_left_to_single_calls():
    @register("doubled")
    @dataclasses.dataclass(frozen=True)
    class Doubled(Kfac):
        def estimate(self, *arguments):
            return 2 * super().estimate(*arguments)

    normalized = nn.Sequential(*mlp(4, 5), nn.BatchNorm1d(5)).double()
    cases = [(Doubled(), mlp(4, 3)), ("ewc", normalized), ("ntk", mlp(4, 5, 3, activation=nn.Tanh))]
    for estimator, anchor in cases:
        assert combined([fit(estimator, anchor, labelled())], [1]) is None
    unequal = [fit("ntk", mlp(4, 3), labelled(rows)) for rows in (5, 6)]
    assert combined(unequal, [1, 1]) is None


def test_each_covariance_is_factorized_once_and_a_resumed_run_ends_alike(monkeypatch):
    def learner():
        return Penalized(estimator=create("bgln-s", samples=8), epochs=1, keep_adam=True)

    calls, root, setup = [], bgln_s._root, blob_setup(tasks=4)
    monkeypatch.setattr(bgln_s, "_root", lambda matrix: calls.append(1) or root(matrix))
    whole = states(setup, learner())
    assert len(calls) == 4
    *_, (resumed, _) = setup.stages(learner(), whole[1], 2)
    torch.testing.assert_close(resumed, whole[-1], rtol=0, atol=0)


def test_one_adam_serves_all_tasks():
    setup, options = blob_setup(False), {"epochs": 2, "batch_size": 100, "decay": "none"}
    learner = Penalized(estimator=create("weights"), strength=0, keep_adam=True, **options)
    network = setup.scenario.build()
    optimizer = torch.optim.Adam(network.parameters(), learner.lr)
    for task in (1, 1, 2, 2, 3, 3):
        inputs, labels = setup.training_set(task)
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(inputs), labels).backward()
        optimizer.step()
    found = setup.scenario.network(states(setup, learner)[-1])
    torch.testing.assert_close(found.state_dict(), network.state_dict())
