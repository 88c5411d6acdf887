"""The second network of each pair: the anchor fine-tuned, adapted, quantized or pruned."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from torch import nn

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.randomness import derive_seed, private_randomness
from fsdbench.harness.engine.costs import FORWARD, Cost
from fsdbench.harness.engine.jobs import Job, Result, Row
from fsdbench.harness.models.heads import task_view
from fsdbench.harness.training import compression
from fsdbench.harness.training.anchors import Anchor, distinct_state
from fsdbench.harness.training.loop import train
from fsdbench.harness.training.truth import Truth


@dataclass(frozen=True, eq=False)
class PairRun(Job):
    """Changes the anchor in turn, and keeps the weights and the true FSD after each change."""

    anchor: Anchor
    distance: str

    @property
    def count(self) -> int:
        raise NotImplementedError

    def changes(self, model: nn.Module) -> Iterator[Row]:
        """Changes `model` in place, and yields the columns that describe each change."""
        raise NotImplementedError

    def needs(self) -> list[Job]:
        return [self.anchor]

    def cost(self) -> Cost:
        return self.anchor.cost_of(self.count * FORWARD * self.anchor.size(1))

    def run(self, *needed: Result) -> Result:
        model, result = self.anchor.network(needed[0]), Result()
        truth = Truth(model, self.anchor.examples(1), self.distance)
        for number, row in enumerate(self.changes(model)):
            true_fsd, error = truth.with_error(model)
            if not math.isfinite(true_fsd):
                raise FsdError(f"Training diverged within {row['steps']} steps.")
            result.rows.append(row | {"true_fsd": true_fsd, "true_error": error})
            state = distinct_state(model).items()
            result.tensors.update({f"{number}/{name}": tensor.clone() for name, tensor in state})
        return result


@dataclass(frozen=True, eq=False)
class FinetuneRun(PairRun):
    """One training run on a later task, with a pair at each stop."""

    task: int
    lr: float
    steps: list[int]
    batch_size: int
    rank: int = 0
    """Of LoRA. 0: all weights are trained."""

    @property
    def title(self) -> str:
        kind = "LoRA pairs" if self.rank else "pairs"
        return f"the {kind} of task {self.task}, lr {self.lr:g}, seed {self.anchor.seed}"

    @property
    def count(self) -> int:
        return len(self.steps)

    def cost(self) -> Cost:
        return self.anchor.cost_of(max(self.steps) * self.batch_size + super().cost().rows)

    def changes(self, model: nn.Module) -> Iterator[Row]:
        seed = derive_seed(self.anchor.seed, "departure", self.task, repr(self.lr))
        with private_randomness(seed):
            trained = compression.with_lora(model, self.rank) if self.rank else model
        family = {"family": "lora" if self.rank else "finetuned", "level": float(self.rank)}
        for step in train(
            task_view(trained, self.anchor.data, self.task),
            self.anchor.examples(self.task),
            lr=self.lr,
            batch_size=self.batch_size,
            stops=self.steps,
            seed=seed,
            loss=self.anchor.data.loss,
            keep_buffers=True,
        ):
            if self.rank:
                compression.merge_lora(trained, model)
            yield {"task": self.task, "lr": self.lr, "steps": step, **family}


@dataclass(frozen=True, eq=False)
class CompressionRun(PairRun):
    family: Literal["quantized", "pruned"]
    levels: list[float]
    """Bits, or the shares that are pruned."""

    @property
    def title(self) -> str:
        return f"the {self.family} pairs, seed {self.anchor.seed}"

    @property
    def count(self) -> int:
        return len(self.levels)

    def changes(self, model: nn.Module) -> Iterator[Row]:
        original = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        compress = compression.quantize if self.family == "quantized" else compression.prune
        for level in self.levels:
            model.load_state_dict(original)
            compress(model, level)
            yield {"task": 0, "lr": 0.0, "steps": 0, "family": self.family, "level": float(level)}
