"""Properties over random small architectures."""

import copy
import warnings

import oracles
import pytest
import torch
from expectations import BEYOND_CHAINS, BEYOND_RELU, assert_plain, fit_small
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import moved
from torch import nn
from zoo import WRAPPINGS, Residual, labelled_noise, with_head

from fsdbench.estimators import Unsupported, fit, load, true_fsd

SMOOTH = [nn.Tanh, nn.GELU, nn.SiLU, nn.Softplus]
RELU = [nn.ReLU, lambda: nn.ReLU(inplace=True)]


@st.composite
def problems(draw, activations):
    """An anchor of 1 to 3 blocks on 1 or 2 spatial axes, and its data."""
    torch.manual_seed(draw(st.integers(0, 2**16)))
    axes, width = draw(st.integers(1, 2)), draw(st.sampled_from([2, 4]))
    data = labelled_noise(draw(st.integers(10, 12)), width, *[5] * axes)

    def one_of(*choices):
        return draw(st.sampled_from(choices))

    def layer(kind, *args, **options):
        return getattr(nn, f"{kind}{axes}d")(*args, **options)

    layers, size = [], 5
    for _ in range(draw(st.integers(1, 3))):
        skip = draw(st.booleans())
        out, stride = (width, 1) if skip else (one_of(2, 4), one_of(1, 2) if size > 3 else 1)
        kernel = one_of(3, 1)
        options = {
            "padding_mode": one_of("zeros", "reflect", "replicate", "circular"),
            "groups": one_of(1, 2),
            "bias": draw(st.booleans()),
        }
        block = [
            layer("Conv", width, out, kernel, stride, kernel // 2, **options),
            one_of(nn.Identity(), nn.Dropout(), layer("BatchNorm", out), nn.GroupNorm(1, out)),
            one_of(*activations)(),
            one_of(nn.Identity(), layer("MaxPool", 3, 1, 1), layer("AvgPool", 3, 1, 1)),
        ]
        layers += [Residual(*block, layer("Conv", out, out, 1))] if skip else block
        width, size = out, -(-size // stride)
    return with_head(layers, data[0], draw(st.integers(2, 3))), data


@pytest.mark.parametrize("name", BEYOND_CHAINS)
@settings(max_examples=12)
@given(choice=st.data(), distance=st.sampled_from(["euclidean", "kl"]))
def test_an_estimator_is_its_plain_form(name, choice, distance):
    anchor, data = choice.draw(problems(RELU + SMOOTH if name in BEYOND_RELU else RELU))
    assert_plain(name, anchor, moved(anchor), data, distance=distance)


@given(problem=problems(RELU), name=st.sampled_from(BEYOND_CHAINS))
def test_zero_at_the_anchor_and_the_same_after_loading(problem, name, tmp_path_factory):
    (anchor, data), path = problem, tmp_path_factory.mktemp("summary") / "file"
    summary, model = fit_small(name, anchor, data), moved(anchor)
    summary.save(path)
    assert load(path, model)(model).item() == summary(model).item() > 0
    assert summary(anchor).item() == pytest.approx(0, abs=1e-25)


@given(problem=problems(SMOOTH), name=st.sampled_from(["ntk", "laftr"]))
def test_a_linearization_is_true_for_a_small_step(problem, name):
    anchor, (inputs, _) = problem
    model = moved(anchor, 1e-7)
    truth = oracles.true_fsd(anchor, model, inputs).item()
    assert fit(name, anchor, inputs)(model).item() == pytest.approx(truth, rel=1e-4, abs=0)


@given(
    problem=problems(RELU),
    name=st.sampled_from(BEYOND_CHAINS),
    wrap=st.sampled_from(WRAPPINGS),
    keeps_summaries=st.booleans(),
)
def test_how_forward_is_attached_changes_nothing(problem, name, wrap, keeps_summaries):
    anchor, data = problem
    later, model = moved(anchor), copy.deepcopy(anchor)
    wrap(model)
    model.earlier = [fit("weights", model, data)] * keeps_summaries
    summary = fit_small(name, model, data)
    model.load_state_dict(later.state_dict())
    assert summary(model).item() == pytest.approx(fit_small(name, anchor, data)(later).item())


@given(
    problem=problems([nn.LeakyReLU]),
    name=st.sampled_from(["ewc", "kfac", "ntk", "laftr", "weights"]),
)
def test_a_change_outside_the_weights_is_never_silent(problem, name):
    model, data = problem
    summary = fit(name, model, data)
    with warnings.catch_warnings(action="error"):
        summary(model)
    for module in model.modules():
        module.negative_slope = 0.5
    if true_fsd(summary.anchor, model, data) > 1e-6:
        with pytest.raises(Unsupported, match="negative_slope"):
            summary(model)
