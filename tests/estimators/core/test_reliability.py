import math

import pytest
import torch
from problems import NAMES, labelled, mlp, moved
from torch import nn

from fsdbench.estimators import FsdError, fit, reliability


def plain_fsd(anchor, model, inputs):
    return ((model(inputs) - anchor(inputs)).square().sum(1).mean() / 2).item()


@pytest.mark.parametrize("name", NAMES)
def test_every_estimator_is_set_beside_the_truth(name):
    data, anchor = labelled(), mlp(4, 5, 3)
    summary, models = fit(name, anchor, data), [moved(anchor) for _ in range(2)]
    found = reliability(summary, data, models=models)
    assert found.truths == pytest.approx([plain_fsd(anchor, m, data[0]) for m in models])
    means = [sum(summary(m, draw=k).item() for k in range(16)) / 16 for m in models]
    assert found.estimates == pytest.approx(means)
    gaps = [abs(math.log(mean / truth)) for mean, truth in zip(means, found.truths, strict=True)]
    assert found.factor == pytest.approx(math.exp(sum(gaps) / 2))
    assert 1 <= found.min_factor <= found.factor
    assert summary.calls == 0


def test_its_own_changes_tell_good_estimators_from_poor_ones():
    data, anchor = labelled(600), mlp(4, 30, 3)
    factors = {
        name: reliability(fit(name, anchor, data), data).factor
        for name in ("exact[samples=none]", "mixture", "ewc")
    }
    assert factors["exact[samples=none]"] == pytest.approx(1)
    assert factors["mixture"] < 1.1 < 2 < factors["ewc"]


def test_a_sample_finds_the_one_row_that_makes_up_the_fsd():
    inputs, anchor = torch.randn(20_000, 4).double(), mlp(4, 5, 3)
    inputs[12_345] *= 1e4
    model = moved(anchor)
    found = reliability(fit("coreset", anchor, inputs), inputs, models=[model], rows=200)
    assert found.truths == [pytest.approx(plain_fsd(anchor, model, inputs), rel=0.2)]
    assert found.min_factor > 100


def test_the_stated_error_is_that_of_the_sample():
    inputs, anchor = torch.randn(5000, 4).double(), mlp(4, 5, 3)
    model, gaps = moved(anchor), []
    for seed in range(40):
        summary = fit("exact", anchor, inputs, samples=None, seed=seed)
        found = reliability(summary, inputs, models=[model], rows=100)
        gaps.append(math.log(found.ratios[0]) / found.errors[0])
    assert 0.7 < torch.tensor(gaps).square().mean().sqrt() < 1.4


def test_tokens_and_keys():
    class Reader(nn.Embedding):
        def forward(self, tokens):
            return {"logits": super().forward(tokens).mean(1)}

    data = {"tokens": torch.randint(9, (50, 3))}
    summary = fit("exact", Reader(9, 4), data, input_key="tokens", output_key="logits")
    assert reliability(summary, data, input_key="tokens").factor == pytest.approx(1, abs=1e-3)


def test_it_leaves_the_models_and_the_random_state_alone():
    data, anchor = labelled(), nn.Sequential(mlp(4, 5), nn.BatchNorm1d(5).double(), nn.Dropout())
    summary, model = fit("coreset", anchor, data), moved(anchor)
    state = torch.get_rng_state()
    reliability(summary, data)
    assert reliability(summary, data, models=[model]).factor == pytest.approx(1)
    assert model.training
    assert model[1].num_batches_tracked == 0
    assert torch.equal(state, torch.get_rng_state())


def test_wrong_calls():
    data, anchor = labelled(), mlp(4, 5, 3)
    summary = fit("ewc", anchor, data)
    with pytest.raises(FsdError, match="takes what fit returned, not a str"):
        reliability("ewc", data)
    with pytest.raises(FsdError, match="No model has a positive"):
        reliability(summary, data, models=[anchor])
    with pytest.raises(FsdError, match="rows must be at least 1"):
        reliability(summary, data, rows=0)
    with pytest.raises(FsdError, match="shape"):
        reliability(summary, data, models=[mlp(4, 6, 3)])
