"""OSLA, from "Online Structured Laplace Approximations for Overcoming Catastrophic Forgetting".

    loss + (strength / 2N) Σₛ Nₛ Σ_layers tr(ΔWᵀ Gₛ ΔW Aₛ)

Nₛ counts task s's examples and N the current task's. Unlike `kfac` as a penalty, ΔW is measured
from the latest weights. Each task keeps its own factors, as a sum of Kronecker products is not one.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fsdbench.datasets import Examples
from fsdbench.estimators import Summary, fit
from fsdbench.estimators.basics.options import Count
from fsdbench.estimators.core.interface import State, under
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.kfac import Kfac
from fsdbench.estimators.networks.copies import freeze
from fsdbench.harness.learners.interface import (
    Learner,
    Scenario,
    finish,
    prefixed,
    register_learner,
    weights,
)
from fsdbench.harness.learners.penalized import summed


@register_learner("osla")
@dataclass(frozen=True)
class Osla(Learner):
    """Kronecker-factored Laplace approximations of all old tasks, around the latest weights."""

    version = 1
    starts_plainly = True
    old_task_cost = 2

    visits: Count | None = None
    """Old tasks a step. None: all."""

    def learn(self, state: State, task: int, examples: Examples, scenario: Scenario) -> State:
        network, count = scenario.network(state), len(examples.inputs)
        penalty = self.penalty(state, task, count, network, scenario) if task > 1 else None
        finish(self.train(network, examples, task, scenario, penalty))
        view = scenario.view(network, task)
        factors = fit("kfac", view, examples.inputs, distance=scenario.fisher_distance).state
        kept = prefixed(f"factors/{task}/", factors)
        kept[f"count/{task}"] = torch.tensor(count, device=scenario.device)
        return state | kept | weights(network)

    def penalty(
        self, state: State, task: int, count: int, network: nn.Module, scenario: Scenario
    ) -> Callable[[], Tensor]:
        latest, distance = scenario.network(state), Distance(scenario.fisher_distance)
        summaries, shares = [], []
        for old in range(1, task):
            anchor = freeze(scenario.view(latest, old))
            summaries.append(Summary(Kfac(), under(f"factors/{old}/", state), anchor, distance))
            shares.append(int(state[f"count/{old}"]) / count)
        return summed(summaries, shares, network, scenario, self.visits)
