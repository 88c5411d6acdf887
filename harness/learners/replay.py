"""Learners that train on stored, labelled examples of the old tasks.

    replay:  loss + strength · Σ_{s<t} loss on task s's examples
    der:     the same, plus `alpha` times the mean squared change of those examples' outputs

The second is DER++, from "Dark Experience for General Continual Learning: a Strong, Simple
Baseline". Both keep the same number of examples of each task, in proportion to its classes.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional

from fsdbench.datasets import Examples
from fsdbench.estimators import Batches, Context
from fsdbench.estimators.basics.options import Count
from fsdbench.estimators.basics.randomness import derive_seed
from fsdbench.estimators.core.interface import State, under
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.networks.running import forward
from fsdbench.estimators.statistics.examples import choose_coreset, pack, unpack
from fsdbench.harness.learners.interface import (
    Learner,
    Scenario,
    finish,
    prefixed,
    register_learner,
    weights,
)
from fsdbench.harness.training.loop import loss_of, outputs_of


@register_learner("replay")
@dataclass(frozen=True)
class Replay(Learner):
    """The tasks' own loss, on stored examples of the old ones."""

    version = 1
    starts_plainly = True
    step_cost = 2

    size: Count = 200
    """The stored examples of each task."""
    replayed: Count | None = None
    """Stored examples in a step, from all old tasks together. None: as many as the batch has."""

    def learn(self, state: State, task: int, examples: Examples, scenario: Scenario) -> State:
        network = scenario.network(state)
        penalty = self.penalty(state, task, network, scenario) if task > 1 else None
        finish(self.train(network, examples, task, scenario, penalty))
        chosen = examples.select(self._rows(examples, task, scenario))
        kept = pack(chosen.inputs) | self.targets(scenario.view(network, task), chosen)
        return state | weights(network) | prefixed(f"memory/{task}/", kept)

    def targets(self, view: nn.Module, chosen: Examples) -> State:
        """What is kept beside the inputs, with a row for each."""
        return {"labels": chosen.labels}

    def loss(self, outputs: Tensor, targets: State, scenario: Scenario) -> Tensor:
        return loss_of(scenario.loss, outputs, targets["labels"])

    def penalty(
        self, state: State, task: int, network: nn.Module, scenario: Scenario
    ) -> Callable[[], Tensor]:
        """An unbiased estimate of the sum: every old task gives the same number of rows."""
        memories = [under(f"memory/{old}/", state) for old in range(1, task)]
        inputs = torch.cat([unpack(memory) for memory in memories])
        names = memories[0].keys() & {"labels", "outputs"}
        targets = {name: torch.cat([memory[name] for memory in memories]) for name in names}
        sizes = [len(memory["labels"]) for memory in memories]
        each = -(-(self.replayed or self.batch_size) // len(sizes))
        heads = torch.arange(len(sizes), device=scenario.device).repeat_interleave(each)

        def penalty() -> Tensor:
            picks = (torch.randperm(n).repeat(-(-each // n))[:each] for n in sizes)
            rows = torch.cat([pick + sum(sizes[:old]) for old, pick in enumerate(picks)])
            rows = rows.to(scenario.device)
            outputs = scenario.by_head(forward(network, inputs[rows]), heads)
            return len(sizes) * self.loss(
                outputs, {k: v[rows] for k, v in targets.items()}, scenario
            )

        return penalty

    def datapoints(self, state: State) -> int:
        return sum(len(kept) for name, kept in state.items() if name.endswith("/labels"))

    def _rows(self, examples: Examples, task: int, scenario: Scenario) -> Tensor:
        device, seed = scenario.device, derive_seed(scenario.seed, "summary", task)
        numbers = torch.arange(len(examples.inputs), device=device)
        data = numbers if scenario.loss == "squared" else (numbers, examples.labels)
        context = Context(Distance(), torch.float32, device, seed, "summarize")
        return choose_coreset(Batches(data, torch.float32, device), self.size, context)


@register_learner("der")
@dataclass(frozen=True)
class DarkExperience(Replay):
    """DER++: replay, which also holds the outputs that the stored examples had."""

    version = 1
    starts_plainly = True

    alpha: NonNegativeFloat = 1.0
    """The weight of the outputs' change, beside that of the labels' loss."""

    def targets(self, view: nn.Module, chosen: Examples) -> State:
        return super().targets(view, chosen) | {"outputs": outputs_of(view, chosen.inputs)}

    def loss(self, outputs: Tensor, targets: State, scenario: Scenario) -> Tensor:
        change = functional.mse_loss(outputs, targets["outputs"])
        return super().loss(outputs, targets, scenario).add(change, alpha=self.alpha)
