"""Online EWC, SI and OSLA against their definitions, written out densely."""

import math

import pytest
import torch
from continual_setups import blob_setup, states
from problems import assert_same, moved
from torch.nn import functional
from torch.nn.utils import parameters_to_vector

from fsdbench.estimators.basics.randomness import derive_seed
from fsdbench.harness.learners.online_ewc import OnlineEwc
from fsdbench.harness.learners.osla import Osla
from fsdbench.harness.learners.si import SynapticIntelligence

SCHEDULE = {"epochs": 2, "lr": 0.05, "batch_size": 32}
HEADS = pytest.mark.parametrize("multi_head", [True, False], ids=["multi-head", "single-head"])


def logits(setup, network, task, inputs):
    return network(inputs)[
        ..., slice(2 * task - 2, 2 * task) if setup.data.multi_head else slice(None)
    ]


def weights(network):
    return parameters_to_vector(network.parameters())


def gradient(value, network):
    parts = torch.autograd.grad(value, list(network.parameters()), retain_graph=True)
    return parameters_to_vector(parts)


def plain_training(setup, network, task, penalty):
    """Adam with cosine decay. Yields the loss's own gradient and the step that was taken."""
    inputs, labels = setup.training_set(task)
    generator = torch.Generator().manual_seed(derive_seed(setup.seed, "batches", task))
    orders = [torch.randperm(len(inputs), generator=generator) for _ in range(2)]
    batches = [rows for order in orders for rows in order.split(32)]
    optimizer = torch.optim.Adam(network.parameters())
    for step, rows in enumerate(batches):
        optimizer.param_groups[0]["lr"] = 0.05 * math.cos(math.pi * step / len(batches) / 2) ** 2
        loss = functional.cross_entropy(logits(setup, network, task, inputs[rows]), labels[rows])
        of_loss, before = gradient(loss, network), weights(network).detach()
        optimizer.zero_grad()
        (loss + penalty(weights(network))).backward()
        optimizer.step()
        yield of_loss, weights(network).detach() - before


def log_probabilities(setup, network, task):
    for x in setup.training_set(task).inputs:
        yield from logits(setup, network, task, x).log_softmax(0)


@HEADS
def test_online_ewc(multi_head):
    setup = blob_setup(multi_head)
    network, fisher = setup.scenario.build(), 0
    found = states(setup, OnlineEwc(strength=7, gamma=0.8, **SCHEDULE))
    for task, state in enumerate(found, 1):
        anchor, held = weights(network).detach(), 0.8 * fisher
        list(
            plain_training(
                setup, network, task, lambda w, a=anchor, f=held: 3.5 * (f * (w - a) ** 2).sum()
            )
        )
        each = log_probabilities(setup, network, task)
        total = sum(value.exp().detach() * gradient(value, network) ** 2 for value in each)
        fisher = held + total / len(setup.training_set(task).inputs)
        torch.testing.assert_close(weights(setup.scenario.network(state)), weights(network))
        torch.testing.assert_close(state["fisher"], fisher)


@HEADS
def test_si(multi_head):
    setup = blob_setup(multi_head)
    network, importance = setup.scenario.build(), 0
    found = states(setup, SynapticIntelligence(strength=2, xi=0.01, **SCHEDULE))
    for task, state in enumerate(found, 1):
        anchor = weights(network).detach()

        def penalty(w, anchor=anchor, importance=importance):
            return 2 * (importance * (w - anchor) ** 2).sum()

        credit = -sum(g * step for g, step in plain_training(setup, network, task, penalty))
        moved_by = weights(network).detach() - anchor
        importance = (importance + credit / (moved_by**2 + 0.01)).clamp_min(0)
        torch.testing.assert_close(weights(setup.scenario.network(state)), weights(network))
        torch.testing.assert_close(state["importance"], importance)
        assert importance.max() > 0.1


def kronecker_blocks(setup, network, task):
    """For each linear layer G ⊗ A, which acts on the rows of [W, b] laid end to end."""
    inputs, layers = setup.training_set(task).inputs, list(range(0, len(network), 2))
    a_sums, g_sums = dict.fromkeys(layers, 0), dict.fromkeys(layers, 0)
    for x in inputs:
        for index in layers:
            a = network[:index](x).detach()
            s = network[index](a)
            for value in logits(setup, network[index + 1 :], task, s).log_softmax(0):
                (g,) = torch.autograd.grad(value, s, retain_graph=True)
                g_sums[index] += value.exp().detach() * g.outer(g)
            a = functional.pad(a, (0, 1), value=1)
            a_sums[index] += a.outer(a)
    return {i: torch.kron(g_sums[i], a_sums[i]) / len(inputs) ** 2 for i in layers}


@HEADS
def test_osla_weighs_each_tasks_factors_and_measures_from_the_latest_weights(multi_head):
    setup, learner = blob_setup(multi_head), Osla(**SCHEDULE)
    first, second, _ = states(setup, learner)
    latest = setup.scenario.network(second)
    network, expected = moved(latest), 0
    for task, state, count in ((1, first, 48), (2, second, 56)):
        for index, block in kronecker_blocks(setup, setup.scenario.network(state), task).items():
            new, old = (
                torch.column_stack([n[index].weight, n[index].bias]) for n in (network, latest)
            )
            step = (new - old.detach()).flatten()
            expected += count / 64 * step @ block @ step / 2
    assert_same(learner.penalty(second, 3, 64, network, setup.scenario)(), expected, network)
