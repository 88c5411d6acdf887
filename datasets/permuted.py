"""Permuted MNIST: every task shows the same digits with its own order of pixels."""

from dataclasses import dataclass

import numpy as np
import torch

from fsdbench.datasets.mnist import Digits
from fsdbench.datasets.tasks import Examples, Split, TaskSequence
from fsdbench.estimators import FsdError

TASKS = 10


@dataclass(frozen=True, eq=False)
class PermutedDigits(TaskSequence):
    """Pixels lie in [0, 1]. Task 1 is unpermuted, and the orders do not depend on a run's seed."""

    digits: Digits

    def examples(self, task: int, split: Split) -> Examples:
        if not 1 <= task <= TASKS:
            raise FsdError(f"{self.name} has tasks 1 to {TASKS}, not {task}.")
        if split not in ("train", "test"):
            raise FsdError.unknown("split", split, ("train", "test"))
        images = getattr(self.digits, f"{split}_images")
        labels = getattr(self.digits, f"{split}_labels")
        if task > 1:
            images = images.take(np.random.RandomState(task - 1).permutation(self.features), axis=1)
        inputs = torch.tensor(images, dtype=torch.float32).div_(255)
        return Examples(inputs, torch.tensor(labels, dtype=torch.int64))


def permuted(name: str, network: str, digits: Digits) -> PermutedDigits:
    return PermutedDigits(name, network, digits.fingerprint, 28 * 28, 10, digits)
