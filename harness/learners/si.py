"""SI, from "Continual Learning Through Synaptic Intelligence".

    loss + strength Σᵢ Ωᵢ (θᵢ − θ*ᵢ)²

Every step, ω ← ω − g ⊙ Δθ, with g the gradient of the loss alone and Δθ the optimizer's real step.
After the task, Ω ← max(0, Ω + ω / ((θ − θ*)² + ξ)), and the anchor θ* moves to θ.
"""

from dataclasses import dataclass

import torch
from pydantic import PositiveFloat
from torch import Tensor

from fsdbench.datasets import Examples
from fsdbench.estimators.core.interface import State
from fsdbench.harness.learners.interface import (
    Learner,
    Scenario,
    flat,
    register_learner,
    trainable,
    weights,
)
from fsdbench.harness.training.loop import loss_of


@register_learner("si")
@dataclass(frozen=True)
class SynapticIntelligence(Learner):
    """Each weight is held by how much it lowered the loss while old tasks were learned."""

    version = 1
    step_cost = 2

    xi: PositiveFloat = 0.1
    """Keeps the importance of a weight that hardly moved from growing without bound."""

    def learn(self, state: State, task: int, examples: Examples, scenario: Scenario) -> State:
        network = scenario.network(state).train()
        view, parameters = scenario.view(network, task), list(trainable(network).values())
        anchor = before = flat(parameters).detach()
        gradient, credit = torch.zeros_like(anchor), torch.zeros_like(anchor)
        importance = state.get("importance", torch.zeros_like(anchor))

        def objective(batch: Examples) -> Tensor:
            """Not the objective's value, but with its gradient; g is set aside on the way."""
            loss = loss_of(scenario.loss, view(batch.inputs), batch.labels)
            gradient.copy_(flat(torch.autograd.grad(loss, parameters, materialize_grads=True)))
            pull = importance * (before - anchor)
            return flat(parameters) @ gradient.add(pull, alpha=2 * self.strength)

        for _ in self.descend(parameters, objective, examples, task, scenario, network=network):
            after = flat(parameters).detach()
            credit.addcmul_(gradient, before - after)
            before = after
        gain = credit / ((before - anchor).square() + self.xi)
        return weights(network) | {"importance": (importance + gain).clamp_min(0)}
