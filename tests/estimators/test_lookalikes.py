"""Networks and data that resemble others closely enough to give a plausible wrong number."""

import copy
import warnings

import pandas as pd
import pytest
import torch
from problems import mlp, moved
from torch import nn
from torch.nn import functional

from fsdbench.estimators import FsdError, Unsupported, fit, load, true_fsd


class WithFeatures(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x):
        hidden = self.layers[0](x)
        features = hidden.tanh()
        return self.layers[1:](hidden), features


class Masked(nn.Module):
    def __init__(self, mask, activation=nn.ReLU, dropout=0.0):
        super().__init__()
        self.layers, self.mask, self.dropout = mlp(4, 9, 3, activation=activation), mask, dropout

    def forward(self, x):
        logits = self.layers(functional.dropout(x, self.dropout))
        return logits + logits.new_tensor([0, 0, self.mask])


@pytest.fixture
def inputs():
    return torch.randn(50, 4, dtype=torch.float64)


@pytest.mark.parametrize("name", ["bgln-d", "bgln-d-var"])
def test_an_activation_that_leads_elsewhere_changes_nothing(name, inputs):
    model = moved(anchor := mlp(4, 6, 6, 3))
    found = fit(name, WithFeatures(anchor), inputs, output_key=0)(WithFeatures(model))
    assert found.item() == pytest.approx(fit(name, anchor, inputs)(model).item(), rel=1e-9)


@pytest.mark.parametrize("mask", [-1e4, -1e9, -torch.inf])
def test_masked_logits_hide_neither_noise_nor_another_activation(mask, inputs, tmp_path):
    with pytest.raises(Unsupported, match="other outputs each time"):
        fit("coreset", Masked(mask, dropout=0.5), inputs, distance="kl")
    fit("coreset", Masked(mask), inputs, distance="kl").save(path := tmp_path / "summary")
    assert load(path, Masked(mask)).count == 50
    with pytest.raises(FsdError, match="architecture"):
        load(path, Masked(mask, nn.Tanh))


@pytest.mark.parametrize(
    "name", ["laftr", "bgln-s", "bgln-d", "ewc", "kfac", "ekfac", "layerwise", "ntk", "weights"]
)
def test_an_estimator_says_that_it_cannot_see_another_activation(name, inputs):
    model = copy.deepcopy(anchor := mlp(4, 6, 3))
    model[1] = nn.Tanh()
    with pytest.raises(Unsupported, match="'1' is Tanh in the model and ReLU in the anchor"):
        fit(name, anchor, inputs)(model)
    with warnings.catch_warnings(action="error"):
        found = fit("exact", anchor, inputs)(model)
    assert found.item() == pytest.approx(true_fsd(anchor, model, inputs))


def test_two_batches_in_a_list_are_refused_and_a_pair_is_not(inputs):
    anchor = mlp(4, 3)
    with pytest.raises(FsdError, match="two batches"):
        true_fsd(anchor, anchor, list(inputs.split(25)))
    with warnings.catch_warnings(action="error"):
        for pair in ((inputs, inputs), [inputs, inputs[:, 0].long()]):
            assert true_fsd(anchor, anchor, pair) == 0


@pytest.mark.parametrize("temperature", [1, 20])
def test_kl_near_the_anchor_is_not_lost_in_float32s_rounding(inputs, temperature):
    model = moved(anchor := mlp(4, 16, 10), 1e-4)
    p, q = (functional.log_softmax(network(inputs) / temperature, 1) for network in (anchor, model))
    expected = functional.kl_div(q, p, log_target=True, reduction="batchmean").item()
    summary = fit("exact", anchor.float(), inputs, distance="kl", temperature=temperature)
    assert summary(model.float()).item() == pytest.approx(expected, rel=0.01, abs=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_probabilities_under_kl_are_refused(inputs, dtype):
    anchor = mlp(4, 9, 3).append(nn.Softmax(1)).to(dtype)
    for function, first in ((fit, "weights"), (true_fsd, anchor)):
        with pytest.raises(FsdError, match="second softmax"):
            function(first, anchor, inputs, distance="kl")
    with warnings.catch_warnings(action="error"):
        fit("weights", anchor, inputs)
        fit("weights", anchor[:-1].append(nn.LogSoftmax(1)), inputs, distance="kl")


def test_a_data_frame_is_named(inputs):
    frame = pd.DataFrame(inputs.numpy())
    for data in (frame, (frame, frame[0]), (inputs, frame[0])):
        with pytest.raises(FsdError, match=r"a (DataFrame|Series)\. Pass its \.to_numpy"):
            fit("weights", mlp(4, 9, 3), data)
