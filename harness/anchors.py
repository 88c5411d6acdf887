"""The anchor: a network trained on task 1, which all experiments and estimators share."""

from dataclasses import dataclass

from torch import nn

from fsdbench.datasets import Examples, TaskSequence
from fsdbench.datasets.tasks import Split
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.randomness import derive_seed
from fsdbench.harness.architectures import new_network
from fsdbench.harness.heads import task_view
from fsdbench.harness.jobs import Job, Result
from fsdbench.harness.training import Training, outputs_of, train


@dataclass(frozen=True, eq=False)
class Anchor(Job):
    data: TaskSequence
    training: Training
    seed: int
    device: str

    @property
    def title(self) -> str:
        return f"the anchor of seed {self.seed}"

    def run(self, *needed: Result) -> Result:
        model, examples = self._untrained().to(self.device), self.examples(1)
        for _ in train(
            model,
            examples,
            lr=self.training.lr,
            batch_size=self.training.batch_size,
            stops=[self.training.steps(examples)],
            seed=derive_seed(self.seed, "anchor"),
        ):
            pass
        return Result(tensors=model.state_dict())

    def examples(self, task: int, split: Split = "train") -> Examples:
        return self.data.examples(task, split).to(self.device)

    def network(self, result: Result, prefix: str = "") -> nn.Module:
        """Task 1's view of a new network with the weights that a job stored under `prefix`."""
        model = self._untrained()
        model.load_state_dict({name: result.tensors[prefix + name] for name in model.state_dict()})
        return model.to(self.device)

    def _untrained(self) -> nn.Module:
        return task_view(new_network(self.data, self.seed), self.data, 1)


class Truth:
    """`true_fsd` for many models, with the anchor's outputs computed once."""

    def __init__(self, anchor: nn.Module, examples: Examples, distance: str) -> None:
        self._inputs, self._distance = examples.inputs, Distance(distance)
        self._outputs = outputs_of(anchor, examples.inputs).double()

    def __call__(self, model: nn.Module) -> float:
        return float(self._distance(self._outputs, outputs_of(model, self._inputs).double()))
