"""The mixture against the data's own moments, closed forms and the true FSD."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from problems import labelled, mlp, moved
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fsdbench.estimators import FsdError, Unsupported, fit, true_fsd
from fsdbench.estimators.basics.distinct import MIN_EXAMPLES
from fsdbench.estimators.mixture import fit as mixture_fit
from fsdbench.estimators.mixture.fit import cluster
from fsdbench.harness.engine.meters import Meter


def draws(summary, draw=0):
    context = summary.context.at(draw)
    return summary.estimator.probe(summary.state, summary.anchor, context).inputs


def stored(summary):
    return summary.nbytes - summary.anchor_nbytes


def blobs(rows=3000, features=6, count=4):
    which = torch.multinomial(torch.arange(1.0, count + 1), rows, replacement=True)
    mixing = torch.randn(count, features, features).double() / 3
    noise = (torch.randn(rows, 1, features).double() @ mixing[which])[:, 0]
    return 5 * torch.randn(count, features).double()[which] + noise, which


def test_draws_have_each_columns_moments_whatever_its_unit():
    inputs, labels = blobs()
    inputs = inputs * torch.tensor([1e-4, 1, 1e5, 1, 1, 0]) + torch.tensor([0, 1e6, 0, 0, 0, 0.3])
    drawn = draws(fit("mixture", mlp(6, 3), (inputs, labels), samples=100_000))
    assert (drawn[:, 5] == inputs[0, 5]).all()
    real, drawn = ((x[:, :5] - inputs.mean(0)[:5]) / inputs.std(0)[:5] for x in (inputs, drawn))
    torch.testing.assert_close(drawn.mean(0), real.mean(0), rtol=0, atol=0.01)
    torch.testing.assert_close(drawn.T.cov(), real.T.cov(), rtol=0, atol=0.02)


@pytest.mark.parametrize("features", [40, 1100], ids=["dense", "by subspace iteration"])
def test_a_narrow_basis_keeps_the_leading_axes_and_every_variance(features):
    axes = torch.randn(3, features).double()
    inputs = torch.randn(1500, 3).double() @ axes + 0.5 * torch.randn(1500, features)
    drawn = draws(fit("mixture", mlp(features, 2), inputs, basis=3, samples=8000))
    torch.testing.assert_close(drawn.var(0), inputs.var(0), rtol=0.12, atol=0)
    leading = torch.linalg.svd(inputs - inputs.mean(0), full_matrices=False).Vh[:3].T
    torch.testing.assert_close(
        (drawn @ leading).var(0), (inputs @ leading).var(0), rtol=0.1, atol=0
    )


def test_for_a_linear_network_it_gives_the_closed_form():
    inputs, labels = blobs()
    model = moved(anchor := mlp(6, 3))
    with torch.no_grad():
        step, shift = model[0].weight - anchor[0].weight, model[0].bias - anchor[0].bias
        spread = (step @ inputs.T.cov(correction=0) @ step.T).trace()
        expected = ((step @ inputs.mean(0) + shift).square().sum() + spread) / 2
    found = fit("mixture", anchor, (inputs, labels), samples=50_000)(model)
    assert found.item() == pytest.approx(expected.item(), rel=0.01)


@pytest.mark.parametrize("distance", ["euclidean", "kl"])
@pytest.mark.parametrize("has_labels", [True, False])
def test_it_is_near_the_truth_where_one_gaussian_is_not(distance, has_labels):
    inputs, labels = blobs()
    data, anchor = (inputs, labels) if has_labels else inputs, mlp(6, 20, 3, activation=nn.Tanh)
    models = [moved(anchor) for _ in range(5)]
    truths = torch.tensor([true_fsd(anchor, model, data, distance=distance) for model in models])

    def worst(**options):
        summary = fit("mixture", anchor, data, distance=distance, samples=20_000, **options)
        return (
            (torch.tensor([summary(model).item() for model in models]) / truths).log().abs().max()
        )

    assert worst() < 0.03 < worst(components=1, max_factor=None) / 3


def test_mirrored_stratified_draws_vary_less_than_real_minibatches():
    data, anchor = blobs(), mlp(6, 20, 3)
    model = moved(anchor)
    spreads = [
        torch.tensor([summary(model).item() for _ in range(100)]).std()
        for summary in (fit(n, anchor, data, samples=64, reuse=1) for n in ("mixture", "exact"))
    ]
    assert spreads[0] < spreads[1] / 2


@pytest.mark.parametrize("samples", [1, 3])
def test_an_odd_number_of_draws_favours_no_class(samples):
    labels = (torch.arange(200) >= 150).long()
    inputs = 10 * labels[:, None] + torch.rand(200, 2).double()
    summary = fit("mixture", mlp(2, 2), (inputs, labels), samples=samples, reuse=1)
    drawn = torch.cat([draws(summary, k) for k in range(1500)])
    assert len(drawn) == 1500 * samples
    assert (drawn[:, 0] > 5).double().mean() == pytest.approx(0.25, abs=0.03)


@given(
    st.integers(1, 60),
    st.integers(12, 300),
    st.integers(1, 40),
    st.none() | st.integers(1000, 20_000),
    st.none() | st.integers(0, 5),
)
def test_the_state_stays_within_the_budget(features, rows, classes, budget, rank):
    torch.manual_seed(0)
    data = torch.randn(rows, features), torch.randint(classes, (rows,))
    summary = fit(
        "mixture", nn.Linear(features, 2), data, budget=budget, rank=rank, max_factor=None
    )
    assert stored(summary) <= (budget or 200 * 4 * features)
    assert draws(summary).isfinite().all()


def test_a_budget_is_used_and_one_too_small_states_the_need():
    data, anchor = torch.randn(5000, 100), nn.Linear(100, 2)
    assert stored(fit("mixture", anchor, data, budget=20_000)) > 19_000
    with pytest.raises(Unsupported, match=r"600 bytes is too small.* needs 726"):
        fit("mixture", anchor, data, budget=600)
    assert stored(fit("mixture", anchor, data, budget=726)) == 726
    with pytest.raises(Unsupported, match="with the sizes given"):
        fit("mixture", anchor, data, budget=2000, components=50, rank=10)


def test_given_sizes_are_kept():
    summary = fit("mixture", mlp(6, 3), blobs(), components=7, rank=2, basis=5)
    assert summary.state["components"].shape == (7, 2 + 2, 5)
    with pytest.raises(FsdError, match="'rank' must be at least 0"):
        fit("mixture", mlp(6, 3), blobs(), rank=-1)


@pytest.mark.parametrize("copies", [1, 30], ids=["alone", "repeated"])
def test_an_outlier_with_a_class_of_its_own_is_not_given_away(copies):
    inputs, labels = blobs(400)
    secret = torch.full((copies, 6), 40.0).double()
    data = torch.cat([inputs, secret]), torch.cat([labels, torch.full((copies,), 9)])
    summary = fit("mixture", mlp(6, 3), data, components=400, samples=2000, max_factor=None)
    centres = draws(summary).unflatten(0, (-1, 2)).mean(1)
    assert (centres - secret[0]).norm(dim=1).min() > 10
    assert (summary.state["share"] * summary.count).min().round() >= MIN_EXAMPLES


def test_clusters_follow_classes_and_then_the_points():
    centres = torch.tensor([0.0, 100, 200, 300]).repeat_interleave(20)
    points = centres[:, None] + torch.rand(80, 2)
    classes = (torch.arange(80) % 2) * 7
    assert cluster(points, classes, 2, 0).tolist() == (classes // 7).tolist()
    pairs = torch.stack([cluster(points, classes, 8, 0), centres.long() + classes], 1)
    assert len(pairs.unique(dim=0)) == len(pairs[:, 0].unique()) == 8


@pytest.mark.parametrize("rows", [[0], range(9), [*range(9)] * 50])
def test_too_few_different_examples_are_refused(rows):
    with pytest.raises(Unsupported, match="10 different"):
        fit("mixture", mlp(4, 3), torch.randn(9, 4)[[*rows]])


def test_what_gaussians_cannot_stand_for_is_refused():
    class Logarithm(nn.Linear):
        def forward(self, x):
            return super().forward(x.log())

    with pytest.raises(Unsupported, match="NaN on drawn inputs"):
        fit("mixture", Logarithm(3, 2), torch.rand(30, 3) ** 4 + 1e-6)
    with pytest.raises(Unsupported, match=r"torch\.int64"):
        fit("mixture", nn.Embedding(9, 2), torch.randint(9, (50, 3)))


def test_the_order_of_the_rows_changes_nothing():
    data, anchor = labelled(700), mlp(4, 5, 3)
    model, shuffled = moved(anchor), DataLoader(TensorDataset(*data), 7, shuffle=True)
    values = [fit("mixture", anchor, rows)(model).item() for rows in (data, shuffled)]
    assert values[0] == pytest.approx(values[1], rel=1e-5)


def test_components_from_a_share_of_the_rows_still_fit(monkeypatch):
    monkeypatch.setattr(mixture_fit, "_MAX_COORDINATES", 6 * 5000)
    data, anchor = blobs(20_000), mlp(6, 20, 3)
    summary, model = fit("mixture", anchor, data, samples=20_000), moved(anchor)
    whole = fit("mixture", anchor, data[0][:5000], components=5000).state["share"]
    thinned = fit("mixture", anchor, data[0], components=5000).state["share"]
    assert len(thinned) == pytest.approx(len(whole), rel=0.2)
    assert summary(model).item() == pytest.approx(true_fsd(anchor, model, data), rel=0.06)


def test_wide_inputs_take_memory_in_proportion_to_their_width():
    d = 3 * 100 * 100
    rows = TensorDataset(torch.rand(40, d).repeat(40, 1))
    with Meter() as meter:
        fit("mixture", nn.Linear(d, 2), rows, basis=8)
    assert meter.peak_nbytes < 6 * (512 * d * 4) < d * d * 4 / 9
