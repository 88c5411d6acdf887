"""The two bounds: forgetting freely, and learning all tasks at once."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from fsdbench.datasets import Examples
from fsdbench.estimators.core.interface import State, under
from fsdbench.estimators.statistics.examples import pack, unpack
from fsdbench.harness.learners.interface import (
    Learner,
    Predictor,
    Scenario,
    finish,
    prefixed,
    register_learner,
    weights,
)
from fsdbench.harness.training.loop import loss_of


@register_learner("finetune")
@dataclass(frozen=True)
class Finetune(Learner):
    """The lower bound: each task in turn, with no penalty."""

    version = 1
    penalized = False
    starts_plainly = True

    def learn(self, state: State, task: int, examples: Examples, scenario: Scenario) -> State:
        network = scenario.network(state)
        finish(self.train(network, examples, task, scenario, resumable=True))
        return weights(network)


@register_learner("joint")
@dataclass(frozen=True)
class Joint(Learner):
    """The upper bound: keeps all the data, and trains on it together after the last task."""

    version = 1
    penalized = False
    keeps_buffers = False

    def learn(self, state: State, task: int, examples: Examples, scenario: Scenario) -> State:
        state = state | prefixed(f"data/{task}/", pack(examples.inputs))
        state[f"labels/{task}"] = examples.labels
        if task < scenario.tasks:
            return state
        inputs = torch.cat([unpack(under(f"data/{old}/", state)) for old in range(1, task + 1)])
        each = [state[f"labels/{old}"] for old in range(1, task + 1)]
        heads = torch.cat([torch.full((len(part),), head) for head, part in enumerate(each)])
        labels, heads = torch.cat(each), heads.to(scenario.device)
        network = scenario.build().train()

        def objective(batch: Examples) -> Tensor:
            outputs = scenario.by_head(network(inputs[batch.inputs]), heads[batch.inputs])
            return loss_of(scenario.loss, outputs, batch.labels)

        rows = Examples(torch.arange(len(inputs), device=scenario.device), labels)
        whole = dataclasses.replace(self, least_steps=task * self.least_steps)
        steps = whole.descend(
            network.parameters(), objective, rows, task, scenario, network=network, resumable=True
        )
        finish(steps)
        return state | weights(network)

    def predictor(self, state: State, learned: int, scenario: Scenario) -> Predictor | None:
        return super().predictor(state, learned, scenario) if learned == scenario.tasks else None

    def datapoints(self, state: State) -> int:
        return sum(map(len, under("labels/", state).values()))
