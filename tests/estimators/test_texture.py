import pytest
import torch
from scipy.stats import kurtosis, wasserstein_distance
from torch import nn

from fsdbench.estimators import Context, fit, texture
from fsdbench.estimators.distances import Distance

CONTEXT = Context(Distance(), torch.float32, torch.device("cpu"), 0, "test")
CNN = nn.Sequential(nn.Conv2d(2, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(2 * 14 * 14, 3))


def draws(anchor, images):
    summary = fit("mixture", anchor, images, samples=len(images))
    context = summary.context_for(anchor, 0)
    return summary, summary.estimator.probe(summary.state, summary.anchor, context).inputs


def patchy(rows=600):
    """Noise that is strong in a few places of each image, in channels of different scales."""
    where = (torch.rand(rows, 1, 4, 4) < 0.15).repeat_interleave(4, 2).repeat_interleave(4, 3)
    return torch.randn(rows, 2, 16, 16) * (0.1 + where) * torch.tensor([1, 9.0])[:, None, None]


def test_the_field_moves_detail_around_and_keeps_its_energy():
    noise = torch.randn(3000, 1, 16, 16)
    detail = noise - texture._blur(noise)
    field = (texture._modulate(noise, torch.tensor(0.5), CONTEXT) - noise) / detail + 1
    field = field[detail.abs() > 0.1]
    assert field.log().std() == pytest.approx(0.5, rel=0.02)
    assert field.square().mean() == pytest.approx(1, rel=0.03)


def test_only_uneven_images_get_a_field():
    even, _ = draws(CNN, torch.randn(600, 2, 16, 16))
    uneven, _ = draws(CNN, patchy())
    assert even.state["texture/strength"] < 0.2 < 0.8 < uneven.state["texture/strength"]


def test_a_cnn_gets_each_channels_histogram_and_an_mlp_a_gaussian():
    real = patchy()
    summary, textured = draws(CNN, real)
    assert summary.nbytes - summary.anchor_nbytes <= 200 * real[0].nbytes
    _, plain = draws(nn.Sequential(nn.Flatten(), nn.Linear(512, 3)), real)
    for channel in range(2):
        own, near, far = (images[:, channel].flatten() for images in (real, textured, plain))
        assert wasserstein_distance(own, near) < wasserstein_distance(own, far) / 4
        assert kurtosis(far) < 2 < 8 < kurtosis(near)


def test_a_blank_channel_stays_blank():
    real = patchy()
    real[:, 0] = 0.5
    _, drawn = draws(CNN, real)
    assert (drawn[:, 0] == 0.5).all()
    assert drawn[:, 1].std() == pytest.approx(real[:, 1].std().item(), rel=0.05)
