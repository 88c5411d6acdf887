"""Equation 2 of the BGLN paper, with any estimator: loss + strength · Σᵢ D(θ, θᵢ, pᵢ).

The state:

    network/…              the weights now, which are also the latest task's anchor
    task/<i>/anchor/…      θᵢ for the earlier tasks, unless all share the latest
    task/<i>/summary/…     what the estimator kept of task i
    adam/<parameter>/…     with `keep_adam`
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, cast

from torch import Tensor, nn

from fsdbench.datasets import Examples
from fsdbench.estimators import Estimator, FsdError, Summary, Unsupported, fit
from fsdbench.estimators.basics.options import Count
from fsdbench.estimators.basics.randomness import derive_seed
from fsdbench.estimators.core.interface import Context, State, name_of, under
from fsdbench.estimators.core.sampled import shares_passes
from fsdbench.estimators.core.weighted_sum import WeightedSum
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.networks.copies import freeze, frozen_copy
from fsdbench.estimators.networks.running import placement
from fsdbench.harness.learners.interface import (
    NETWORK,
    Learner,
    Scenario,
    Schedule,
    finish,
    prefixed,
    weights,
)
from fsdbench.harness.training.loop import adam


@dataclass(frozen=True)
class PenaltyOptions(Schedule):
    """The options that every estimator has in continual learning, beside its own."""

    later_options = (*Schedule.later_options, "reduction", "keep_adam")

    distance: str = "euclidean"
    temperature: float = 1.0
    anchors: Literal["each", "latest"] = "each"
    """`latest` measures all old tasks from the weights after the last one, and keeps no others."""
    visits: Count | None = None
    """Old tasks a step, for estimators that cannot share a pass. None: all."""
    reduction: Literal["sum", "mean"] = "sum"
    """What `strength` multiplies: the sum over all old tasks, or their mean."""
    keep_adam: bool = False
    """Whether Adam's averages go on from one task to the next. They then count as stored bytes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        Distance(self.distance, self.temperature)


@dataclass(frozen=True)
class Penalized(PenaltyOptions, Learner):
    """The estimator's `samples` are for all the old tasks of a step together."""

    starts_plainly = True

    estimator: Estimator = field(kw_only=True)

    def learn(self, state: State, task: int, examples: Examples, scenario: Scenario) -> State:
        if self.anchors == "latest" and not self.estimator.inputs_only:
            name = name_of(self.estimator)
            raise Unsupported(f"{name} describes its anchor too, so it cannot take the latest.")
        Distance(self.distance).require_trained_by(scenario.loss)
        if task > 1 and self.anchors == "each":
            state = state | prefixed(f"task/{task - 1}/anchor/", under(NETWORK, state))
        network = scenario.network(state)
        penalty = self.penalty(state, task, network, scenario) if task > 1 else None
        optimizer = adam(network.parameters(), self.lr_at(task))
        for name, parameter in network.named_parameters():
            if averages := under(f"adam/{name}/", state):
                optimizer.state[parameter] = {key: kept.clone() for key, kept in averages.items()}
        finish(self.train(network, examples, task, scenario, penalty, optimizer))
        if self.keep_adam:
            for name, parameter in network.named_parameters():
                state = state | prefixed(f"adam/{name}/", optimizer.state[parameter])
        if self.anchors == "latest" and task > 1:
            state = state | self._followed(state, task, network, scenario)
        summary = fit(
            self.estimator,
            scenario.view(network, task),
            examples.inputs if scenario.loss == "squared" else examples,
            distance=self.distance,
            temperature=self.temperature,
            seed=derive_seed(scenario.seed, "summary", task),
        )
        if self.estimator.lasting_cache and self.anchors == "each":
            self._fitted[task] = summary
        return state | weights(network) | prefixed(f"task/{task}/summary/", summary.state)

    def _followed(self, state: State, task: int, after: nn.Module, scenario: Scenario) -> State:
        """The earlier tasks' summaries, for the weights that become their anchor."""
        distance, found = Distance(self.distance, self.temperature), State()
        before = scenario.network(state)
        for past in range(1, task):
            old, new = (frozen_copy(scenario.view(network, past)) for network in (before, after))
            seed, prefix = derive_seed(scenario.seed, "summary", past), f"task/{past}/summary/"
            context = Context(distance, *placement(new), seed, "summarize")
            found |= prefixed(
                prefix, self.estimator.for_anchor(under(prefix, state), old, new, context)
            )
        return found

    @cached_property
    def _fitted(self) -> dict[int, Summary]:
        """Summaries by task, kept only to save factorizing a state again at each later task."""
        return {}

    def penalty(
        self, state: State, task: int, network: nn.Module, scenario: Scenario
    ) -> Callable[[], Tensor]:
        """The sum or mean over the tasks before `task`, for `network` as it is at each call."""
        total = self._sum(state, task, network, scenario)
        return total if self.reduction == "sum" else lambda: total() / (task - 1)

    def _sum(
        self, state: State, task: int, network: nn.Module, scenario: Scenario
    ) -> Callable[[], Tensor]:
        estimator, old = self.estimator, range(1, task)
        shares = shares_passes(estimator)
        samples = getattr(estimator, "samples", None)
        if isinstance(samples, int) and estimator.samples_are_rows:
            visited = len(old) if shares else min(len(old), self.visits or len(old))
            samples = -(-samples // visited)
            estimator = dataclasses.replace(cast(Any, estimator), samples=samples)
        distance, summaries = Distance(self.distance, self.temperature), {}
        for past in old:
            seed = derive_seed(scenario.seed, "penalty", task, past)
            kept = under(f"task/{past}/summary/", state)
            if (fitted := self._fitted.get(past)) and _is_same(fitted.state, kept):
                summaries[past] = fitted.restarted(estimator, seed)
            else:
                prefix = f"task/{past}/anchor/" if self.anchors == "each" else NETWORK
                anchor = freeze(scenario.view(scenario.network(state, prefix), past))
                summaries[past] = Summary(estimator, kept, anchor, distance, seed)
                if estimator.lasting_cache and self.anchors == "each":
                    self._fitted[past] = summaries[past].restarted(estimator, seed)
        pooled = samples * len(old) if shares and isinstance(samples, int) else None
        return summed([*summaries.values()], [1] * len(old), network, scenario, self.visits, pooled)

    def datapoints(self, state: State) -> int | None:
        tasks = {name.split("/")[1] for name in state if name.startswith("task/")}
        counts = [
            paper_datapoints(self.estimator, under(f"task/{task}/summary/", state))
            for task in tasks
        ]
        return None if None in counts else sum(filter(None, counts))


def summed(
    summaries: Sequence[Summary],
    weights: Sequence[float],
    network: nn.Module,
    scenario: Scenario,
    visits: int | None,
    samples: int | None = None,
) -> Callable[[], Tensor]:
    """The weighted sum over the summaries of tasks 1, 2, ..., for the network at each call."""
    tasks = range(1, len(summaries) + 1)
    heads = [scenario.head(task) for task in tasks] if scenario.multi_head else None
    total = WeightedSum(
        summaries, samples, heads=heads, visits=visits, seed=scenario.seed, resumable=False
    )

    def penalty() -> Tensor:
        if not (value := total(network, weights)).requires_grad:
            raise FsdError("The estimate has no gradient, so it cannot serve as a penalty.")
        return value

    return penalty


def _is_same(one: State, other: State) -> bool:
    """The very same memory, not just equal values: those could belong to another anchor."""
    return bool(one) and one.keys() == other.keys() and all(one[k].is_set_to(other[k]) for k in one)


def paper_datapoints(estimator: Estimator, state: State) -> int | None:
    """As Figure 2 counts: each stored example, and two for a Gaussian, however large it is.

    None for a plugin that may keep examples in a form of its own.
    """
    if estimator.paper_datapoints is not None:
        return estimator.paper_datapoints
    if estimator.keeps_examples is False:
        gaussian = "share" in state and state.keys() & {"mean", "components"}
        return 2 * len(state["share"]) if gaussian else 0
    stored = state.get("inputs", state.get("codes"))
    return None if stored is None or not estimator.keeps_examples else len(stored)
