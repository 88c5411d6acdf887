"""What the mixture does for images under a CNN."""

import pytest
import torch
from problems import moved
from torch import nn
from torch.nn import functional

from fsdbench.estimators import Context, fit, load, true_fsd
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.mixture import candidates
from fsdbench.estimators.mixture.texture import apply_texture


@pytest.fixture(scope="module")
def problem():
    """Noise that is strong in a few places of each image, and a CNN that responds to those."""
    torch.manual_seed(0)
    where = (torch.rand(600, 1, 3, 3) < 0.15).repeat_interleave(4, 2).repeat_interleave(4, 3)
    images = torch.randn(600, 2, 12, 12) * (0.1 + where)
    images[:, 1] = 0.5
    layers = [nn.Conv2d(2, 6, 3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(600, 3)]
    layers[0].weight.data[:, 1] = 0
    layers[0].bias.data.fill_(-0.3)
    anchor = nn.Sequential(*layers)
    return anchor, images, fit("mixture[max_factor=none]", anchor, images, samples=2000)


def draws(summary):
    context = summary.context.at(0)
    return summary.estimator.probe(summary.state, summary.anchor, context).inputs


def test_the_field_has_the_stated_spread_and_mean_square():
    noise = torch.randn(3000, 1, 16, 16)
    state = {
        "texture/field": torch.tensor([0.5, 0.2]),
        "texture/range": torch.tensor([[-1e9], [1e9]]),
    }
    context = Context(Distance(), torch.float32, torch.device("cpu"), 0, "test")
    textured = apply_texture(state, noise, context)[..., 2:-2, 2:-2]
    blurred = functional.conv2d(noise, torch.full((1, 1, 5, 5), 1 / 25))
    detail = noise[..., 2:-2, 2:-2] - blurred
    field = ((textured - blurred) / detail)[detail.abs() > 0.1]
    assert field.log().std() == pytest.approx(0.5, rel=0.02)
    assert field.square().mean().log() / 2 == pytest.approx(0.2, abs=0.02)


def test_tuning_brings_the_response_and_the_estimate_nearer(problem, monkeypatch):
    anchor, images, tuned = problem
    monkeypatch.setattr(candidates, "tune", lambda state, *_: state)
    plain = fit("mixture[max_factor=none]", anchor, images, samples=2000)
    models = [moved(anchor, 0.01, only=["3.weight"]) for _ in range(5)]
    truths = torch.tensor([true_fsd(anchor, model, images) for model in models])

    def errors(summary):
        response = anchor[:2](draws(summary)).mean() / anchor[:2](images).mean()
        ratios = torch.tensor([summary(model).item() for model in models]) / truths
        return torch.stack([response.log().abs(), ratios.log().abs().mean()])

    assert (errors(tuned) < errors(plain) / 2).all()


def test_draws_stay_in_each_channels_range(problem):
    _, images, summary = problem
    drawn = draws(summary)
    assert (drawn[:, 1] == 0.5).all()
    assert images[:, 0].min() <= drawn[:, 0].min() < -2 < 2 < drawn[:, 0].max() <= images.max()


def test_the_texture_is_counted_and_saved(problem, tmp_path):
    anchor, images, summary = problem
    summary.save(tmp_path / "summary")
    torch.testing.assert_close(draws(load(tmp_path / "summary", anchor)), draws(summary))
    minimum = 6 * 288 + 4 + (2 + 2 * 2) * 4 + (288 + 4) + (2 * 5 + 8)
    small = fit("mixture[max_factor=none]", anchor, images[:50], budget=minimum)
    assert small.nbytes - small.anchor_nbytes == minimum


def test_an_mlp_gets_the_same_draws_for_images_as_for_rows(problem):
    _, images, _ = problem
    anchor = nn.Sequential(nn.Flatten(), nn.Linear(288, 3))
    shaped, flat = (
        draws(fit("mixture[max_factor=none]", anchor, x)) for x in (images, images.flatten(1))
    )
    torch.testing.assert_close(shaped.flatten(1), flat)
