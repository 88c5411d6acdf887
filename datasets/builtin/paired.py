"""Split MNIST and Split Fashion: the ten classes in five pairs, 0/1 to 8/9."""

from dataclasses import dataclass

import numpy as np

from fsdbench.datasets.builtin.mnist import Digits
from fsdbench.datasets.tasks import Examples, Split, TaskSequence, from_bytes
from fsdbench.estimators import FsdError

TASKS = 5


@dataclass(frozen=True, eq=False)
class PairedDigits(TaskSequence):
    """Pixels lie in [0, 1]. With a single head the labels stay 0 to 9, from task 1 on."""

    digits: Digits

    def examples(self, task: int, split: Split) -> Examples:
        self.require(task, split)
        labels = getattr(self.digits, f"{split}_labels")
        rows = labels // 2 == task - 1
        images = getattr(self.digits, f"{split}_images")[rows]
        return from_bytes(images, labels[rows] % 2 if self.multi_head else labels[rows])


def paired(name: str, network: str, digits: Digits, multi_head: bool) -> PairedDigits:
    for split, labels in (("training", digits.train_labels), ("test", digits.test_labels)):
        if len(absent := np.setdiff1d(range(2 * TASKS), labels)):
            raise FsdError(f"{name} needs all ten classes, but no {split} image is a {absent[0]}.")
    return PairedDigits(
        name,
        network,
        digits.fingerprint,
        28 * 28,
        2 if multi_head else 2 * TASKS,
        digits,
        tasks=TASKS,
        multi_head=multi_head,
    )
