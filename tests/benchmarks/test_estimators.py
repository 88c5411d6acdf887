"""Fit, value, and value with gradient, for every registered estimator."""

from functools import cache

import pytest
import torch
from speed_problems import ROWS, calls_a_round, gradient_of, plain_pass, problem

from fsdbench.estimators import Unsupported, available, fit

NETWORKS = pytest.mark.parametrize("network", ["mlp", "cnn"])


def new_summary(estimator, network):
    anchor, _, data = problem(network)
    options = {"samples": ROWS} if hasattr(available()[estimator], "samples") else {}
    try:
        return fit(estimator, anchor, data, **options)
    except Unsupported as refusal:
        pytest.skip(str(refusal))


summary_of = cache(new_summary)


@NETWORKS
def test_floor(timed, network):
    assert timed(plain_pass(network), 32, network=network)[0].any()


@NETWORKS
def test_fit(timed, estimator, network):
    summary = timed(lambda: new_summary(estimator, network), rounds=6, network=network)
    assert summary.count == len(problem(network).data.inputs)


@NETWORKS
def test_value(timed, estimator, network):
    summary, model = summary_of(estimator, network), problem(network).model
    value = torch.no_grad()(lambda: summary(model))
    assert timed(value, calls_a_round(summary.estimator), 6, network) > 0


@NETWORKS
def test_gradient(timed, estimator, network):
    summary, model = summary_of(estimator, network), problem(network).model
    calls = calls_a_round(summary.estimator)
    assert timed(lambda: gradient_of(summary(model), model), calls, 6, network)[0].any()
