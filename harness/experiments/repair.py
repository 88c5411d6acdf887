"""Repair: the anchor is pruned or quantized, and then trained on its own summary alone.

It stays compressed: pruned weights stay 0, and quantized ones keep their integer codes.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from fsdbench.estimators import FsdError, Unsupported
from fsdbench.estimators.core.sampled import shares_passes
from fsdbench.harness.engine.jobs import Cost, Job, Result, Row
from fsdbench.harness.experiments.summary_training import (
    Stopwatch,
    SummaryTraining,
    fitted,
    tested,
    testing_cost,
    trained,
    training_cost,
)
from fsdbench.harness.planning.experiment import Entry, Request, register_experiment
from fsdbench.harness.planning.methods import Control, Method
from fsdbench.harness.training import compression
from fsdbench.harness.training.anchors import Anchor


class Uncompressed(Control):
    """The anchor, before it is pruned or quantized."""

    name = "uncompressed"


class Unrepaired(Control):
    """The compressed network as it is."""

    name = "unrepaired"


@register_experiment("repair")
@dataclass(frozen=True)
class Repair(SummaryTraining):
    """How much of the harm of pruning or quantizing is undone by minimizing a summary."""

    order = 11
    min_tasks = 1
    controls = (Uncompressed, Unrepaired)

    family: str
    """`pruned` or `quantized`."""
    level: float
    """The share of each hidden layer's weights that is pruned, or the bits."""

    def __post_init__(self) -> None:
        is_share, are_bits = 0 < self.level < 1, self.level in range(1, 17)
        if not {"pruned": is_share, "quantized": are_bits}.get(self.family):
            raise FsdError(
                "repair needs the family pruned with a level between 0 and 1, or quantized with "
                f"1 to 16 bits, not {self.family} with {self.level}."
            )

    def plan(self, request: Request, seed: int) -> Iterator[Entry]:
        given = request.anchor(seed), request.distance, self.family, float(self.level)
        yield Entry(Method.from_control(Uncompressed), Original(*given))
        yield Entry(Method.from_control(Unrepaired), Compressed(*given))
        for method in self.estimators(request):
            yield Entry(method, Repaired(*given, method, self.steps))


@dataclass(frozen=True, eq=False)
class Compressed(Job):
    anchor: Anchor
    distance: str
    family: str
    level: float

    @property
    def title(self) -> str:
        return f"the {self.family} network, seed {self.anchor.seed}"

    def needs(self) -> list[Job]:
        return [self.anchor]

    def cost(self) -> Cost:
        return self.anchor.cost_of(testing_cost(self.anchor, 1))

    def compressed(self, weights: Result) -> nn.Module:
        """Just what a repair may change needs gradients."""
        model = self.anchor.network(weights)
        layers = compression.hidden_layers(model, self.anchor.examples(1).inputs[:2])
        if not layers:
            raise Unsupported("The network has no weight matrix before its last to compress.")
        if self.family == "pruned":
            compression.prune(model, self.level, layers)
        else:
            compression.to_codes(model, int(self.level), layers)
        return model

    def row(self, model: nn.Module, dense: nn.Module) -> Row:
        settings = {"family": self.family, "level": self.level, "keeps_examples": False}
        return tested(model, dense, self.anchor, 1, self.distance) | settings

    def run(self, *needed: Result) -> Result:
        return Result([self.row(self.compressed(needed[0]), self.anchor.network(needed[0]))])


@dataclass(frozen=True, eq=False)
class Original(Compressed):
    @property
    def title(self) -> str:
        return f"the network before it is {self.family}, seed {self.anchor.seed}"

    def run(self, *needed: Result) -> Result:
        dense = self.anchor.network(needed[0])
        return Result([self.row(dense, dense)])


@dataclass(frozen=True, eq=False)
class Repaired(Compressed):
    method: Method
    steps: int

    @property
    def title(self) -> str:
        return f"repair by {self.method.label}, seed {self.anchor.seed}"

    def cost(self) -> Cost:
        return self.anchor.cost_of(training_cost(self.method, self.anchor, 1, self.steps))

    def run(self, *needed: Result) -> Result:
        anchor, estimator, is_pruned = self.anchor, self.method.estimator(), self.family == "pruned"
        if not is_pruned and (estimator.blind_to_activations or not shares_passes(estimator)):
            raise Unsupported(
                f"{self.method.name} needs a model with the anchor's own parameters, and a "
                "quantized one has codes, scales and offsets in their place."
            )
        model, dense = self.compressed(needed[0]), anchor.network(needed[0])
        examples, watch = anchor.summarized(anchor.divided(1)), Stopwatch(dense)
        summary = self.method.fit(dense, examples, self.distance, anchor.seed)
        found = fitted(summary, watch.lap()) | {"keeps_examples": self.method.keeps_examples}
        found |= trained(model, [summary], self.steps, keep_zeros=is_pruned)
        return Result([self.row(model, dense) | found])
