"""The anchor: a network trained on task 1, which all experiments and estimators share."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from fsdbench.datasets import Examples, TaskSequence
from fsdbench.datasets.tasks import Split
from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.archive import checksum
from fsdbench.estimators.basics.randomness import derive_seed
from fsdbench.estimators.networks.running import placement
from fsdbench.harness.architectures import Architecture, task_view
from fsdbench.harness.engine.jobs import Cost, Job, Result, task_size
from fsdbench.harness.training.loop import Training, constant_score, score_on, train


@dataclass(frozen=True)
class Weights:
    """An anchor that the user gave: the state of the whole network."""

    checksum: str
    tensors: dict[str, Tensor] = field(compare=False)
    """Empty for a pretrained network, which is built with them."""


@dataclass(frozen=True, eq=False)
class Anchor(Job):
    data: TaskSequence
    training: Training
    seed: int
    device: str
    architecture: Architecture
    weights: Weights | None = None
    """If given, nothing is trained."""
    head_only: bool = False
    """Whether just the last linear layer is trained, as for a pretrained network."""

    @property
    def title(self) -> str:
        return f"the anchor of seed {self.seed}"

    def cost(self) -> Cost:
        return self.cost_of(0 if self.weights else self.training.rows(self.size(1)))

    def cost_of(self, rows: float) -> Cost:
        """The cost of training this anchor's network on so many rows. Other jobs use it too."""
        return Cost(rows, self.data, self.architecture)

    def size(self, task: int) -> int:
        return task_size(self.data, task)

    def run(self, *needed: Result) -> Result:
        """The weights, and a row on how well they do task 1."""
        model, examples = self.initial_network(), self.examples(1)
        if self.weights is None:
            if self.head_only:
                *_, head = (m for m in model.modules() if isinstance(m, nn.Linear))
                model.requires_grad_(False)
                head.requires_grad_()
            for _ in train(
                model,
                examples,
                lr=self.training.lr,
                batch_size=self.training.batch_size,
                stops=[self.training.steps(examples)],
                seed=derive_seed(self.seed, "anchor"),
                loss=self.data.loss,
                keep_buffers=self.head_only,
            ):
                pass
        if not all(parameter.isfinite().all() for parameter in model.parameters()):
            raise FsdError("Training diverged. Scale the data, or give an anchor of your own.")
        test = self.examples(1, "test")
        split, scored = ("test", test) if len(test.labels.unique()) > 1 else ("training", examples)
        row = {
            "split": split,
            "score": score_on(model, scored, self.data),
            "constant_score": constant_score(self.data, scored.labels),
            "checksum": checksum(distinct_state(model))[:16],
        }
        return Result([row], distinct_state(model))

    def examples(self, task: int, split: Split = "train") -> Examples:
        """On the network's device, with real inputs in its dtype."""
        return self._placed(self.data.examples(task, split))

    def divided(self, task: int, split: Split = "train") -> Examples:
        """The same, where task 1 must have a test split too."""
        return self._placed(self.data.divided(task, split))

    def set_aside(self, examples: Examples, share: float) -> tuple[Examples, Examples]:
        """The rest, and a random share of them for validation."""
        generator = torch.Generator().manual_seed(derive_seed(self.seed, "validation"))
        order = torch.randperm(len(examples.inputs), generator=generator)
        held_out = max(1, round(share * len(order)))
        return examples.select(order[held_out:]), examples.select(order[:held_out])

    def _placed(self, examples: Examples) -> Examples:
        inputs, labels = examples.to(self.device)
        return Examples(inputs.to(self._dtype) if inputs.is_floating_point() else inputs, labels)

    def summarized(self, examples: Examples) -> Examples | Tensor:
        """What estimators get. They would take whole-number targets for classes."""
        return examples.inputs if self.data.loss == "squared" else examples

    def network(self, result: Result, prefix: str = "") -> nn.Module:
        """Task 1's view of a new network with the weights that a job stored under `prefix`."""
        return self.load(self.initial_network(), result, prefix)

    @staticmethod
    def load(model: nn.Module, result: Result, prefix: str) -> nn.Module:
        stored = {name: result.tensors[prefix + name] for name in distinct_state(model)}
        model.load_state_dict(stored, strict=False)
        return model

    def initial_network(self) -> nn.Module:
        """Task 1's view of a new network, with the user's weights if there are any."""
        network = self.architecture.new(self.data, self.seed)
        if self.weights is not None and self.weights.tensors:
            network.load_state_dict(self.weights.tensors)
        return task_view(network, self.data, 1).to(self.device)

    @cached_property
    def _dtype(self) -> torch.dtype:
        return placement(self.initial_network())[0]


def distinct_state(model: nn.Module) -> dict[str, Tensor]:
    """`state_dict`, with a tied parameter under just its first name."""
    every = dict(model.named_parameters(remove_duplicate=False))
    repeats = every.keys() - dict(model.named_parameters()).keys()
    return {name: tensor for name, tensor in model.state_dict().items() if name not in repeats}
