"""What the benchmarks time: float32 networks a little way from their anchors, on real digits."""

import copy
from functools import cache
from typing import NamedTuple

import torch
from torch import nn

from fsdbench.datasets import Examples, load_dataset
from fsdbench.estimators import SampledEstimator
from fsdbench.harness.architectures import new_network, task_view
from fsdbench.harness.training.loop import train

ROWS = 128
_DATA = {"mlp": ("permuted-mnist-5k", 4000), "cnn": ("turned-mnist-5k", 1000)}
_MIN_CALLS = 8


class Problem(NamedTuple):
    anchor: nn.Module
    model: nn.Module
    data: Examples


@cache
def problem(name):
    """`mlp` is 784-100-100-10, and `cnn` is `small-cnn`."""
    dataset, rows = _DATA[name]
    tasks = load_dataset(dataset)
    first, second = (tasks.examples(task, "train").select(slice(rows)) for task in (1, 2))
    anchor = task_view(new_network(tasks, 0), tasks, 1)
    list(train(anchor, first, lr=1e-3, batch_size=ROWS, stops=[100], seed=0))
    model = copy.deepcopy(anchor)
    list(train(model, second, lr=1e-3, batch_size=ROWS, stops=[30], seed=0))
    return Problem(anchor.eval(), model.eval(), first)


def gradient_of(value, model):
    return torch.autograd.grad(value, list(model.parameters()), allow_unused=True)


def plain_pass(name):
    """The floor, and the reference workload: the model's own forward and backward pass."""
    _, model, data = problem(name)
    return lambda: gradient_of(model(data.inputs[:ROWS]).square().sum(), model)


def calls_a_round(estimator):
    """A whole cycle of the pool, so that every round pays for one refill."""
    cycle = estimator.cycle if isinstance(estimator, SampledEstimator) else 1
    return cycle * -(-_MIN_CALLS // cycle)
