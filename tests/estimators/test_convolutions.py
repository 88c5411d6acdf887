"""Convolutional, residual and normalized networks against the plain forms."""

import layer_oracles
import oracles
import pytest
import torch
from expectations import BEYOND_CHAINS, PLAIN, assert_plain, expected, first_probe, fit_small
from problems import assert_same, labelled, mlp, moved
from torch import nn
from torchvision.models import resnet18
from zoo import BODIES, IMAGE, labelled_noise, settled, with_head

from fsdbench.estimators import Unsupported, fit

BGLN_S = [name for name in BEYOND_CHAINS if name.startswith("bgln-s")]


def problem(body, rows=10):
    data = labelled_noise(rows, *IMAGE)
    anchor = with_head(BODIES[body](), data[0])
    return anchor, moved(anchor), data


@pytest.mark.parametrize("distance", ["euclidean", "kl"])
@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("name", BEYOND_CHAINS)
def test_every_estimator_but_bgln_d(name, body, distance):
    assert_plain(name, *problem(body), distance=distance)


@pytest.mark.parametrize("name", ["kfac", "laftr"])
def test_the_oracles_for_modules_agree_with_those_for_chains(name):
    anchor, (inputs, _) = mlp(4, 6, 5, 3), labelled(8)
    model = moved(anchor)
    both = [getattr(home, name)(anchor, model, inputs) for home in (layer_oracles, oracles)]
    assert_same(*both, model)


@pytest.mark.parametrize("name", BGLN_S)
def test_bgln_s_is_algorithm_3_on_its_draw(name):
    anchor, model, data = problem("pooled", 20)
    summary = fit(name, anchor, data, samples=9)
    probe = first_probe(summary)
    dz = layer_oracles.algorithm_3(anchor, model, probe.inputs, [g.slope for g in probe.gates])
    assert_same(summary(model), dz.square().sum(1).mean() / 2, model)


def test_bgln_s_draws_a_gate_for_each_sample_channel_and_position():
    anchor, _, (inputs, _) = problem("residual", 40)
    probe = first_probe(fit("bgln-s", anchor, inputs, samples=8000))
    rates = layer_oracles.gate_rates(anchor, inputs)
    drawn = torch.cat([gate.slope.flatten(1) for gate in probe.gates], 1).double()
    mu = torch.cat([rate.flatten() for rate in rates])
    # Both bounds are five standard errors at a rate of a half.
    torch.testing.assert_close(drawn.mean(0), mu, rtol=0, atol=0.028)
    torch.testing.assert_close(drawn.T.cov(), (mu * (1 - mu)).diag(), rtol=0, atol=0.014)
    pixels = probe.inputs.flatten(1).T
    torch.testing.assert_close(
        pixels.cov(), inputs.flatten(1).T.cov(correction=0), rtol=0, atol=0.1
    )


CONVOLUTIONS = {
    "stride": (2, {"stride": (2, 3), "padding": (0, 2)}),
    "dilation": (2, {"dilation": 2, "padding": 1}),
    "reflect": (2, {"padding": 2, "padding_mode": "reflect"}),
    "replicate": (2, {"padding": 1, "padding_mode": "replicate", "stride": 2}),
    "circular": (2, {"padding": "same", "padding_mode": "circular"}),
    "same, even kernel": (2, {"padding": "same", "kernel_size": (2, 4)}),
    "valid, no bias": (2, {"padding": "valid", "bias": False}),
    "groups": (2, {"groups": 2}),
    "depthwise": (2, {"groups": 4, "out_channels": 4}),
    "one position": (2, {"kernel_size": 5, "groups": 2}),
    "one channel": (2, {"out_channels": 1}),
    "1d": (1, {"stride": 2, "groups": 2, "padding": 1}),
    "3d": (3, {"stride": (1, 2, 3), "kernel_size": 2}),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("kind", CONVOLUTIONS)
@pytest.mark.parametrize("name", ["ewc", "kfac", "ekfac", "layerwise"])
def test_the_options_of_a_convolution(name, kind):
    axes, options = CONVOLUTIONS[kind]
    options = {"out_channels": 6, "kernel_size": 3} | options
    data = labelled_noise(4, 4, *[5] * axes)
    anchor = with_head([getattr(nn, f"Conv{axes}d")(4, **options), nn.Tanh()], data[0])
    assert_plain(name, anchor, moved(anchor), data)


@pytest.mark.parametrize("kind", ["stride", "reflect", "groups"])
def test_kfac_is_true_for_a_lone_convolution(kind):
    anchor = nn.Conv2d(4, 6, 3, **CONVOLUTIONS[kind][1]).double()
    model, (inputs, _) = moved(anchor), labelled_noise(4, 4, 5, 5)
    assert_same(fit("kfac", anchor, inputs)(model), oracles.true_fsd(anchor, model, inputs), model)


def test_a_transposed_convolution_has_a_diagonal_but_no_factors():
    data = labelled_noise(4, *IMAGE)
    anchor = with_head([nn.ConvTranspose2d(2, 2, 2, 2), nn.ReLU()], data[0])
    assert_plain("ewc", anchor, moved(anchor), data)
    with pytest.raises(Unsupported, match="conv_transpose2d in layer '0'"):
        fit("kfac", anchor, data)


@pytest.mark.parametrize(
    "name", ["exact", "ewc", "kfac", "ekfac", "layerwise", "ntk", "laftr", "bgln-s"]
)
def test_passes_in_bounded_memory_change_nothing(name, monkeypatch):
    for limit in (
        "core.passes.WHOLE_LIMIT",
        "core.passes.PASS_LIMIT",
        "curvature.gauss_newton.MAX_VALUES",
        "curvature.diagonal.MAX_VALUES",
        "curvature.taps.MAX_VALUES",
    ):
        monkeypatch.setattr(f"fsdbench.estimators.{limit}", 500)
    for limit in (
        "tracing.gating._PASS_LIMIT",
        "curvature.diagonal._BLOCK",
        "networks.running._CHUNK_PIXEL_VALUES",
    ):
        monkeypatch.setattr(f"fsdbench.estimators.{limit}", 130)
    anchor, model, data = problem("residual", 11)
    summary = fit_small(name, anchor, data)
    plain = expected(summary, anchor, model, data)
    assert_same(summary(model.train()), plain, model)
    assert all(module.training for module in model.modules())


@pytest.fixture(scope="module")
def resnet():
    torch.manual_seed(0)
    data = labelled_noise(10, 3, 8, 8)
    network = resnet18(num_classes=1)
    # The last stage repeats the form of the two before it, and has three quarters of the weights.
    network.layer4, network.fc = nn.Identity(), nn.Linear(256, 1)
    anchor = settled(network, data[0])
    return anchor, moved(anchor, 0.002), data


# ekfac's eigenvectors of this network would take minutes. The others are variants of bgln-s.
NOT_ON_RESNET = ("ekfac", "bgln-s-var", "bgln-s-cw", "bgln-s-coreset")


@pytest.mark.parametrize("name", [name for name in BEYOND_CHAINS if name not in NOT_ON_RESNET])
def test_three_stages_of_resnet_18(name, resnet, monkeypatch):
    monkeypatch.setitem(PLAIN, "kfac", layer_oracles.kfac)  # It writes out no Kronecker product.
    anchor, model, data = resnet
    with torch.no_grad():
        found = (summary := fit_small(name, anchor, data))(model).item()
    assert found == pytest.approx(expected(summary, anchor, model, data).item(), rel=1e-9, abs=0)
    assert found > 0


def test_bgln_d_names_the_layer_of_resnet_18_that_it_cannot_take(resnet):
    with pytest.raises(Unsupported, match="conv2d in layer 'conv1'"):
        fit("bgln-d", resnet[0], resnet[2])
