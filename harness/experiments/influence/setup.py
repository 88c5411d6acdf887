"""What the two influence experiments share: their methods, and each one's term for equation 12."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from fsdbench.datasets import Examples
from fsdbench.estimators import Unsupported
from fsdbench.estimators.basics.randomness import derive_seed
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.influence.response import Penalty, Response
from fsdbench.estimators.networks.handling import forward
from fsdbench.harness.engine.jobs import Result
from fsdbench.harness.experiments import CONTROLS
from fsdbench.harness.experiments.influence.base_networks import BaseNetwork, Recipe
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.runs.run import Request
from fsdbench.harness.training.loop import outputs_of


@dataclass(frozen=True)
class Schedule:
    """Of the SGD that seeks the response. A sampled FSD term gets `batch_size` rows a step."""

    epochs: int
    lr: float
    batch_size: int
    damping: float


@dataclass(frozen=True)
class Settings:
    base: dict[str, Any]
    """The fields of `Recipe`."""
    response: dict[str, Any]
    """Those of `Schedule`."""
    main: list[str]
    """The built-in methods that get every seed, as plugins and methods that are named do."""
    other_seeds: int
    """How many of the profile's seeds the other built-in estimators get."""


@dataclass(frozen=True)
class Removal:
    """One method's part in one seed's experiment."""

    base: BaseNetwork
    schedule: Schedule
    method: Method

    def __str__(self) -> str:
        subject = self.base.subject
        return f"{self.method.label} on {subject.data.name}, seed {subject.seed}"

    def is_control(self, name: str) -> bool:
        return self.method.is_control and self.method.name == name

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

    def _penalty(self, network: nn.Module, training: Examples, stream: str) -> Penalty | None:
        subject, distance = self.base.subject, self.base.distance
        if self.is_control("pbrf"):
            seed = derive_seed(subject.seed, "pbrf", stream)
            return _Epochs(network, training.inputs, distance, self.schedule.batch_size, seed)
        if self.method.is_control:
            return None
        if self.method.name in CONTROLS:  # It would be taken for that control.
            raise Unsupported(
                f"{self.method.name} is also a control. Give the plugin another name."
            )
        summary = self.method.fit(network, subject.summarized(training), distance, subject.seed)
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


def removals(
    settings: Settings, request: Request, seed: int, experiment: str, always: Collection[str]
) -> Iterator[Removal]:
    """The methods that get this seed. The controls in `always` join whatever the user names."""
    base = BaseNetwork(request.anchor(seed), Recipe(**settings.base))
    schedule, named = Schedule(**settings.response), "estimators" in request.named
    controls = [name for name, (users, _) in CONTROLS.items() if experiment in users]
    chosen = [method for method in request.methods if method.takes_part_in(experiment)]
    labels = {method.label for method in chosen}
    joining = [name for name in controls if name not in labels and (name in always or not named)]
    for method in [*map(Method.control, joining), *chosen] if chosen else ():
        if is_main(settings, request, method) or gets(request, seed, settings.other_seeds):
            yield Removal(base, schedule, _fresh(method.with_samples(schedule.batch_size)))


def is_main(settings: Settings, request: Request, method: Method) -> bool:
    return method.label in settings.main or "estimators" in request.named or not method.is_built_in


def gets(request: Request, seed: int, count: int) -> bool:
    """Whether the seed is among the profile's first. Seeds that the user chose all are."""
    return count > 0 and ("seeds" in request.named or seed in request.seeds[:count])


def numbers(values: Tensor | Sequence[float]) -> list[float | None]:
    """For a table: to six digits, and blank where a solve diverged."""
    return [float(f"{own:.6g}") if math.isfinite(own) else None for own in map(float, values)]


def _fresh(method: Method) -> Method:
    """All removed points share a step's draws, so there is nothing to save by using them again."""
    if "reuse" not in method.options or "reuse" in method.written:
        return method
    return dataclasses.replace(method, options={**method.options, "reuse": 1})
