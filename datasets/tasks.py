"""What the experiments need from a data set."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Split: TypeAlias = Literal["train", "test"]


class Examples(NamedTuple):
    inputs: Tensor
    labels: Tensor

    def to(self, device: torch.device | str) -> "Examples":
        return Examples(self.inputs.to(device), self.labels.to(device))

    def select(self, rows: Tensor) -> "Examples":
        return Examples(self.inputs[rows], self.labels[rows])


@dataclass(frozen=True, eq=False)
class TaskSequence(ABC):
    """Classification tasks that one network learns in turn."""

    name: str
    network: str
    """The name of the architecture that goes with the data."""
    fingerprint: str
    """A hash of the examples."""
    features: int
    classes: int

    @abstractmethod
    def examples(self, task: int, split: Split) -> Examples:
        """Float32 inputs and int64 labels. Tasks count from 1."""


def fingerprint(*arrays: NDArray[Any]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
