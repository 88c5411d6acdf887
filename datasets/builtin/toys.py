"""Made-up tasks with one or two inputs, so that a learned function can be drawn."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fsdbench.datasets.tasks import Examples, Split, TaskSequence, fingerprint

_SPLITS: tuple[Split, Split] = ("train", "test")
_STRETCHES = [(-2.0, -0.2), (0.2, 2.0)]
# For each task, the centres of class 0 and class 1.
_CLUSTERS = [
    [(-1.6, 0.5), (-1.6, -0.5)],
    [(-0.8, 1.1), (-0.8, 0.1)],
    [(0.0, -0.6), (0.0, 0.4)],
    [(0.8, -1.2), (0.8, -0.2)],
    [(1.6, 0.9), (1.6, -0.1)],
]


@dataclass(frozen=True, eq=False)
class Points(TaskSequence):
    inputs: NDArray[np.float32]
    """(tasks, splits, examples, features)"""
    labels: NDArray[Any]

    def examples(self, task: int, split: Split) -> Examples:
        self.require(task, split)
        at = task - 1, _SPLITS.index(split)
        return Examples(torch.tensor(self.inputs[at]), torch.tensor(self.labels[at]))


def toy_curve(name: str, network: str, data_dir: Path) -> Points:
    """y = sin 4x + x/2 with a little noise: task 1 left of zero, task 2 right of it."""
    random = np.random.RandomState(0)  # Its stream is frozen.
    x = np.stack([random.uniform(*ends, (2, 250, 1)) for ends in _STRETCHES])
    y = np.sin(4 * x) + x / 2 + random.normal(0, 0.05, x.shape)
    inputs, labels = (values.round(4).astype(np.float32) for values in (x, y))
    content = fingerprint(inputs, labels)
    return Points(name, network, content, 1, 1, inputs, labels, tasks=2, loss="squared")


def toy_plane(name: str, network: str, data_dir: Path) -> Points:
    """Each task adds one cluster of each of two classes, further to the right."""
    random = np.random.RandomState(0)
    labels = np.tile(np.arange(200, dtype=np.int64) % 2, (len(_CLUSTERS), 2, 1))
    centres = np.stack([np.array(pair)[row] for pair, row in zip(_CLUSTERS, labels, strict=True)])
    inputs = (centres + random.normal(0, 0.12, centres.shape)).round(4).astype(np.float32)
    content = fingerprint(inputs, labels)
    return Points(name, network, content, 2, 2, inputs, labels, tasks=len(_CLUSTERS))
