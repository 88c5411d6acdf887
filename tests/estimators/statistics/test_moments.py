import pytest
import torch
from problems import labelled, mlp

from fsdbench.estimators import Unsupported, fit


def test_a_large_mean_costs_no_precision():
    inputs = 1e9 + torch.randn(1200, 3, dtype=torch.float64)
    found = fit("bgln-d", mlp(3, 2), inputs).state["covariance"][0]
    torch.testing.assert_close(found, torch.cov((inputs - 1e9).T, correction=0))


def test_draws_keep_a_singular_covariance_without_jitter():
    anchor, (inputs, _) = mlp(4, 5, 3), labelled(500)
    inputs[:, 3] = inputs[:, 1] - inputs[:, 2]
    summary = fit("bgln-s", anchor, inputs, samples=50_000)
    drawn = summary.estimator.probe(summary.state, anchor, summary.context.at(0)).inputs
    assert (drawn[:, 0] == 0.25).all()
    assert (drawn[:, 3] - drawn[:, 1] + drawn[:, 2]).abs().max() < 1e-6
    torch.testing.assert_close(torch.cov(drawn.T), torch.cov(inputs.T), rtol=0.03, atol=0.03)


def test_a_covariance_that_cannot_fit_is_refused_before_it_is_allocated():
    anchor, inputs = mlp(150_528, 2), torch.rand(10, 150_528)
    with pytest.raises(Unsupported, match=r"181,269,430,272 bytes.*-var"):
        fit("bgln-s", anchor, inputs)
    assert fit("bgln-s-var", anchor, inputs).count == 10
