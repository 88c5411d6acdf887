import dataclasses
import math

import pytest
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence

from fsdbench.datasets import Examples, load_dataset
from fsdbench.estimators import Unsupported
from fsdbench.estimators.core.interface import under
from fsdbench.estimators.statistics.examples import unpack
from fsdbench.harness.architectures import Architecture
from fsdbench.harness.experiments.continual.setup import ContinualSetup
from fsdbench.harness.learners.interface import Scenario
from fsdbench.harness.learners.variational.mean_field import MeanFieldMlp, MeanFieldNetwork
from fsdbench.harness.learners.variational.vcl import Vcl, VclCoreset, k_centers


def scenario_of(multi_head, middle=nn.ReLU):
    def build():
        return nn.Sequential(nn.Linear(3, 4), middle(), nn.Linear(4, 6 if multi_head else 2))

    cpu = torch.device("cpu")
    return Scenario(lambda: build().double(), 3, 2, multi_head, "cross-entropy", (3,), 0, cpu)


def examples(count=12):
    return Examples(torch.randn(count, 3).double(), torch.arange(count) % 2)


def head_places(task):
    """In the vector of a multi-head network: after 16 hidden weights come 6 × 4, and 6 biases."""
    return [*range(8 + 8 * task, 16 + 8 * task), 38 + 2 * task, 39 + 2 * task]


@pytest.fixture
def fits(monkeypatch):
    """What each variational fit starts from, its prior, and its count of examples."""
    seen, objective = [], Vcl.objective

    def spy(self, posterior, prior, count, head):
        seen.append(({k: v.clone() for k, v in posterior.state().items()}, prior, count))
        return objective(self, posterior, prior, count, head)

    monkeypatch.setattr(Vcl, "objective", spy)
    return seen


@pytest.mark.parametrize("multi_head", [False, True])
@pytest.mark.parametrize("local", [False, True])
def test_the_objective_and_its_gradient_match_torchs_kl(local, multi_head):
    scenario, batch = scenario_of(multi_head), examples(6)
    network, head = scenario.build(), scenario.head(2)
    q = MeanFieldMlp(network[::2], {}, 0) if local else MeanFieldNetwork(network, {}, 0)
    q.log_variance.detach().uniform_(-3, 0)
    prior = {name: torch.randn_like(vector) for name, vector in q.state().items()}
    torch.manual_seed(1)
    loss = Vcl(0.7, samples=4).objective(q, prior, 50, head)(batch)
    torch.manual_seed(1)
    likelihood = q.sample(batch.inputs, 4)[..., head].log_softmax(-1)[:, range(6), batch.labels]
    kl = kl_divergence(
        Normal(q.mean, q.log_variance.exp().sqrt()),
        Normal(prior["mean"], prior["log_variance"].exp().sqrt()),
    )
    expected = 0.7 * kl.sum() / 50 - likelihood.mean()
    torch.testing.assert_close(loss, expected)
    gradients = [torch.autograd.grad(value, q.parameters()) for value in (loss, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("middle", [nn.ReLU, nn.Tanh])
def test_a_new_head_gets_a_new_prior_and_other_heads_stay(fits, middle):
    scenario, learner = scenario_of(True, middle), Vcl(epochs=3, prior_variance=2)
    first = learner.learn({}, 1, examples(), scenario)
    second = learner.learn(first, 2, examples(), scenario)
    start, prior, _ = fits[1]
    for name, value in (("mean", 0), ("log_variance", math.log(2))):
        assert (fits[0][1][name][[*range(16), *head_places(1)]] == value).all()
        expected = first[name].clone()
        expected[head_places(2)] = value
        assert torch.equal(prior[name], expected)
        idle = head_places(1) + head_places(3)
        assert torch.equal(second[name][idle], first[name][idle])
    assert (start["mean"] != first["mean"]).nonzero().flatten().tolist() == head_places(2)
    assert 0.05 < start["mean"][head_places(2)].abs().max() <= 0.2
    assert (start["log_variance"][head_places(2)] == -6).all()


def test_a_single_head_starts_from_maximum_likelihood_and_then_from_the_posterior(fits):
    scenario, learner = scenario_of(False), Vcl(epochs=1, start_epochs=100, lr=0.05)
    inputs = examples().inputs
    data = Examples(inputs, (inputs[:, 0] > 0).long())
    first = learner.learn({}, 1, data, scenario)
    learner.learn(first, 2, data, scenario)
    (start, prior, _), (later_start, later_prior, _) = fits
    network = scenario.build()
    nn.utils.vector_to_parameters(start["mean"], network.parameters())
    assert nn.functional.cross_entropy(network(inputs), data.labels) < 0.05
    assert (start["log_variance"] == -6).all()
    assert not any(vector.any() for vector in prior.values())
    torch.testing.assert_close([later_start, later_prior], [first, first], rtol=0, atol=0)


@pytest.mark.parametrize("selection", ["random", "k-center"])
def test_the_coreset_is_left_out_of_training(monkeypatch, selection):
    trained, data = [], examples()
    monkeypatch.setattr(Vcl, "learn", lambda self, state, task, rest, _: trained.append(rest) or {})
    state = VclCoreset(size=5, selection=selection).learn({}, 1, data, scenario_of(False))
    inputs = torch.cat([trained[0].inputs, unpack(under("coreset/1/", state))])
    labels = torch.cat([trained[0].labels, state["labels/1"]])
    order, expected = inputs[:, 0].argsort(), data.select(data.inputs[:, 0].argsort())
    assert len(trained[0].inputs) == 7
    torch.testing.assert_close((inputs[order], labels[order]), tuple(expected))


@pytest.mark.parametrize(("multi_head", "counts"), [(False, [10]), (True, [5, 5])])
def test_copies_of_the_posterior_are_fitted_to_the_coreset(fits, multi_head, counts):
    scenario, state = scenario_of(multi_head), {}
    learner = VclCoreset(epochs=1, size=5, coreset_epochs=2)
    for task in (1, 2):
        state = learner.learn(state, task, examples(), scenario)
    learner.predictor(state, 2, scenario)
    assert [count for _, _, count in fits] == [7, 7, *counts]
    for start, prior, _ in fits[2:]:
        assert all(torch.equal(start[k], state[k]) and prior[k] is state[k] for k in start)


def test_k_centers_takes_the_furthest_point_and_none_twice():
    points = torch.tensor([0.0, 1, 10, 4, 4])[:, None]
    assert k_centers(points, 5).tolist() == [0, 2, 3, 1, 4]


@pytest.mark.parametrize(("learner", "points"), [(Vcl(1, 1), 0), (VclCoreset(1, 1, size=10), 20)])
def test_bytes(learner, points):
    state = {}
    for task in (1, 2):
        two_levels = Examples(torch.randint(2, (30, 3)).double(), torch.arange(30) % 2)
        state = learner.learn(state, task, two_levels, scenario_of(False))
    coresets = points and points * (3 + 8) + 2 * 2 * 8
    assert sum(tensor.nbytes for tensor in state.values()) == 2 * 26 * 8 + coresets
    assert learner.datapoints(state) == points


def test_refusals():
    class Branching(nn.Module):
        def forward(self, inputs):
            return inputs if inputs.sum() > 0 else -inputs

    with pytest.raises(Unsupported, match="running_mean"):
        Vcl().learn({}, 1, examples(), scenario_of(False, lambda: nn.BatchNorm1d(4)))
    with pytest.raises(Unsupported, match="batch of weight samples"):
        Vcl().learn({}, 1, examples(), scenario_of(False, Branching))
    with pytest.raises(Unsupported, match="leaves none"):
        VclCoreset(size=12).learn({}, 1, examples(), scenario_of(False))


def worst_accuracy(learner, multi_head):
    data = dataclasses.replace(load_dataset("toy-plane", "unused"), multi_head=multi_head)
    run = ContinualSetup(data, Architecture.named("mlp-2x100"), 0, tasks=3)
    *_, (_, rows) = run.stages(learner, tested=lambda learned: learned == 3)
    return min(row["accuracy"] for row in rows)


def test_it_keeps_old_tasks():
    learner = Vcl(epochs=60, lr=0.02, samples=1, prediction_samples=10)
    assert worst_accuracy(learner, True) > 95
    assert worst_accuracy(dataclasses.replace(learner, strength=0), True) < 90


def test_the_coreset_brings_back_what_a_single_head_forgot():
    options = {"strength": 1e-3, "epochs": 30, "lr": 0.02, "samples": 1, "prediction_samples": 10}
    assert worst_accuracy(VclCoreset(**options, size=10), False) > 95
    assert worst_accuracy(Vcl(**options), False) < 70
