"""LwF, from "Learning without Forgetting".

    loss + strength · Σ_{old heads} KL(previous network ‖ network),  on the new task's own inputs

A single head counts once, over the classes of the old tasks. Outputs that are no scores of classes
are held by the Euclidean distance. No example is stored.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from pydantic import PositiveFloat
from torch import Tensor

from fsdbench.datasets import Examples
from fsdbench.estimators.core.interface import State
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.networks.copies import freeze
from fsdbench.estimators.networks.running import forward
from fsdbench.harness.learners.interface import Learner, Scenario, finish, register_learner, weights
from fsdbench.harness.training.loop import loss_of

_DISTANCES = {"cross-entropy": "kl", "binary": "bernoulli-kl"}


@register_learner("lwf")
@dataclass(frozen=True)
class Lwf(Learner):
    """Distills the previous network on the new task's inputs."""

    version = 1
    starts_plainly = True
    step_cost = 1.6

    temperature: PositiveFloat = 2.0

    def learn(self, state: State, task: int, examples: Examples, scenario: Scenario) -> State:
        network = scenario.network(state).train()
        penalty = self.penalty(state, task, scenario) if task > 1 else None

        def objective(batch: Examples) -> Tensor:
            outputs = network(batch.inputs.clone())
            own = outputs[:, scenario.head(task)] if scenario.multi_head else outputs
            value = loss_of(scenario.loss, own, batch.labels)
            if penalty is None:
                return value
            return value.add(penalty(batch.inputs, outputs), alpha=self.strength)

        parameters = network.parameters()
        finish(self.descend(parameters, objective, examples, task, scenario, network=network))
        if scenario.multi_head or scenario.loss != "cross-entropy":
            return weights(network)
        labels = examples.labels[examples.labels >= 0].long()
        classes = torch.cat([state.get("classes", labels[:0]), labels]).unique()
        return weights(network) | {"classes": classes}

    def penalty(
        self, state: State, task: int, scenario: Scenario
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """From inputs, and the whole network's outputs on them."""
        previous, name = freeze(scenario.network(state)), _DISTANCES.get(scenario.loss)
        distance = Distance() if name is None else Distance(name, self.temperature)
        # A softmax over one class would hold nothing.
        classes = state["classes"] if len(state.get("classes", ())) > 1 else None

        def old(outputs: Tensor) -> Tensor:
            if scenario.multi_head:
                return torch.unflatten(outputs, 1, (-1, scenario.classes))[:, : task - 1]
            return outputs if classes is None else outputs[..., classes]

        return lambda inputs, outputs: distance(old(forward(previous, inputs)), old(outputs))
