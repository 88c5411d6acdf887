"""What the experiments need from a data set."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fsdbench.estimators import FsdError

Split: TypeAlias = Literal["train", "test"]
Loss: TypeAlias = Literal["cross-entropy", "binary", "squared"]

IGNORED = -100
"""The label of a position that has none, as in torch's losses."""


class Examples(NamedTuple):
    """Inputs and their labels, a row to an example."""

    inputs: Tensor
    labels: Tensor

    def to(self, device: torch.device | str) -> "Examples":
        """The same examples on another device."""
        return Examples(self.inputs.to(device), self.labels.to(device))

    def select(self, rows: Tensor) -> "Examples":
        """The examples at these indices, or under this mask."""
        return Examples(self.inputs[rows], self.labels[rows])


@dataclass(frozen=True, eq=False)
class TaskSequence(ABC):
    """Tasks that one network learns in turn.

    Args:
        name: The data set's name in results.
        network: The name of the architecture that goes with the data.
        fingerprint: A hash of the examples.
        features: The numbers in one input.
        classes: The outputs that one task needs.
        tasks: The number of tasks.
        shape: The shape of one input, unless it is a row of `features` numbers.
        multi_head: Whether each task has its own outputs. Its labels still count from 0.
        loss: What the network is trained with.
        distance: What experiments measure unless the user names another.
        score: The score under cross-entropy. `likelihood` is exp(−loss), for the next token.
        notes: What the user should know of how the data was read.
        source: A hash of the code that made the tasks. The harness fills it in.
    """

    name: str
    network: str
    fingerprint: str
    features: int
    classes: int
    _: KW_ONLY
    tasks: int = 10
    shape: tuple[int, ...] | None = None
    multi_head: bool = False
    loss: Loss = "cross-entropy"
    distance: str = "euclidean"
    score: Literal["accuracy", "likelihood"] = "accuracy"
    notes: tuple[str, ...] = ()
    source: str = ""

    @abstractmethod
    def examples(self, task: int, split: Split) -> Examples:
        """One task's examples. Classes are int64.

        Args:
            task: Counted from 1.
            split: `"train"` or `"test"`.
        """

    def divided(self, task: int, split: Split) -> Examples:
        """`examples` for continual learning, which needs a test split of task 1 too."""
        return self.examples(task, split)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.features,) if self.shape is None else self.shape

    @property
    def outputs(self) -> int:
        """How many outputs the network needs for all tasks together."""
        return self.classes * (self.tasks if self.multi_head else 1)

    def require(self, task: int, split: Split) -> None:
        """Raise an error unless there is such a task and split."""
        if not 1 <= task <= self.tasks:
            raise FsdError(f"{self.name} has tasks 1 to {self.tasks}, not {task}.")
        if split not in ("train", "test"):
            raise FsdError.unknown("split", split, ("train", "test"))


def from_bytes(images: NDArray[np.uint8], labels: NDArray[np.integer[Any]]) -> Examples:
    """Float32 pixels in [0, 1], and int64 labels."""
    inputs = torch.tensor(np.ascontiguousarray(images), dtype=torch.float32).div_(255)
    return Examples(inputs, torch.tensor(labels, dtype=torch.int64))


def fingerprint(*arrays: NDArray[Any]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
