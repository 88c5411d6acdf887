"""Sequences of tasks made from MNIST-like images. Pixels lie in [0, 1]."""

from dataclasses import dataclass
from typing import get_args

import numpy as np

from fsdbench.datasets.builtin.mnist import Digits
from fsdbench.datasets.tasks import Examples, Split, TaskSequence, from_bytes
from fsdbench.estimators import FsdError


@dataclass(frozen=True, eq=False)
class DigitTasks(TaskSequence):
    """Tasks made from MNIST-like images. Pixels lie in [0, 1]."""

    digits: Digits


class PermutedDigits(DigitTasks):
    """Each task has its own order of pixels, whatever a run's seed. Task 1 is unpermuted."""

    def examples(self, task: int, split: Split) -> Examples:
        self.require(task, split)
        images, labels = self.digits.split(split)
        if task > 1:
            images = images.take(np.random.RandomState(task - 1).permutation(self.features), axis=1)
        return from_bytes(images, labels)


@dataclass(frozen=True, eq=False)
class PairedDigits(DigitTasks):
    """The ten classes in five pairs, 0/1 to 8/9. With a single head the labels stay 0 to 9."""

    def __post_init__(self) -> None:
        for split in get_args(Split):
            if len(absent := np.setdiff1d(range(10), self.digits.split(split)[1])):
                fault = f"no {split} image is a {absent[0]}"
                raise FsdError(f"{self.name} needs all ten classes, but {fault}.")

    def examples(self, task: int, split: Split) -> Examples:
        self.require(task, split)
        images, labels = self.digits.split(split)
        rows = labels // 2 == task - 1
        return from_bytes(images[rows], labels[rows] % self.classes)


class RotatedDigits(DigitTasks):
    """Task 1 is upright. Each task adds a quarter turn, and tasks 5 and 6 are mirrored too."""

    def examples(self, task: int, split: Split) -> Examples:
        self.require(task, split)
        images, labels = self.digits.split(split)
        images = images.reshape(-1, *self.input_shape)
        images = np.rot90(images if task <= 4 else images[..., ::-1], task - 1, axes=(2, 3))
        return from_bytes(images, labels)
