"""A device without float64."""

import pytest
import torch
from devices import DEVICE, NoFloat64
from problems import NAMES, labelled, mlp, moved
from torch import nn

from fsdbench.estimators import fit, load, reliability, self_influence, true_fsd

pytestmark = pytest.mark.filterwarnings("ignore::fsdbench.estimators.FarOffWarning")


@pytest.fixture
def problem():
    anchor, (inputs, labels) = mlp(4, 6, 3).float(), labelled()
    return anchor, moved(anchor), (inputs.float(), labels % 3)


def test_the_stand_in_refuses_what_the_device_would():
    values = torch.ones(3)
    with NoFloat64():
        assert values.device == DEVICE
        assert values.cpu().double().float().to(DEVICE).device == DEVICE
        with pytest.raises(TypeError):
            values.double()
        with pytest.raises(RuntimeError, match="two devices"):
            values + values.cpu()


@pytest.mark.parametrize("name", NAMES)
def test_an_estimator_gives_what_it_gives_on_the_cpu(name, problem, tmp_path):
    anchor, model, data = problem
    options = {"distance": "euclidean" if name.startswith("bgln-d") else "kl"}
    expected = fit(name, anchor, data, **options)(model).item()
    with NoFloat64():
        fit(name, anchor, data, **options).save(tmp_path / "summary")
        value = load(tmp_path / "summary", model)(model)
        assert value.device == DEVICE
        value.backward()
    # A coreset's rows come in another order, and so meet other gates.
    assert value.item() == pytest.approx(expected, rel=0.5 if "coreset" in name else 1e-5)


def test_the_truth_reliability_and_influence(problem):
    anchor, model, (inputs, labels) = problem

    def figures():
        summary = fit("exact", anchor, inputs, distance="kl")
        few = inputs[:4], labels[:4]
        return [
            true_fsd(anchor, model, inputs, distance="kl"),
            reliability(summary, inputs).factor,
            *self_influence(summary, few, steps=8).scores.tolist(),
            *self_influence(summary, few, steps=8, chains=2).scores.tolist(),
        ]

    expected = figures()
    with NoFloat64():
        assert figures() == pytest.approx(expected)


@pytest.mark.parametrize("images", [False, True])
def test_the_mixtures_other_ways_of_fitting(images):
    if images:
        anchor = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(72, 2))
        inputs = torch.rand(80, 1, 8, 8)
    else:
        anchor, inputs = mlp(5, 8, 2, activation=nn.Tanh).float(), (3 * torch.randn(900, 5)).exp()
    model = moved(anchor, 0.01)
    expected = fit("mixture[max_factor=none]", anchor, inputs)(model).item()
    with NoFloat64():
        assert fit("mixture[max_factor=none]", anchor, inputs)(model).item() == pytest.approx(
            expected, rel=1e-3
        )
