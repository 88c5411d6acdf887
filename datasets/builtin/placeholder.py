"""A data set's size without its examples, to plan a run before any download."""

from dataclasses import dataclass

import torch

from fsdbench.datasets.tasks import Examples, Split, TaskSequence


@dataclass(frozen=True, eq=False)
class Placeholder(TaskSequence):
    """Its examples are zeros, and take no memory. No job may run on it."""

    rows: tuple[int, ...]
    """The training examples of task 1, and of each later task if that differs."""

    def examples(self, task: int, split: Split) -> Examples:
        self.require(task, split)
        rows = self.rows[0 if task == 1 else -1] // (1 if split == "train" else 6)
        is_real = self.loss == "squared"
        labels = torch.zeros(rows, 1) if is_real else torch.arange(rows) % self.classes
        return Examples(torch.zeros(()).expand(rows, *self.input_shape), labels)
