"""The network whose examples' influence is sought: plain SGD, at the rate that validates best."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fsdbench.datasets import Examples
from fsdbench.estimators import FsdError, Unsupported
from fsdbench.estimators.basics.randomness import derive_seed, private_randomness
from fsdbench.estimators.networks.copies import freeze
from fsdbench.harness.engine.costs import Cost
from fsdbench.harness.engine.jobs import Job, Result
from fsdbench.harness.training.anchors import Anchor
from fsdbench.harness.training.loop import accuracy, descend, outputs_of, shuffled_batches
from fsdbench.harness.training.losses import loss_of

_MIN_EXAMPLES = 20


@dataclass(frozen=True)
class Recipe:
    epochs: int
    batch_size: int
    rates: list[float]
    validation_share: float = 0.1
    most_examples: int | None = None
    """To train on."""
    corrupted_share: float = 0.0
    """Of the labels, validation's too. Each gets another class, drawn uniformly."""


class Division(NamedTuple):
    training: Examples
    validation: Examples
    rows: Tensor
    """Where each training example is in the data set."""
    corrupted: Tensor
    """Whether each training example's label was changed."""


@dataclass(frozen=True, eq=False)
class BaseNetwork(Job):
    """The weights, and a row with the chosen rate."""

    anchor: Anchor
    """Gives the data, the architecture and the seed. It is not run."""
    recipe: Recipe

    @property
    def title(self) -> str:
        return f"the base network on {self.anchor.data.name}, seed {self.anchor.seed}"

    @property
    def distance(self) -> str:
        """The loss's Bregman divergence."""
        return "kl" if self.anchor.data.loss == "cross-entropy" else "euclidean"

    @property
    def _is_given(self) -> bool:
        """The user's weights are taken as they are, unless they have yet to meet wrong labels."""
        return self.anchor.weights is not None and not self.recipe.corrupted_share

    @property
    def size(self) -> int:
        """About how many examples it is trained on."""
        return min(self.anchor.size(1), self.recipe.most_examples or self.anchor.size(1))

    def cost(self) -> Cost:
        return self.anchor.cost_of(len(self.recipe.rates) * self.recipe.epochs * self.size)

    def run(self, *needed: Result) -> Result:
        division, loss = self.division(), self.anchor.data.loss
        if self._is_given:
            return Result([{"base_lr": None}], self.anchor.initial_network().state_dict())
        inputs, labels = division.validation
        best, lowest = None, math.inf
        for rate in self.recipe.rates:
            model = self._trained(division.training, rate)
            if (value := float(loss_of(loss, outputs_of(model, inputs), labels))) < lowest:
                best, lowest = (rate, model), value
        if best is None:
            raise FsdError("SGD diverged at every learning rate. Standardize the data.")
        row = {"base_lr": best[0], "score": accuracy(best[1], division.training, loss)}
        return Result([row], best[1].state_dict())

    def network(self, result: Result) -> nn.Module:
        return freeze(self.anchor.network(result))

    def division(self) -> Division:
        anchor, recipe = self.anchor, self.recipe
        if anchor.data.loss == "binary":
            raise Unsupported("No distance is the binary loss's divergence. Give two logits.")
        examples = anchor.examples(1)
        if len(examples.inputs) < _MIN_EXAMPLES:
            raise Unsupported(f"Influence needs {_MIN_EXAMPLES} examples or more.")
        generator = torch.Generator().manual_seed(derive_seed(anchor.seed, "influence"))
        order = torch.randperm(len(examples.inputs), generator=generator)
        share = 0 if self._is_given else recipe.validation_share
        count = min(round((1 - share) * len(order)), recipe.most_examples or len(order))
        rows, held_out = order[:count], order[count : round(count / (1 - share))]
        (training, corrupted), (validation, _) = (
            self._corrupted(examples.select(part), generator) for part in (rows, held_out)
        )
        return Division(training, validation, rows, corrupted)

    def _corrupted(self, examples: Examples, generator: torch.Generator) -> tuple[Examples, Tensor]:
        labels, data = examples.labels, self.anchor.data
        if not self.recipe.corrupted_share:
            return examples, torch.zeros(len(labels), dtype=torch.bool)
        if data.loss != "cross-entropy" or labels.ndim != 1 or data.classes < 2:
            raise Unsupported("Labels can be corrupted only where each example has one class.")
        count = round(self.recipe.corrupted_share * len(labels))
        chosen = torch.randperm(len(labels), generator=generator) < count
        shifts = torch.randint(1, data.classes, (len(labels),), generator=generator) * chosen
        return Examples(examples.inputs, (labels + shifts.to(labels)) % data.classes), chosen

    def _trained(self, examples: Examples, rate: float) -> nn.Module:
        model, seed, recipe = self.anchor.initial_network().train(), self.anchor.seed, self.recipe

        def objective(batch: Examples) -> Tensor:
            return loss_of(self.anchor.data.loss, model(batch.inputs), batch.labels)

        optimizer = torch.optim.SGD(model.parameters(), rate)
        batches = shuffled_batches(examples, recipe.batch_size, derive_seed(seed, "base"), model)
        steps = recipe.epochs * math.ceil(len(examples.inputs) / recipe.batch_size)
        with private_randomness(derive_seed(seed, "dropout"), examples.inputs.device):
            for step in descend(optimizer, objective, batches, steps):
                if step % 100 == 0 and not all(p.isfinite().all() for p in model.parameters()):
                    break
        return model
