"""The real data sets' sizes with no examples in them, to plan a run before any download."""

from dataclasses import dataclass

import torch

from fsdbench.datasets.builtin.uci import KNOWN
from fsdbench.datasets.tasks import Examples, Split, TaskSequence


@dataclass(frozen=True, eq=False)
class Outline(TaskSequence):
    """Its examples are zeros, and take no memory. No job may run on it."""

    first_rows: int
    later_rows: int

    def examples(self, task: int, split: Split) -> Examples:
        self.require(task, split)
        rows = self.first_rows if task == 1 else self.later_rows
        rows = rows if split == "train" else rows // 6
        is_real = self.loss == "squared"
        labels = torch.zeros(rows, 1) if is_real else torch.arange(rows) % self.classes
        return Examples(torch.zeros(()).expand(rows, *self.input_shape), labels)


def outline(name: str, network: str) -> Outline:
    """Of a built-in data set that is downloaded where it is missing."""
    names = name, network, "outline"
    if name in KNOWN:
        return Outline(*names, KNOWN[name].inputs, 1, KNOWN[name].rows, 0, tasks=1, loss="squared")
    if name == "split-cifar":
        return Outline(*names, 3072, 10, 50_000, 5000, tasks=6, shape=(3, 32, 32), multi_head=True)
    if name.startswith("split-"):
        heads = not name.endswith("single-head")
        return Outline(*names, 784, 2 if heads else 10, 12_000, 12_000, tasks=5, multi_head=heads)
    return Outline(*names, 784, 10, 60_000, 60_000, tasks=1 if name == "mnist" else 10)
