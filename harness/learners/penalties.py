"""Σᵢ D(θ, θᵢ, pᵢ), the sum over old tasks in equation 2: in a shared pass, batched or by visits."""

import random
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import count

import torch
from torch import Tensor, nn

from fsdbench.estimators import FsdError, Summary
from fsdbench.estimators.basics.randomness import derive_seed
from fsdbench.estimators.core.shared_pass import SharedPass
from fsdbench.estimators.core.together import combined
from fsdbench.harness.learners.interface import Scenario


def summed(
    summaries: Mapping[int, Summary],
    weights: Mapping[int, float],
    visits: int | None,
    network: nn.Module,
    scenario: Scenario,
) -> Callable[[], Tensor]:
    """In batched products where all old tasks are wanted and the estimator can; else by visits."""
    views = {task: scenario.view(network, task) for task in summaries}
    if visits is None and (total := combined([*summaries.values()], [*weights.values()])):
        return partial(total, next(iter(views.values())))

    def term(task: int) -> Tensor:
        value = summaries[task](views[task])
        return value if weights[task] == 1 else weights[task] * value

    return visiting({task: partial(term, task) for task in summaries}, visits, scenario.seed)


def shared(
    summaries: Mapping[int, Summary], rows: int, network: nn.Module, scenario: Scenario
) -> Callable[[], Tensor]:
    """For sampled estimators: `rows` from each old task, all in one forward pass."""
    heads = [scenario.head(task) for task in summaries] if scenario.multi_head else None
    total, calls = SharedPass([*summaries.values()], [1] * len(summaries), rows, heads), count()
    return lambda: total(network, next(calls))


def visiting(
    terms: Mapping[int, Callable[[], Tensor]], visits: int | None, seed: int
) -> Callable[[], Tensor]:
    """The sum of the terms, from `visits` of them a call, rescaled. None: from all.

    The order is random, and no term comes again before every term has come.
    """
    visited = min(len(terms), visits or len(terms))

    def turns() -> Iterator[int]:
        shuffler = random.Random(derive_seed(seed, "visits", len(terms)))
        while True:
            yield from shuffler.sample(list(terms), len(terms))

    order = turns()

    def penalty() -> Tensor:
        values = [terms[next(order)]() for _ in range(visited)]
        if not all(value.requires_grad for value in values):
            raise FsdError("The estimate has no gradient, so it cannot serve as a penalty.")
        return torch.stack(values).sum() * (len(terms) / visited)

    return penalty
