"""The library on a GPU, against the same call on the CPU."""

import copy

import pytest
import torch
from problems import NAMES, labelled, mlp, moved, with_gradient
from torch import nn
from transformers_zoo import bert, gpt2, kl_per_token, padded, sentences

from fsdbench.estimators import (
    FsdError,
    Penalty,
    drift,
    drift_by_layer,
    fit,
    load,
    merge,
    minimize,
    true_fsd,
)

GPU = "cuda"
pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore::fsdbench.estimators.FarOffWarning"),
]


def on_gpu(*networks):
    return [copy.deepcopy(network).to(GPU) for network in networks]


def mean_of(estimate, model, calls=32):
    return sum(with_gradient(estimate(model), model).cpu() for _ in range(calls)) / calls


def assert_near(found, expected, share=0.25):
    """In value and gradient. A GPU draws other random numbers."""
    assert found[0].item() == pytest.approx(expected[0].item(), rel=share)
    assert (found - expected).norm() < share * expected.norm()


def cnn():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 6 * 6, 3))


@pytest.mark.parametrize("data_device", ["cpu", GPU])
@pytest.mark.parametrize("name", NAMES)
def test_a_fit_and_its_file(name, data_device, tmp_path):
    anchor, (inputs, labels) = mlp(4, 6, 3), labelled(150)
    model = moved(anchor)
    expected = mean_of(fit(name, anchor, (inputs, labels)), model)
    there, moved_there = on_gpu(anchor, model)
    summary = fit(name, there, (inputs.to(data_device), labels.to(data_device)))
    assert summary(moved_there).device == moved_there[0].weight.device
    assert_near(mean_of(summary, moved_there), expected)
    summary.save(tmp_path / "summary")
    assert_near(mean_of(load(tmp_path / "summary", model), model), expected)


@pytest.mark.parametrize(
    "name",
    [
        *("mixture", "bgln-s", "ntk", "laftr", "ewc", "kfac", "ekfac", "layerwise"),
        *("coreset[augment=true]", "balanced[augment=true]", "synthetic[augment=true,steps=5]"),
    ],
)
def test_images(name):
    anchor, images = cnn(), torch.rand(400, 3, 8, 8)
    model = moved(anchor, 0.01)
    expected = mean_of(fit(name, anchor, images, distance="kl"), model)
    there, moved_there = on_gpu(anchor, model)
    assert_near(mean_of(fit(name, there, images, distance="kl"), moved_there), expected)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        *((name, make) for name in ("exact", "balanced", "ngram", "ewc") for make in (gpt2, bert)),
        ("self-sample", gpt2),
    ],
)
def test_padded_text(name, make):
    anchor, data = make(), padded(sentences(300))
    model = moved(anchor, 0.02)
    expected = mean_of(fit(name, anchor, data), model)
    there, moved_there = on_gpu(anchor, model)
    assert_near(mean_of(fit(name, there, data), moved_there), expected)


@pytest.mark.parametrize("side", ["left", "right"])
def test_drift_leaves_out_the_padding_and_finds_the_labels(side):
    anchor, rows = gpt2(), sentences(30)
    model, data = moved(anchor, 0.05), padded(rows, side)
    networks = on_gpu(anchor, model)
    found = drift(*networks, data).mean
    assert found == pytest.approx(kl_per_token(anchor, model, rows).item(), rel=1e-3)
    data["labels"] = data["input_ids"].masked_fill(data["attention_mask"] == 0, -100)
    expected = drift(anchor, model, data).mean
    assert drift(*networks, data).mean == pytest.approx(expected, rel=1e-3)


def test_a_small_drift_keeps_its_digits_in_every_layer():
    anchor, images = cnn(), torch.rand(200, 3, 8, 8)
    model = moved(anchor, 1e-4)
    networks, exact = on_gpu(anchor, model), (anchor.double(), model.double(), images.double())
    assert true_fsd(*networks, images) == pytest.approx(true_fsd(*exact), rel=1e-2)
    assert drift_by_layer(*networks, images) == pytest.approx(drift_by_layer(*exact), rel=1e-2)


def test_screening_keeps_a_far_out_row_out_of_the_summary():
    (anchor,), inputs = on_gpu(mlp(4, 6, 3)), torch.randn(2000, 4).double()
    model = moved(anchor)
    expected = mean_of(fit("bgln-s", anchor, inputs), model)
    inputs[0] = 1e4
    assert_near(mean_of(fit("bgln-s[max_factor=none]", anchor, inputs), model), expected)
    with pytest.raises(FsdError, match="max_factor"):
        fit("bgln-s", anchor, inputs)


@pytest.mark.parametrize("samples", [None, 256])
def test_a_penalty_moves_sums_and_restores(samples):
    anchor, data = mlp(4, 6, 3), labelled(150)
    model, names = moved(anchor), ["mixture", "bgln-s", "coreset", "kfac"]
    penalty = Penalty(*(fit(name, anchor, data) for name in names), samples=samples)
    expected = mean_of(penalty, model)
    penalty.to(GPU), model.to(GPU)
    assert_near(mean_of(penalty, model), expected)
    restored = Penalty(samples=samples)
    restored.load_state_dict(penalty.state_dict())
    assert_near(mean_of(restored, model), expected)


def test_a_penalty_holds_its_target():
    anchor, model = on_gpu(*[mlp(4, 6, 3)] * 2)
    inputs = labelled(150)[0].to(GPU)
    penalty = Penalty(fit("coreset", anchor, inputs), target=0.05)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(600):
        optimizer.zero_grad()
        ((model(inputs) - 3).square().mean() + penalty(model)).backward()
        optimizer.step()
    assert true_fsd(anchor, model, inputs) == pytest.approx(0.05, rel=0.5)


def test_a_call_on_another_device_is_refused():
    anchor = mlp(4, 6, 3)
    with pytest.raises(FsdError, match=r"summary\.to"):
        fit("coreset", anchor, labelled())(*on_gpu(anchor))


@pytest.mark.parametrize("name", ["mixture", "coreset", "kfac"])
def test_minimize_and_merge(name):
    (anchor,), inputs = on_gpu(mlp(4, 16, 3)), torch.randn(400, 4).double()
    summary, model = fit(name, anchor, inputs), moved(anchor, 0.1)
    before = true_fsd(anchor, model, inputs)
    minimize(model, summary, steps=200)
    assert true_fsd(anchor, model, inputs) < before / 3

    experts = [(moved(anchor, 0.1), inputs + shift) for shift in (-3, 3)]
    merged = merge(*(fit(name, *expert) for expert in experts), steps=200)
    average = copy.deepcopy(anchor)
    vectors = [nn.utils.parameters_to_vector(expert.parameters()) for expert, _ in experts]
    nn.utils.vector_to_parameters(sum(vectors) / 2, average.parameters())
    ours, theirs = (sum(true_fsd(e, m, x) for e, x in experts) for m in (merged, average))
    assert ours < theirs
