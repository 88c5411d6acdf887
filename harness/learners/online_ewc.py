"""Online EWC, from "Progress & Compress: A scalable framework for continual learning".

    loss + (strength / 2) Σᵢ γFᵢ (θᵢ − θ*ᵢ)²,    and after each task  F ← γF + F_task.

θ* is the one anchor: the weights after the last task. F_task is the exact diagonal Fisher matrix.
"""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field
from torch import Tensor

from fsdbench.datasets import Examples
from fsdbench.estimators import fit
from fsdbench.estimators.core.interface import State
from fsdbench.harness.learners.interface import (
    Learner,
    Scenario,
    finish,
    flat,
    register_learner,
    trainable,
    weights,
)


@register_learner("online-ewc")
@dataclass(frozen=True)
class OnlineEwc(Learner):
    """EWC with one anchor, and one running sum of Fisher diagonals."""

    version = 1
    starts_plainly = True
    step_cost = 1.4

    gamma: Annotated[float, Field(gt=0, le=1)] = 1.0
    """How much of the earlier tasks' Fisher matrix is left after each new one."""

    def learn(self, state: State, task: int, examples: Examples, scenario: Scenario) -> State:
        network = scenario.network(state)
        view = scenario.view(network, task)
        parameters = trainable(view)
        anchor = flat(parameters.values()).detach()
        fisher = self.gamma * state.get("fisher", anchor.new_zeros(len(anchor)))

        def penalty() -> Tensor:
            return fisher @ (flat(parameters.values()) - anchor).square() / 2

        finish(self.train(network, examples, task, scenario, penalty if task > 1 else None))
        diagonal = fit("ewc", view, examples.inputs, distance=scenario.fisher_distance).state
        return weights(network) | {"fisher": fisher + flat(diagonal[name] for name in parameters)}
