"""A small stand-in for Split CIFAR: digits as images, turned another way in each task."""

from dataclasses import dataclass

import numpy as np

from fsdbench.datasets.builtin.mnist import Digits
from fsdbench.datasets.tasks import Examples, Split, TaskSequence, from_bytes

_SHAPE = (1, 28, 28)


@dataclass(frozen=True, eq=False)
class TurnedDigits(TaskSequence):
    """Task 1 is upright. Each task adds a quarter turn, and tasks 5 and 6 are mirrored too."""

    digits: Digits

    def examples(self, task: int, split: Split) -> Examples:
        self.require(task, split)
        images = getattr(self.digits, f"{split}_images").reshape(-1, *_SHAPE)
        images = np.rot90(images if task <= 4 else images[..., ::-1], task - 1, axes=(2, 3))
        return from_bytes(images, getattr(self.digits, f"{split}_labels"))


def turned(name: str, network: str, digits: Digits) -> TurnedDigits:
    return TurnedDigits(
        name,
        network,
        digits.fingerprint,
        28 * 28,
        10,
        digits,
        tasks=6,
        shape=_SHAPE,
        multi_head=True,
    )
