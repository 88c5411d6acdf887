import dataclasses

import pytest
import torch
from gp_problems import (
    accuracies,
    assert_resumes,
    assert_same_loss,
    clashing_task,
    disturb,
    learn_all,
    nbytes,
    noise_task,
    scenario_of,
)
from torch.distributions import MultivariateNormal, Normal, kl_divergence
from torch.nn import functional

from fsdbench.datasets import Examples
from fsdbench.estimators import FsdError, Unsupported
from fsdbench.harness.learners.gp import algebra as gp_algebra
from fsdbench.harness.learners.gp.var_gp import VarGp, Yogi
from fsdbench.harness.learners.interface import Diverged

SMALL = VarGp(strength=0.7, epochs=3, lr=0.1, inducing=4, beta=2, kernel_draws=2, start="warm")


def rbf(x, y, h):
    return (2 * h[0] - ((x[:, None] - y) / h[1:].exp()).square().sum(2) / 2).exp()


def dense_gp(blocks, h, inputs):
    """One output's mean and variance at the inputs, and its last KL, from the joint q(u_≤t)."""
    z = torch.cat([points for points, _, _ in blocks])
    prior = rbf(z, z, h) + 1e-4 * torch.eye(len(z), dtype=torch.float64)
    mean, covariance = z.new_zeros(0), z.new_zeros(0, 0)
    for _, m, lower in blocks:
        old, new = slice(len(mean)), slice(len(mean), len(mean) + len(m))
        gain = prior[new, old] @ prior[old, old].inverse()
        p = MultivariateNormal(gain @ mean, prior[new, new] - gain @ prior[old, new])
        kl = kl_divergence(MultivariateNormal(gain @ mean + m, scale_tril=lower), p)
        cross = gain @ covariance
        below = torch.cat([cross, lower @ lower.T + cross @ gain.T], 1)
        covariance = torch.cat([torch.cat([covariance, cross.T], 1), below])
        mean = torch.cat([mean, gain @ mean + m])
    gain = rbf(inputs, z, h) @ prior.inverse()
    variance = (rbf(inputs, inputs, h) + gain @ (covariance - prior) @ gain.T).diagonal()
    return gain @ mean, variance, kl


def dense_gps(tasks, hyper, inputs):
    """Means and deviations as (draws, outputs, rows), and the mean over the draws of the KL."""
    found = [
        dense_gp([(z[c, 0], m[c, 0, :, 0], lower[c, 0]) for z, m, lower in tasks], h, inputs)
        for h in hyper
        for c in range(3)
    ]
    means, variances, kls = (torch.stack(x).unflatten(0, (-1, 3)) for x in zip(*found, strict=True))
    return means, variances.sqrt(), kls.sum(1).mean()


def stored(task, state):
    factors = gp_algebra.squares(state[f"factors/{task}"])
    return state[f"inputs/{task}"], state[f"means/{task}"], factors


def normal(mean, log_variance):
    return Normal(mean, log_variance.exp().sqrt())


@pytest.mark.parametrize(("task", "multi_head"), [(1, False), (3, False), (3, True)])
def test_the_objective_matches_the_explicit_joint_gaussian(task, multi_head):
    scenario, batch = scenario_of(multi_head=multi_head), noise_task(7)
    state = learn_all(SMALL, [noise_task(old) for old in range(1, task)], scenario)
    torch.manual_seed(0)
    variables = SMALL.initial(state, noise_task(task).inputs, 3)
    objective = SMALL.objective(variables, state, task, 50, scenario)
    disturb(variables, 0.3)
    torch.manual_seed(0)
    found = objective(batch)

    torch.manual_seed(0)
    q, raw = normal(variables.hyper_mean, variables.hyper_log_variance), variables.raw_factors
    lower = raw.tril(-1) + functional.softplus(raw) * torch.eye(4)
    earlier = [] if multi_head else [stored(old, state) for old in range(1, task)]
    blocks = [*earlier, (variables.inputs, variables.means, lower)]
    means, deviations, kl = dense_gps(blocks, q.rsample([2]), batch.inputs)
    logits = means + deviations * torch.randn(10, 2, 3, 12, dtype=torch.float64)
    fit = functional.cross_entropy(logits.flatten(0, 1), batch.labels.expand(20, -1))
    prior = normal(state["hyper/mean"], state["hyper/log_variance"]) if state else Normal(0, 1)
    expected = 50 * fit + (0.7 if state else 1) * (2 * kl_divergence(q, prior).sum() + kl)
    assert_same_loss(found, expected, variables)


@pytest.mark.parametrize("multi_head", [False, True])
def test_predictions_match_the_explicit_joint_gaussian(multi_head):
    scenario, inputs = scenario_of(multi_head=multi_head), noise_task(7).inputs
    state = learn_all(SMALL, [noise_task(task) for task in (1, 2, 3)], scenario)
    torch.manual_seed(0)
    predict = SMALL.predictor(state, 3, scenario)
    torch.manual_seed(0)
    hyper = normal(state["hyper/mean"], state["hyper/log_variance"]).rsample([3])
    noise = gp_algebra.prediction_noise(3, inputs)
    for task in (1, 2):
        blocks = [stored(old, state) for old in ([task] if multi_head else [1, 2, 3])]
        means, deviations, _ = dense_gps(blocks, hyper, inputs)
        logits = means + deviations * noise[:, None, :, None]
        torch.testing.assert_close(predict(task, inputs).exp(), logits.softmax(2).mean((0, 1)).T)


def test_yogi_follows_its_formula():
    torch.manual_seed(0)
    parameter, expected = torch.zeros(5).double(), torch.zeros(5).double()
    optimizer, first, second = Yogi([parameter], 0.1), 0, 1e-6
    for step, scale in enumerate([1, 10, 0.1, 0.01], 1):
        parameter.grad = g = scale * torch.randn(5).double()
        optimizer.step()
        first, second = 0.9 * first + 0.1 * g, second - 0.001 * (second - g**2).sign() * g**2
        expected -= 0.1 * first / (1 - 0.9**step) / ((second / (1 - 0.999**step)).sqrt() + 1e-3)
    torch.testing.assert_close(parameter, expected)


def test_it_stores_inducing_points_and_the_kernels_posterior():
    tasks = [noise_task(task, 3, shape=(1, 2, 3), dtype=torch.float32) for task in (1, 2)]
    state = learn_all(SMALL, tasks, scenario_of(shape=(1, 2, 3)))
    assert nbytes(state) == 4 * (2 * 3 * (4 * 6 + 4 + 10) + 2 * 7)
    assert SMALL.datapoints(state) == 2 * 3 * 4


@pytest.mark.parametrize(("start", "optimizer"), [("paper", "yogi"), ("warm", "adam")])
def test_a_single_head_keeps_the_classes_that_it_no_longer_sees(start, optimizer):
    scenario = scenario_of(multi_head=False, classes=4)
    first, second = clashing_task(1), clashing_task(2)
    tasks = [first, Examples(second.inputs, second.labels + 2)]
    learner = VarGp(epochs=80, lr=0.05, inducing=5, beta=1, start=start, optimizer=optimizer)
    assert min(accuracies(learner, learn_all(learner, tasks, scenario), tasks, scenario)) > 0.9


def test_it_resumes_from_its_state():
    assert_resumes(SMALL, [noise_task(task) for task in (1, 2, 3)], scenario_of(multi_head=False))


def test_a_huge_strength_gives_a_result():
    tasks = [noise_task(task, dtype=torch.float32) for task in (1, 2)]
    learner = dataclasses.replace(SMALL, strength=1e5)
    state = learn_all(learner, tasks, scenario_of(multi_head=False))
    assert all(tensor.isfinite().all() for tensor in state.values())


def test_a_kernel_without_a_factor_is_divergence():
    with pytest.raises(Diverged):  # Each inducing input comes ten times.
        learn_all(VarGp(epochs=1, inducing=30, jitter=1e-300), [noise_task(1, 3)], scenario_of())


def test_it_refuses_tokens_and_regression():
    inputs, labels = task = noise_task(1)
    with pytest.raises(Unsupported, match="int64"):
        learn_all(SMALL, [Examples(inputs.long(), labels)], scenario_of())
    with pytest.raises(Unsupported, match="squared"):
        learn_all(SMALL, [task], dataclasses.replace(scenario_of(), loss="squared"))


@pytest.mark.parametrize(
    "option", ["inducing", "kernel_lr", "beta", "jitter", "kernel_draws", "draws"]
)
def test_options_must_be_positive(option):
    with pytest.raises(FsdError, match=option):
        VarGp(**{option: 0})
