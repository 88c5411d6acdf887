"""Dtypes, and logits that strain them."""

import copy

import pytest
import torch
from expectations import PLAIN, expected, fit_small
from problems import NAMES, labelled, mlp, moved, with_gradient

from fsdbench.estimators import fit, load, true_fsd


def exactly_in(dtype, *networks):
    """Copies in `dtype`. The originals are rounded alike, and stay float64."""
    return [copy.deepcopy(network.to(dtype).double()).to(dtype) for network in networks]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("name", NAMES)
def test_float64_arrays_with_a_model_of_any_dtype(name, dtype, tmp_path):
    anchor, (inputs, labels) = mlp(4, 6, 3), labelled(30)
    model = moved(anchor)
    old, new = exactly_in(dtype, anchor, model)
    summary = fit_small(name, old, (inputs.numpy(), labels.numpy()))
    found = summary(new, draw=0)
    assert found.dtype == torch.promote_types(dtype, torch.float32)
    summary.save(tmp_path / "file")
    assert load(tmp_path / "file", new)(new) == found
    found = with_gradient(found, new)
    plain = expected(summary.to(torch.float64), anchor, model, (inputs, labels))
    plain = with_gradient(plain, model)
    roundings = 32 if name == "ekfac" else 8  # Its eigenvectors are rounded too.
    assert (found - plain).norm() < roundings * torch.finfo(dtype).eps * plain.norm()


@pytest.mark.parametrize("name", ["exact", "ewc", "kfac", "ekfac", "layerwise", "bgln-d"])
def test_sums_over_many_rows_do_not_stall_in_bfloat16(name):
    anchor, (inputs, labels) = mlp(4, 6, 3), labelled(12)
    model, inputs = moved(anchor), inputs.bfloat16().double()
    old, new = exactly_in(torch.bfloat16, anchor, model)
    few, many = fit(name, old, inputs), fit(name, old, inputs.repeat(3000, 1))
    assert many(new).item() == pytest.approx(few(new).item(), rel=1e-4)
    plain = expected(few, anchor, model, (inputs, labels)).item()
    assert many(new).item() == pytest.approx(plain, rel=0.02)


@pytest.mark.parametrize("name", sorted(PLAIN.keys() - {"weights"}))
def test_kl_on_confident_logits_in_float32(name):
    anchor, (inputs, _) = mlp(4, 6, 3), labelled(30)
    with torch.no_grad():
        anchor[2].weight *= 30 / anchor(inputs).abs().max()
    model = moved(anchor)
    old, new = exactly_in(torch.float32, anchor, model)
    assert anchor(inputs).abs().max() > 25
    plain = with_gradient(PLAIN[name](anchor, model, inputs, distance="kl"), model)
    found = with_gradient(fit(name, old, inputs, distance="kl")(new), new)
    assert (found - plain).norm() < 1e-4 * plain.norm()
    truth = PLAIN["exact"](anchor, model, inputs, distance="kl").item()
    assert true_fsd(old, new, inputs, distance="kl") == pytest.approx(truth, rel=1e-4)
