import dataclasses
import itertools

import pytest
import torch
from gp_problems import (
    accuracies,
    assert_resumes,
    assert_same_loss,
    clashing_task,
    disturb,
    learn_all,
    mlp,
    nbytes,
    noise_task,
    scenario_of,
)
from torch import nn
from torch.distributions import MultivariateNormal, kl_divergence
from torch.nn import functional

from fsdbench.estimators import FsdError, Unsupported
from fsdbench.harness.learners.gp import algebra as gp_algebra
from fsdbench.harness.learners.gp.frcl import Frcl, feature_network, inducing_rows
from fsdbench.harness.learners.gp.memory import recall
from fsdbench.harness.learners.interface import Diverged


def with_dropout(outputs):
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Dropout(0.5), nn.Linear(6, outputs))


def features(body, inputs):
    return torch.cat([body(inputs), torch.ones(len(inputs), 1)], 1)


def kernel(rows):
    return rows @ rows.mT + 1e-3 * torch.eye(rows.shape[-2], dtype=torch.float64)


def belief(task, state):
    roots = gp_algebra.squares(state[f"factors/{task}"])
    return MultivariateNormal(state[f"means/{task}"], scale_tril=roots)


@pytest.mark.parametrize("build", [mlp, with_dropout])
def test_the_objective_matches_explicit_gaussians(build):
    scenario, batch = scenario_of(build), noise_task(3)
    learner = Frcl(strength=0.7, epochs=3, lr=0.05, size=9, swaps=3, draws=4)
    state = learn_all(learner, [noise_task(1, 5), noise_task(2)], scenario)
    body = feature_network(state, scenario, batch.inputs).train()
    means, factors = torch.randn(3, 7).double(), torch.randn(3, 7, 7).double()
    parameters = [*body.parameters(), means.requires_grad_(), factors.requires_grad_()]
    objective = learner.objective(body, means, factors, state, 3, 50)
    disturb(parameters)
    torch.manual_seed(0)
    found = objective(batch)

    torch.manual_seed(0)
    phi, covariances = features(body, batch.inputs), factors.tril() @ factors.tril().mT
    deviations = torch.einsum("ni,cij,nj->cn", phi, covariances, phi).sqrt()
    logits = means @ phi.T + deviations * torch.randn(4, 3, 12, dtype=torch.float64)
    expected = 50 * functional.cross_entropy(logits, batch.labels.expand(4, -1))
    lower = factors.tril() * factors.diagonal(dim1=1, dim2=2).sign()[:, None]
    prior = MultivariateNormal(torch.zeros(7).double(), torch.eye(7).double())
    expected += kl_divergence(MultivariateNormal(means, scale_tril=lower), prior).sum()
    for task in (1, 2):
        gram = kernel(features(body.eval(), recall(task, state)))
        prior = MultivariateNormal(torch.zeros(len(gram)).double(), gram)
        expected += 0.7 * kl_divergence(belief(task, state), prior).sum()
    assert_same_loss(found, expected / 50, parameters)


def test_a_task_leaves_its_weights_posterior_at_the_inducing_inputs(monkeypatch):
    seen, objective = [], Frcl.objective
    monkeypatch.setattr(Frcl, "objective", lambda *given: seen.extend(given) or objective(*given))
    state = learn_all(Frcl(epochs=5, lr=0.1, size=4, swaps=3), [noise_task(1)], scenario_of())
    body, means, factors = seen[1:4]
    phi = features(body, recall(1, state))
    torch.testing.assert_close(belief(1, state).mean, means @ phi.T)
    torch.testing.assert_close(belief(1, state).covariance_matrix, kernel(phi @ factors.tril()))


def test_predictions_are_the_gp_conditional():
    scenario, inputs = scenario_of(with_dropout), noise_task(9).inputs
    learner = Frcl(epochs=3, lr=0.05, size=4, swaps=0)
    state = learn_all(learner, [noise_task(1), noise_task(2)], scenario)
    torch.manual_seed(0)
    predict = learner.predictor(state, 2, scenario)
    torch.manual_seed(0)
    noise = gp_algebra.prediction_noise(3, inputs)
    body = feature_network(state, scenario, inputs).eval()
    for task in (1, 2):
        phi, inducing = features(body, inputs), features(body, recall(task, state))
        gain, q = phi @ inducing.T @ kernel(inducing).inverse(), belief(task, state)
        covariances = phi @ phi.T + gain @ (q.covariance_matrix - kernel(inducing)) @ gain.T
        deviations = covariances.diagonal(dim1=1, dim2=2).sqrt().T
        logits = gain @ q.mean.T + deviations * noise[:, None]
        torch.testing.assert_close(predict(task, inputs).exp(), logits.softmax(2).mean(0))


def test_swaps_end_where_no_swap_lowers_the_trace():
    phi = noise_task(1, 9).inputs

    def trace(rows):
        cross = phi @ phi[rows].T
        return (phi @ phi.T - cross @ kernel(phi[rows]).inverse() @ cross.T).trace()

    torch.manual_seed(0)
    chosen = inducing_rows(phi, 2, 200, 1e-3).tolist()
    assert len(set(chosen)) == 2
    for kept, other in itertools.product(chosen, range(9)):
        assert trace(chosen) <= trace([kept, other]) + 1e-9


def test_it_stores_the_body_and_each_tasks_gaussians():
    tasks = [noise_task(task, dtype=torch.float32) for task in (1, 2)]
    learner = Frcl(epochs=1, size=5, swaps=2)
    state = learn_all(learner, tasks, scenario_of(dtype=torch.float32))
    assert nbytes(state) == 4 * (5 * 8 + 9 * 6 + 2 * (5 * 4 + 3 * 5 + 3 * 15))
    assert learner.datapoints(state) == 10


def test_it_keeps_a_task_whose_features_drift():
    def narrow(outputs):
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2), nn.Linear(2, outputs))

    scenario = scenario_of(narrow, classes=2, dtype=torch.float32)
    tasks = [clashing_task(1), clashing_task(2)]
    learner = Frcl(epochs=150, lr=0.03, size=10, swaps=20)
    state = learn_all(learner, tasks, scenario)
    assert min(accuracies(learner, state, tasks, scenario)) > 0.95
    loose = learn_all(dataclasses.replace(learner, strength=0), tasks, scenario)
    inputs, labels = tasks[0]
    held, lost = (learner.predictor(each, 2, scenario)(1, inputs) for each in (state, loose))
    assert functional.nll_loss(held, labels) < 0.5 * functional.nll_loss(lost, labels)


def test_it_resumes_from_its_state():
    tasks = [noise_task(task) for task in (1, 2, 3)]
    assert_resumes(Frcl(epochs=2, size=4, swaps=5), tasks, scenario_of(with_dropout))


def test_a_huge_strength_gives_a_result():
    tasks = [noise_task(task, dtype=torch.float32) for task in (1, 2)]
    state = learn_all(Frcl(strength=1e5), tasks, scenario_of(dtype=torch.float32))
    assert all(tensor.isfinite().all() for tensor in state.values())


def test_a_kernel_without_a_factor_is_divergence():
    tasks, scenario = [noise_task(1, 30), noise_task(2, 30)], scenario_of()
    state = learn_all(Frcl(epochs=1), tasks[:1], scenario)
    singular = Frcl(epochs=1, jitter=1e-300)  # 30 inducing inputs, and 7 features.
    with pytest.raises(Diverged):
        learn_all(singular, tasks[:1], scenario)
    with pytest.raises(Diverged):
        learn_all(dataclasses.replace(singular, size=1, swaps=0), tasks[1:], scenario, state, 1)


def test_a_single_head_needs_every_class_in_each_task():
    scenario = scenario_of(multi_head=False)
    assert learn_all(Frcl(epochs=1), [noise_task(1)], scenario)["means/1"].shape == (3, 12)
    with pytest.raises(Unsupported, match="2 of the single head's 3 classes"):
        learn_all(Frcl(), [noise_task(1, classes=2)], scenario)


@pytest.mark.parametrize(
    "build",
    [
        lambda outputs: nn.Linear(4, outputs),
        lambda outputs: mlp(outputs).append(nn.Tanh()),
        lambda outputs: mlp(outputs).append(nn.ReLU(inplace=True)),
    ],
)
def test_it_refuses_a_network_without_a_last_linear_layer(build):
    with pytest.raises(Unsupported, match="ends in a trainable Linear layer"):
        learn_all(Frcl(), [noise_task(1)], scenario_of(build))


def test_it_refuses_regression():
    with pytest.raises(Unsupported, match="squared"):
        learn_all(Frcl(), [noise_task(1)], dataclasses.replace(scenario_of(), loss="squared"))


@pytest.mark.parametrize("option", ["size", "swaps", "jitter", "draws"])
def test_options_cannot_be_negative(option):
    with pytest.raises(FsdError, match=option):
        Frcl(**{option: -1})
