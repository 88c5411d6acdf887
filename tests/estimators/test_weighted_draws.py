"""Rows with weights, against the same rows repeated."""

from dataclasses import dataclass

import oracles
import pytest
import torch
from problems import assert_same, labelled, mlp, moved
from transformers_zoo import gpt2

from fsdbench.estimators import (
    FsdError,
    Penalty,
    Probe,
    SampledEstimator,
    estimate_together,
    fit,
    register,
)
from fsdbench.estimators.core import heads, passes
from fsdbench.estimators.core.heads import compact_outputs
from fsdbench.estimators.core.weighted_sum import WeightedSum
from fsdbench.estimators.distances import interface
from fsdbench.estimators.networks.running import Head

COPIES = torch.tensor([5, 0, 1, 2, 1, 3])


@pytest.fixture(autouse=True)
def plugin():
    @register("weighted")
    @dataclass(frozen=True)
    class Weighted(SampledEstimator):
        """Six rows."""

        def summarize(self, anchor, data, context):
            return {"inputs": next(iter(data))[0][:6]}

        def draw(self, state, anchor, context):
            outputs, head = compact_outputs(anchor, state["inputs"])
            return Probe(state["inputs"], outputs, head=head, weights=COPIES)


def repeated(anchor, model, inputs, **distance):
    return oracles.true_fsd(anchor, model, inputs[:6].repeat_interleave(COPIES, 0), **distance)


@pytest.mark.parametrize("distance", ["euclidean", "kl"])
@pytest.mark.parametrize("way", ["at once", "compact", "in passes"])
def test_a_call_is_the_weighted_mean(distance, way, monkeypatch):
    if way != "at once":
        monkeypatch.setattr(heads, "LARGE_OUTPUTS", 1)
    if way == "in passes":
        monkeypatch.setattr(passes, "WHOLE_LIMIT", 1)
        monkeypatch.setattr(passes, "PASS_LIMIT", 1)
    model, (inputs, _) = moved(anchor := mlp(4, 5, 3)), labelled()
    found = fit("weighted", anchor, inputs, distance=distance)(model)
    assert_same(found, repeated(anchor, model, inputs, distance=distance), model)


def test_a_large_vocabulary_in_float32(monkeypatch):
    monkeypatch.setattr(interface, "LARGE_VOCABULARY", 2)
    model, ids = moved(anchor := gpt2(), 0.05), torch.randint(3, 20, (6, 5))
    values = (
        fit("weighted", anchor, ids)(model),
        fit("exact", anchor, ids.repeat_interleave(COPIES, 0))(model),
    )
    found, expected = (torch.autograd.grad(v, model.lm_head.weight)[0] for v in values)
    assert values[0].item() == pytest.approx(values[1].item(), rel=1e-5)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)


def test_weighted_and_plain_rows_share_a_pass():
    model, (inputs, _) = moved(anchor := mlp(4, 5, 3)), labelled(6)
    summaries = [fit(name, anchor, inputs) for name in ("weighted", "exact")]
    expected = repeated(anchor, model, inputs), oracles.true_fsd(anchor, model, inputs)
    torch.testing.assert_close(estimate_together(summaries, model), torch.stack(expected))
    assert_same(Penalty(*summaries, samples=12)(model), sum(expected), model)


def test_parts_of_a_pool_average_to_the_weighted_mean():
    model, (inputs, _) = moved(anchor := mlp(4, 5, 3)), labelled(6)
    penalty = Penalty(fit("weighted", anchor, inputs), samples=2)
    mean = sum(penalty(model) for _ in range(3)) / 3
    assert_same(mean, repeated(anchor, model, inputs), model)


def test_a_pass_for_several_heads_has_the_weights_too():
    model, (inputs, _) = moved(anchor := mlp(4, 5, 3)), labelled(6)
    total = WeightedSum([fit("weighted", Head(anchor, 0, 3), inputs)], 6, heads=[slice(0, 3)])
    assert_same(total(model, [1]), repeated(anchor, model, inputs), model)


@pytest.mark.parametrize(
    "weights",
    [[1, 2], [[1], [2], [3]], [1, -1, 1], [0, 0, 0], [1, 1, torch.nan], [1, 1, torch.inf]],
)
def test_weights_that_mean_nothing_are_refused(weights):
    with pytest.raises(FsdError, match="weights"):
        Probe(torch.ones(3, 2), torch.ones(3, 1), weights=torch.tensor(weights))
