"""Tables with outliers, marks for missing values and heavy tails, against a plain mean."""

import copy
import re
import warnings

import pytest
import torch
from problems import mlp, moved
from torch import nn

from fsdbench.datasets import load_dataset
from fsdbench.estimators import Unsupported, fit, load

ROWS, COLUMNS = 3000, 8


class Before(nn.Module):
    """A network whose inputs pass through a function first."""

    def __init__(self, function):
        super().__init__()
        self.function, self.rest = function, mlp(COLUMNS, 24, 3).float()

    def forward(self, x):
        return self.rest(self.function(x))


NETWORKS = {
    "saturates": lambda: mlp(COLUMNS, 24, 3, activation=nn.Tanh).float(),
    "clips": lambda: Before(lambda x: x.clamp(-3, 3)),
    "takes logarithms": lambda: Before(lambda x: x.sign() * x.abs().log1p()),
}


def with_values(rows, columns, value):
    inputs = torch.randn(ROWS, COLUMNS)
    inputs[rows, columns] = value
    return inputs


TABLES = {
    "one outlier": lambda: with_values(7, 0, 1e6),
    "a mark for missing values": lambda: torch.randn(ROWS, COLUMNS).masked_fill(
        torch.rand(ROWS, COLUMNS) < 0.03, -999
    ),
    "heavy tails": lambda: torch.empty(ROWS, COLUMNS).cauchy_(),
    "skewed": lambda: torch.empty(ROWS, COLUMNS).log_normal_(0, 2),
}


def ratio(summary, anchor, inputs):
    """Estimate ÷ truth, summed over a few models."""
    models = [moved(anchor, 0.02) for _ in range(4)]
    with torch.no_grad():
        truth = sum((model(inputs) - anchor(inputs)).square().sum(1).mean() / 2 for model in models)
        return float(sum(summary(model) for model in models) / truth)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("table", TABLES)
def test_it_is_near_the_truth(table, network):
    anchor, inputs = NETWORKS[network](), TABLES[table]()
    summary = fit("mixture", anchor, inputs, samples=20_000)
    assert ratio(summary, anchor, inputs) == pytest.approx(1, abs=0.15)
    assert summary.nbytes - summary.anchor_nbytes <= 200 * 4 * COLUMNS


@pytest.mark.parametrize("size", [1e4, 1e12, 1e30])
def test_one_huge_row_leaves_the_others_their_digits(size):
    anchor, inputs = NETWORKS["saturates"](), with_values(7, slice(None), size)
    summary = fit("mixture", anchor, inputs, samples=20_000)
    assert ratio(summary, anchor, inputs) == pytest.approx(1, abs=0.1)


def test_an_outlier_is_refused_only_if_it_makes_up_much_of_the_fsd():
    anchor, inputs = mlp(100, 32, 3).float(), torch.randn(1000, 100)
    inputs[7] *= 8
    assert ratio(fit("mixture", anchor, inputs, samples=20_000), anchor, inputs) > 0.8
    inputs[7] *= 8
    with pytest.raises(Unsupported, match="Use balanced"):
        fit("mixture", anchor, inputs)


def test_draws_stay_where_a_logarithm_is_defined():
    anchor, inputs = Before(torch.log), torch.rand(ROWS, COLUMNS) ** 4 + 1e-6
    summary = fit("mixture", anchor, inputs, samples=20_000)
    assert ratio(summary, anchor, inputs) == pytest.approx(1, abs=0.1)


def test_a_fit_that_is_far_off_is_refused_with_its_factor():
    class Parity(nn.Linear):
        """Whole numbers give 0. Too many of them for a bin each, and Gaussians give the rest."""

        def forward(self, x):
            return super().forward(0.1 + (torch.pi * x).sin().abs())

    anchor = Parity(COLUMNS, 2, bias=False)
    inputs = torch.randint(-500, 500, (ROWS, COLUMNS)).float()
    with pytest.raises(Unsupported, match="Use balanced") as caught:
        fit("mixture", anchor, inputs, budget=200)
    stated = float(re.search(r"factor of (\S+)", str(caught.value))[1])
    summary = fit("mixture", anchor, inputs, samples=20_000, budget=200, max_factor=1.1 * stated)
    assert 0.5 < stated / ratio(summary, anchor, inputs) < 2 < 10 < stated


@pytest.mark.parametrize("distance", ["euclidean", "kl"])
def test_real_digits_raise_no_alarm_and_keep_the_plain_fit(distance):
    images, labels = load_dataset("permuted-mnist-5k").examples(1, "train")
    with warnings.catch_warnings(action="error"):
        summary = fit("mixture", mlp(784, 30, 10).float(), (images, labels), distance=distance)
    assert not any(name.startswith("quantiles/") for name in summary.state)


def test_quantiles_hold_no_value_of_an_example():
    anchor, inputs = NETWORKS["clips"](), TABLES["heavy tails"]()
    values = fit("mixture", anchor, inputs).state["quantiles/values"]
    ordered = inputs.sort(0).values
    assert not torch.isin(values, inputs).any()
    assert (ordered[1] < values.min(1).values).all()
    assert (values.max(1).values < ordered[-2]).all()


def test_quantiles_survive_saving_and_a_new_dtype(tmp_path):
    anchor, inputs = NETWORKS["saturates"](), TABLES["heavy tails"]()
    summary, model = fit("mixture", anchor, inputs, samples=20_000), moved(anchor, 0.02)
    assert "quantiles/values" in summary.state
    summary.save(tmp_path / "summary")
    loaded, value = load(tmp_path / "summary", anchor), summary(model).item()
    assert loaded(model).item() == value
    found = loaded.to(torch.float64)(copy.deepcopy(model).double())
    assert found.item() == pytest.approx(value, rel=0.05)
