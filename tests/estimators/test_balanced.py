import oracles
import pytest
import torch
from problems import assert_same, labelled, mlp, moved
from tables import classifier, mean_factor
from torch import nn
from transformers_zoo import bert, gpt2, padded, sentences

from fsdbench.estimators import fit, true_fsd
from fsdbench.estimators.statistics.examples import unpack
from fsdbench.estimators.statistics.sampling import balanced_sample, chances_of


def test_it_is_a_weighted_mean_over_different_examples():
    model, (inputs, _) = moved(anchor := mlp(4, 5, 3)), labelled(300)
    summary = fit("balanced", anchor, inputs, distance="kl", size=7)
    rows, weights = unpack(summary.state), summary.state["weights"]
    assert len(rows.unique(dim=0)) == 7
    assert torch.cdist(rows, inputs).amin(1).max() < 1e-6
    each = torch.stack([oracles.true_fsd(anchor, model, x, distance="kl") for x in rows.split(1)])
    assert summary(model).item() == pytest.approx((each @ weights.double()).item() / 7, rel=1e-6)


def test_with_room_for_all_it_is_exact():
    model, (inputs, _) = moved(anchor := mlp(4, 5, 3)), labelled(30)
    assert_same(
        fit("balanced", anchor, inputs)(model), oracles.true_fsd(anchor, model, inputs), model
    )


@pytest.mark.parametrize("name", ["digits", "breast_cancer"])
def test_under_kl_it_has_under_half_a_coresets_error(name):
    problem = classifier(name)
    errors = [
        sum(mean_factor(problem, method, seed=seed) - 1 for seed in range(4))
        for method in ("balanced[size=60]", "coreset[size=60]")
    ]
    assert errors[0] < errors[1] / 2


def test_it_finds_the_one_outlier_that_makes_up_the_fsd():
    inputs, anchor = torch.randn(5000, 8).double(), mlp(8, 16, 3)
    inputs[11] *= 1000
    model = moved(anchor, 0.05)
    found = fit("balanced", anchor, inputs, size=20)(model).item()
    assert found == pytest.approx(true_fsd(anchor, model, inputs), rel=0.05)


@pytest.mark.parametrize("make", [gpt2, bert])
def test_it_takes_padded_text(make):
    anchor, data = make(), padded(sentences(300))
    model = moved(anchor, 0.05)
    found = fit("balanced", anchor, data, size=40)(model).item()
    assert found == pytest.approx(true_fsd(anchor, model, data), rel=0.1)


@pytest.mark.parametrize("rows", [3200, 30_000])
def test_a_fit_takes_ten_passes_over_a_bounded_sample(rows):
    seen = []

    class Counted(nn.Linear):
        def forward(self, x):
            seen.append(len(x))
            return super().forward(x)

    fit("balanced", Counted(4, 3), torch.randn(rows, 4), size=100, distance="kl")
    assert 9 * 3200 < sum(seen) < 10 * 3200


def test_a_network_that_no_change_moves_gets_even_weights():
    class Unmoved(nn.Linear):
        def forward(self, x):
            return x

    weights = fit("balanced", Unmoved(4, 3), torch.randn(100, 4), size=10).state["weights"]
    torch.testing.assert_close(weights, torch.ones(10))


def test_chances_follow_the_sizes_until_they_are_certain():
    found = chances_of(torch.tensor([1.0, 100, 2, 10, 1]), 3)
    torch.testing.assert_close(found, torch.tensor([0.25, 1, 0.5, 1, 0.25]))


def test_swaps_bring_the_weighted_means_near():
    features, sizes = torch.randn(2000, 5), torch.rand(2000).double() + 0.5
    shares = torch.full((2000,), 1 / 2000).double()
    rows, weights = balanced_sample(features, shares, sizes, 40, torch.Generator().manual_seed(0))
    assert len(rows.unique()) == 40
    assert weights @ sizes[rows] == pytest.approx(sizes.mean())
    assert (weights.float() @ features[rows] - features.mean(0)).norm() < 0.1 * (5 / 40) ** 0.5
