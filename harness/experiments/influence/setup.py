"""What the two influence experiments share: their methods, and each one's term for equation 12."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fsdbench.datasets import Examples
from fsdbench.estimators import Unsupported
from fsdbench.estimators.basics.randomness import derive_seed
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.influence.response import Proximity, Response
from fsdbench.estimators.networks.running import forward
from fsdbench.harness.engine.costs import Cost
from fsdbench.harness.engine.jobs import Result
from fsdbench.harness.experiments.influence.base_networks import BaseNetwork, Recipe
from fsdbench.harness.experiments.influence.controls import (
    Pbrf,
    RandomOrder,
    TrainingLoss,
)
from fsdbench.harness.planning.experiment import (
    EXPERIMENTS,
    Entry,
    Experiment,
    Request,
    controls,
)
from fsdbench.harness.planning.methods import Control, Method
from fsdbench.harness.training.loop import outputs_of


@dataclass(frozen=True)
class Schedule:
    """Of the SGD that seeks the response. A sampled FSD term gets `batch_size` rows a step."""

    epochs: int
    lr: float
    batch_size: int
    damping: float


@dataclass(frozen=True)
class InfluenceExperiment(Experiment):
    """It removes examples from one task, and takes the distance that goes with the task's loss."""

    only_if_named = True
    min_tasks = 1

    references: ClassVar[Collection[type[Control]]]
    """The controls that run whichever methods the user names."""

    base: dict[str, Any]
    """The fields of `Recipe`."""
    response: dict[str, Any]
    """Those of `Schedule`."""
    main: list[str]
    """The built-in methods that get every seed, as plugins and methods that are named do."""
    other_seeds: int
    """How many of the profile's seeds the other built-in estimators get."""

    def remarks(self, request: Request, entries: Sequence[Entry]) -> Iterator[str]:
        if "distance" in request.named:
            name = EXPERIMENTS.name_of(type(self))
            yield f"In {name}, the distance follows from the loss, not from --distance."

    def setups(self, request: Request, seed: int) -> Iterator["InfluenceSetup"]:
        """One for each method that gets this seed."""
        base = BaseNetwork(request.anchor(seed), Recipe(**self.base))
        schedule, labels = Schedule(**self.response), {method.label for method in request.methods}
        wanted = self.references if "estimators" in request.named else self.controls
        joining = [c for c in self.controls if c in wanted and c.name not in labels]
        for method in [*map(Method.from_control, joining), *request.methods]:
            if self.is_main(request, method) or gets(request, seed, self.other_seeds):
                yield InfluenceSetup(
                    base, schedule, _fresh(method.with_samples(schedule.batch_size))
                )

    def is_main(self, request: Request, method: Method) -> bool:
        return method.label in self.main or "estimators" in request.named or not method.is_built_in


@dataclass(frozen=True)
class InfluenceSetup:
    """One method's part in one seed's experiment."""

    base: BaseNetwork
    schedule: Schedule
    method: Method

    def __str__(self) -> str:
        anchor = self.base.anchor
        return f"{self.method.label} on {anchor.data.name}, seed {anchor.seed}"

    @property
    def optimizes(self) -> bool:
        return self.method.control not in (TrainingLoss, RandomOrder)

    def cost(self, responses: int) -> Cost:
        """Of so many responses, which are solved together."""
        each = 0.8 * self.schedule.epochs * self.base.size if self.optimizes else 0
        return self.base.anchor.cost_of(responses * each)

    def response(self, trained: Result, training: Examples, stream: str = "method") -> Response:
        """`stream` keeps the batches of two runs of `pbrf` apart."""
        network, schedule, count = self.base.network(trained), self.schedule, len(training.inputs)
        return Response(
            network,
            self._penalty(network, training, stream),
            count,
            self.base.distance,
            schedule.damping,
            schedule.lr,
            schedule.epochs * math.ceil(count / schedule.batch_size),
        )

    def _penalty(self, network: nn.Module, training: Examples, stream: str) -> Proximity | None:
        anchor, distance = self.base.anchor, self.base.distance
        if self.method.control is Pbrf:
            seed = derive_seed(anchor.seed, "pbrf", stream)
            return _Epochs(network, training.inputs, distance, self.schedule.batch_size, seed)
        if self.method.control is not None:
            return None
        if self.method.name in controls():  # It would be taken for that control.
            raise Unsupported(
                f"{self.method.name} is also a control. Give the plugin another name."
            )
        summary = self.method.fit(network, anchor.summarized(training), distance, anchor.seed)
        return lambda model, step: summary(model, draw=step)


class _Epochs:
    """The true FSD on minibatches: every example once an epoch, in batches of nearly one size."""

    def __init__(
        self, anchor: nn.Module, inputs: Tensor, distance: str, batch_size: int, seed: int
    ) -> None:
        self._inputs, self._outputs = inputs, outputs_of(anchor, inputs)
        self._distance, self._batches = Distance(distance), math.ceil(len(inputs) / batch_size)

        @lru_cache(maxsize=1)
        def epoch(number: int) -> tuple[Tensor, ...]:
            generator = torch.Generator().manual_seed(derive_seed(seed, number))
            order = torch.randperm(len(inputs), generator=generator)
            return order.to(inputs.device).tensor_split(self._batches)

        self._epoch = epoch

    def __call__(self, model: nn.Module, step: int) -> Tensor:
        epoch, batch = divmod(step, self._batches)
        rows = self._epoch(epoch)[batch]
        return self._distance(self._outputs[rows], forward(model, self._inputs[rows]))


def gets(request: Request, seed: int, count: int) -> bool:
    """Whether the seed is among the profile's first. Seeds that the user chose all are."""
    return count > 0 and ("seeds" in request.named or seed in request.seeds[:count])


def numbers(values: Tensor | Sequence[float]) -> list[float | None]:
    """For a table: to six digits, and blank where a solve diverged."""
    return [float(f"{value:.6g}") if math.isfinite(value) else None for value in map(float, values)]


def _fresh(method: Method) -> Method:
    """All removed points share a step's draws, so there is nothing to save by using them again."""
    if "reuse" not in method.options or "reuse" in method.written:
        return method
    return dataclasses.replace(method, options={**method.options, "reuse": 1})
