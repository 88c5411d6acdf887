"""The mixture under distances whose Hessian varies."""

import pytest
import torch
from problems import labelled, mlp, moved, with_gradient
from tables import classifier, factor_of, mean_factor

from fsdbench.estimators import Penalty, Unsupported, fit
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.mixture.candidates import Candidates
from fsdbench.estimators.statistics import calibration, uncertainty


def unweighted(monkeypatch):
    monkeypatch.setattr(Candidates, "_weighted", lambda _, state: state)


@pytest.mark.parametrize("name", ["kl", "probability", "bernoulli-kl", "cosine"])
def test_uncertainty_is_the_trace_of_the_hessian(name):
    outputs, distance = 3 * torch.randn(20, 2, 5).double(), Distance(name)
    expected = [
        torch.autograd.functional.hessian(lambda z, row=row: distance(row, z), row)
        .view(10, 10)
        .trace()
        for row in outputs.split(1)
    ]
    found = uncertainty.uncertainty(outputs, distance)
    torch.testing.assert_close(found, torch.stack(expected), rtol=0.02, atol=0)
    assert uncertainty.hessian_varies(outputs, distance)


def test_with_many_classes_it_is_near_the_trace():
    outputs = 4 * torch.randn(200, 300).double()
    ratios = uncertainty.uncertainty(outputs, Distance("kl")) / (
        1 - outputs.softmax(1).square().sum(1)
    )
    assert ratios.mean() == pytest.approx(1, abs=0.05)
    assert ratios.log().std() < 0.25


def test_weighted_draws_have_the_datas_shares_and_mean():
    wanted, drawn = (
        (3 * torch.randn(2000).double() - 8).exp(),
        (2 * torch.randn(50_000).double() - 5).exp(),
    )
    state = calibration.calibrate(wanted, torch.ones(2000).double(), drawn)
    weights = calibration.calibrated_weights(state, drawn)
    assert weights.mean() == pytest.approx(1, rel=1e-4)
    assert (weights * drawn).mean() == pytest.approx(wanted.mean().item(), rel=0.01)
    for edge in state["uncertainty/edges"][1:].tolist():
        share = (wanted.log() >= edge).double().mean()
        assert (weights * (drawn.log() >= edge)).mean() == pytest.approx(share.item(), rel=1e-4)
    counts = torch.bucketize(wanted.log(), state["uncertainty/edges"][1:].double()).bincount()
    assert counts.min() >= 10


def test_the_euclidean_distance_gets_no_weights():
    assert not any("uncertainty" in name for name in fit("mixture", mlp(4, 3), labelled(300)).state)


def test_on_digits_the_weights_halve_the_error(monkeypatch):
    problem = classifier("digits")
    weighted = mean_factor(problem, "mixture", samples=20_000)
    unweighted(monkeypatch)
    assert weighted - 1 < (mean_factor(problem, "mixture", samples=20_000, max_factor=None) - 1) / 2


@pytest.mark.parametrize("bias", [1.4, 1 / 1.4])
def test_the_check_sees_a_factor_of_1_4(bias, monkeypatch):
    def biased(*arguments, right=calibration.calibrated_weights):
        return bias * right(*arguments)

    monkeypatch.setattr("fsdbench.estimators.statistics.calibration.calibrated_weights", biased)
    with pytest.raises(Unsupported, match=r"factor of 1\.[3-6].*Use balanced"):
        mean_factor(classifier("digits"), "mixture")


@pytest.mark.parametrize("name", ["wine", "breast_cancer"])
def test_small_tables_are_within_the_bound_or_refused(name):
    assert mean_factor(classifier(name), "mixture", samples=20_000, max_factor=None) < 2
    try:
        assert mean_factor(classifier(name), "mixture", samples=20_000) < 1.3
    except Unsupported as refusal:
        assert "Use balanced" in str(refusal)  # noqa: PT017


def test_the_gradient_is_less_noisy_than_without_weights(monkeypatch):
    anchor, data, models, _ = classifier("digits")

    def noise():
        summary = fit("mixture", anchor, data, distance="kl", reuse=1, max_factor=None)
        gradients = torch.stack([with_gradient(summary(models[2]), models[2]) for _ in range(100)])
        return gradients.var(0).sum() / gradients.mean(0).square().sum()

    weighted = noise()
    unweighted(monkeypatch)
    assert weighted < noise()


def test_few_draws_and_a_shared_pool_have_the_same_mean():
    anchor, data, *_ = classifier("digits")
    model, fits = moved(anchor, 0.2), {"distance": "kl", "reuse": 1}
    expected = fit("mixture", anchor, data, samples=50_000, **fits)(model).item()
    summary = fit("mixture", anchor, data, **fits)
    for samples in (1, 7, 32):
        penalty = Penalty(summary, samples=samples)
        with torch.no_grad():
            found = torch.stack([penalty(model) for _ in range(1000 // min(samples, 4))])
        assert abs(found.mean() - expected) < 4 * found.std() / len(found) ** 0.5 + 0.02 * expected


def test_another_anchor_gets_weights_of_its_own():
    anchor, data, models, truths = classifier("digits")
    summary = fit("mixture", anchor, data, distance="kl", samples=20_000)
    assert factor_of(summary.with_anchor(anchor), models, truths) < 1.15
    # With half the logits, every input lies in another bin.
    cooler = moved(anchor, 0)
    with torch.no_grad():
        for parameter in cooler[2].parameters():
            parameter /= 2
    models = [moved(cooler, 0.01) for _ in range(8)]
    exact = fit("exact", cooler, data, distance="kl")
    truths = torch.tensor([exact(model).item() for model in models])
    assert factor_of(summary.with_anchor(cooler), models, truths) < 1.1
