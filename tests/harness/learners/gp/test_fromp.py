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
    mlp,
    nbytes,
    noise_task,
    scenario_of,
)
from torch import nn
from torch.nn import functional

from fsdbench.datasets import Examples
from fsdbench.estimators import FsdError, Unsupported
from fsdbench.harness.learners.gp import fromp as fromp_module
from fsdbench.harness.learners.gp.fromp import Fromp, memorable
from fsdbench.harness.learners.gp.memory import recall
from fsdbench.harness.learners.interface import Diverged


def cnn(outputs):
    return nn.Sequential(
        nn.Unflatten(1, (1, 2, 2)),
        nn.Conv2d(1, 3, 2, padding=1),
        nn.BatchNorm2d(3),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Dropout(0.5),
        nn.Linear(27, outputs, bias=False),
    )


class Recurrent(nn.Module):
    """It also has a layer that serves twice, one that is frozen, and one that is never used."""

    def __init__(self, outputs):
        super().__init__()
        self.rnn, self.twice = nn.GRU(2, 3, batch_first=True), nn.Linear(3, 3)
        self.frozen, self.unused = nn.Linear(3, 3).requires_grad_(False), nn.Linear(1, 1)
        self.last = nn.Linear(3, outputs)

    def forward(self, inputs):
        hidden = self.rnn(inputs.view(-1, 2, 2))[0][:, -1]
        return self.last(self.frozen(self.twice(self.twice(hidden).tanh())))


def dense_jacobian(network, inputs, after):
    """Of after(outputs), as (rows, classes, the parameters that learn)."""
    trained = {name: p for name, p in network.eval().named_parameters() if p.requires_grad}

    def run(*values):
        parameters = dict(zip(trained, values, strict=True))
        return after(torch.func.functional_call(network, parameters, inputs))

    parts = torch.autograd.functional.jacobian(run, tuple(trained.values()))
    return torch.cat([part.flatten(2) for part in parts], 2)


@pytest.mark.parametrize(
    ("build", "multi_head"), [(mlp, True), (mlp, False), (cnn, True), (Recurrent, False)]
)
def test_the_objective_matches_dense_jacobians(build, multi_head, monkeypatch):
    monkeypatch.setattr(fromp_module, "MAX_VALUES", 200)  # Splits the layers and the parameters.
    scenario = scenario_of(build, multi_head=multi_head)
    learner = Fromp(strength=0.7, epochs=2, lr=0.05, size=5, tau=3, jitter=1e-4)
    tasks, state, curvature = [noise_task(1, 4), noise_task(2, 7)], {}, 0
    for task, examples in enumerate(tasks, 1):
        state = learn_all(learner, [examples], scenario, state, task - 1)
        anchor, head = scenario.network(state), scenario.head(task)
        jacobians = dense_jacobian(anchor, examples.inputs, lambda z, head=head: z[:, head])
        p = anchor(examples.inputs)[:, head].softmax(1).detach()
        hessians = p.diag_embed() - p[:, :, None] * p[:, None]
        curvature += torch.einsum("nci,ncd,ndi->i", jacobians, hessians, jacobians)

    network, batch = scenario.network(state).train(), noise_task(3)
    objective = learner.objective(network, state, 3, scenario)
    disturb(network.parameters())
    expected = 0
    for task in (1, 2):
        memory, head = recall(task, state), scenario.head(task)
        jacobians = dense_jacobian(anchor, memory, lambda z, head=head: z[:, head].softmax(1))
        old = anchor(memory)[:, head].softmax(1).detach()
        change = network.eval()(memory)[:, head].softmax(1) - old
        for jacobian, d in zip(jacobians.unbind(1), change.T, strict=True):
            kernel = jacobian / (curvature + 1e-3) @ jacobian.T + 1e-4 * torch.eye(len(d)).double()
            expected = expected + 0.7 / 2 * d @ kernel.inverse() @ d
    reached = [p for name, p in network.named_parameters() if name[:6] not in ("frozen", "unused")]
    expected_gradients = torch.autograd.grad(expected, reached)
    network.train()
    torch.manual_seed(0)
    found = objective(batch)
    torch.manual_seed(0)
    fit = functional.cross_entropy(network(batch.inputs)[:, scenario.head(3)], batch.labels) / 3
    # Stands in for the dense penalty, whose BatchNorm statistics training mode has since changed.
    slope = sum((g * p).sum() for g, p in zip(expected_gradients, reached, strict=True))
    assert_same_loss(found, fit + expected.detach() + slope - slope.detach(), reached)


def test_each_class_gives_its_least_certain_examples():
    logits = torch.tensor([[5.0, 0], [0.1, 0], [1, 0], [0.2, 0], [0, 30], [0, 20], [0, 25]])
    labels = torch.tensor([0, 0, 0, 0, 1, 1, 1])
    assert sorted(memorable(logits, labels, 4).tolist()) == [1, 3, 5, 6]
    assert sorted(memorable(logits, labels, 99).tolist()) == list(range(7))


def test_it_stores_weights_curvature_and_a_byte_a_pixel():
    scenario = scenario_of(dtype=torch.float32)
    inputs, labels = noise_task(1, 40, dtype=torch.float32)
    learner = Fromp(epochs=1, size=10)
    state = learn_all(learner, [Examples((inputs > 0).float(), labels)] * 2, scenario)
    parameters = 5 * 8 + 9 * 6 + 7 * 9
    assert nbytes(state) == 2 * 4 * parameters + 2 * (10 * 4 + 2 * 4)
    assert learner.datapoints(state) == 20


def test_it_keeps_a_task_that_is_otherwise_lost():
    scenario = scenario_of(multi_head=False, classes=2, dtype=torch.float32)
    tasks, found = [clashing_task(1), clashing_task(2)], {}
    for strength in (0, 1):
        learner = Fromp(strength=strength, epochs=200, lr=0.01, size=20, tau=1, jitter=1e-2)
        found[strength] = accuracies(learner, learn_all(learner, tasks, scenario), tasks, scenario)
    assert found[0][0] < 0.7
    assert min(found[1]) > 0.9


def test_it_resumes_from_its_state():
    assert_resumes(Fromp(epochs=2, size=4), [noise_task(t) for t in (1, 2, 3)], scenario_of(cnn))


def test_a_huge_strength_gives_a_result():
    tasks = [noise_task(task, dtype=torch.float32) for task in (1, 2)]
    state = learn_all(Fromp(strength=1e5, size=1), tasks, scenario_of(dtype=torch.float32))
    assert all(tensor.isfinite().all() for tensor in state.values())


@pytest.mark.parametrize(("lr", "epochs"), [(1e30, 3), (1e12, 1)])
def test_overflow_is_divergence(lr, epochs):
    scenario, task = scenario_of(dtype=torch.float32), noise_task(1, dtype=torch.float32)
    with pytest.raises(Diverged):
        learn_all(Fromp(lr=lr, epochs=epochs), [task], scenario)


def test_a_kernel_without_a_factor_is_divergence(monkeypatch):
    negative = -torch.eye(4, dtype=torch.float64).expand(3, 4, 4)
    monkeypatch.setattr(
        "fsdbench.harness.learners.gp.fromp.probability_kernels", lambda *_: negative
    )
    with pytest.raises(Diverged):
        learn_all(Fromp(epochs=1, size=4), [noise_task(1), noise_task(2)], scenario_of())


def test_it_refuses_what_is_not_one_class_an_example():
    inputs, labels = task = noise_task(1)
    with pytest.raises(Unsupported, match="squared"):
        Fromp().learn({}, 1, task, dataclasses.replace(scenario_of(), loss="squared"))
    with pytest.raises(Unsupported, match="one label"):
        Fromp().learn({}, 1, Examples(inputs, labels.view(-1, 1)), scenario_of())


@pytest.mark.parametrize("option", ["size", "tau", "prior_precision", "jitter", "clip"])
def test_options_must_be_positive(option):
    with pytest.raises(FsdError, match=option):
        Fromp(**{option: 0})
