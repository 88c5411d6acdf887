"""All old tasks in batched products, against one summary after another."""

import dataclasses
import pickle
from unittest import mock

import pytest
import torch
from problems import assert_same, labelled, mlp, moved
from torch import nn

from fsdbench.estimators import Penalty, Unsupported, fit, register
from fsdbench.estimators.core.weighted_sum import WeightedSum
from fsdbench.estimators.kfac import Kfac
from fsdbench.estimators.networks.running import Head

NAMES = ["ewc", "kfac", "kfac[probes=1]", "ntk", "bgln-d", "bgln-d-var", "bgln-d-cw"]


def assert_sums(summaries, views, weights, batched=True, **options):
    """A batched sum calls no summary's `estimate`."""
    expected = sum(w * s(view) for w, s, view in zip(weights, summaries, views, strict=True))
    kind = next(k for k in type(summaries[0].estimator).__mro__ if "estimate" in vars(k))
    model = getattr(views[0], "network", views[0])
    total = WeightedSum(summaries, **options)
    with mock.patch.object(kind, "estimate", autospec=True, side_effect=kind.estimate) as estimate:
        assert_same(total(model, weights), expected, model)
    assert estimate.called != batched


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
    columns = [slice(2 * task, 2 * task + 2) for task in range(3)] if heads else None
    assert_sums(summaries, [view(model, task) for task in range(3)], weights, heads=columns)


@pytest.mark.parametrize("name", ["ewc", "kfac", "kfac[probes=1]"])
def test_with_grouped_convolutions_and_normalizations(name):
    layers = nn.Conv1d(2, 4, 3, groups=2), nn.GroupNorm(1, 4), nn.Flatten(), nn.Linear(12, 3)
    model = nn.Sequential(*layers).double()
    summaries = [fit(name, moved(model), torch.randn(9, 2, 5)) for _ in range(2)]
    assert_sums(summaries, [model] * 2, [1, 3])


def test_ntks_samples_are_unbiased_and_come_from_each_task():
    model = mlp(4, 6, 3)
    pairs = [(moved(model), labelled(6)) for _ in range(2)]
    total = WeightedSum([fit("ntk", *pair, samples=3) for pair in pairs], resumable=False)
    values = torch.stack([total(model, [1, 1]) for _ in range(2000)])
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
        summaries = [fit(estimator, anchor, labelled()) for _ in range(2)]
        assert_sums(summaries, [moved(anchor)] * 2, [1, 1], batched=False)
    unequal = [fit("ntk", mlp(4, 3), labelled(rows)) for rows in (5, 6)]
    assert_sums(unequal, [mlp(4, 3)] * 2, [1, 1], batched=False)


@pytest.mark.parametrize("name", ["ewc", "kfac", "bgln-d", "ntk", "ntk[samples=5]", "mixture"])
def test_a_penalty_gives_its_summaries_values_as_its_strengths_change(name):
    model = mlp(4, 6, 3)
    summaries = [fit(name, moved(model), labelled(150), seed=seed) for seed in range(3)]
    penalty = Penalty(*summaries)
    for call, strengths in enumerate([[1, 1, 1]] * 2 + [[1, 0, 3]] * 3 + [[2, 2, 2]] * 2):
        penalty.strengths = strengths
        terms = zip(strengths, summaries, strict=True)
        assert_same(penalty(model), sum(w * s(model, draw=call) for w, s in terms), model)
    assert pickle.loads(pickle.dumps(penalty))(model) == penalty(model)


def test_a_batched_penalty_trains_after_an_evaluation_and_still_checks_the_model():
    model = mlp(4, 6, 3)
    penalty = Penalty(*(fit("kfac", moved(model), labelled()) for _ in range(2)))
    with torch.inference_mode():
        penalty(model)
    penalty(model).backward()
    model[1] = nn.Tanh()
    with pytest.raises(Unsupported, match="does not give the anchor's outputs"):
        penalty(model)


def test_one_pool_takes_one_pass_whatever_the_strengths():
    model, passes = mlp(4, 6, 3), []
    summaries = [fit("exact", moved(model), labelled(6)) for _ in range(3)]
    penalty = Penalty(*summaries, samples=18)
    model.register_forward_pre_hook(lambda _, given: passes.append(len(given[0])))
    for strengths in ([1, 2, 0], [3, 3, 3], [0.5, 1, 4]):
        penalty.strengths = strengths
        mean = sum(penalty(model) for _ in range(32)) / 32
        assert_same(
            mean, sum(w * s(model) for w, s in zip(strengths, summaries, strict=True)), model
        )
    assert passes.count(18) == 3 * 32
