"""Tiny task sequences for the learners that are built on Gaussian processes."""

import torch
from torch import nn

from fsdbench.datasets import Examples
from fsdbench.harness.learners.interface import Scenario


def mlp(outputs):
    return nn.Sequential(
        nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, outputs)
    )


def scenario_of(build=mlp, *, multi_head=True, classes=3, shape=(4,), dtype=torch.float64):
    def seeded():
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return build(3 * classes if multi_head else classes).to(dtype)

    return Scenario(seeded, 3, classes, multi_head, "cross-entropy", shape, 0, torch.device("cpu"))


def noise_task(task, count=12, classes=3, shape=(4,), dtype=torch.float64):
    generator = torch.Generator().manual_seed(task)
    inputs = torch.randn(count, *shape, generator=generator, dtype=dtype)
    return Examples(inputs, torch.arange(count) % classes)


def clashing_task(task, count=120):
    """Two classes in a region of the task's own. Each task reverses the rule of the one before."""
    inputs, labels = noise_task(task, count, 2, dtype=torch.float32)
    inputs = 0.3 * inputs
    inputs[:, 0] += (2 * labels - 1) * (-1) ** task
    inputs[:, task] += 2
    return Examples(inputs, labels)


def learn_all(learner, tasks, scenario, state=None, learned=0):
    state = state or {}
    for task, examples in enumerate(tasks, learned + 1):
        torch.manual_seed(task)
        state = learner.learn(state, task, examples, scenario)
    return state


def accuracies(learner, state, tasks, scenario):
    predict = learner.predictor(state, len(tasks), scenario)
    return [
        float((predict(task, inputs).argmax(1) == labels).float().mean())
        for task, (inputs, labels) in enumerate(tasks, 1)
    ]


def nbytes(state):
    return sum(tensor.nbytes for tensor in state.values())


def disturb(tensors, scale=0.1):
    with torch.no_grad():
        for tensor in tensors:
            tensor.add_(scale * torch.randn_like(tensor))


def assert_same_loss(found, expected, parameters):
    """In value and in gradient."""
    parameters = list(parameters)
    torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-9)
    gradients = [torch.autograd.grad(value, parameters) for value in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-6, atol=1e-8)


def assert_resumes(learner, tasks, scenario):
    """`learn` leaves its state alone, and a copy of that state leads to the same end."""
    first = learn_all(learner, tasks[:1], scenario)
    copy = {name: tensor.clone() for name, tensor in first.items()}
    whole = learn_all(learner, tasks[1:], scenario, first, 1)
    torch.testing.assert_close(first, copy, rtol=0, atol=0)
    resumed = learn_all(learner, tasks[1:], scenario, copy, 1)
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
