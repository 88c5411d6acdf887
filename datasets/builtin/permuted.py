"""Permuted MNIST: every task shows the same digits with its own order of pixels."""

from dataclasses import dataclass

import numpy as np

from fsdbench.datasets.builtin.mnist import Digits
from fsdbench.datasets.tasks import Examples, Split, TaskSequence, from_bytes

TASKS = 10


@dataclass(frozen=True, eq=False)
class PermutedDigits(TaskSequence):
    """Pixels lie in [0, 1]. Task 1 is unpermuted, and the orders do not depend on a run's seed."""

    digits: Digits

    def examples(self, task: int, split: Split) -> Examples:
        self.require(task, split)
        images = getattr(self.digits, f"{split}_images")
        labels = getattr(self.digits, f"{split}_labels")
        if task > 1:
            images = images.take(np.random.RandomState(task - 1).permutation(self.features), axis=1)
        return from_bytes(images, labels)


def permuted(name: str, network: str, digits: Digits) -> PermutedDigits:
    return PermutedDigits(name, network, digits.fingerprint, 28 * 28, 10, digits, tasks=TASKS)
