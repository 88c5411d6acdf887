"""The unit in which a job states its cost for `--dry-run`: a row of a plain training step."""

from functools import lru_cache
from typing import NamedTuple

from fsdbench.datasets import TaskSequence
from fsdbench.harness.architectures import Architecture

FORWARD = 0.25
"""What a row costs if it needs no gradient."""

STEP_ROWS = 128
"""The rows of the training step in which estimators state their `call_cost`."""


class Cost(NamedTuple):
    """As much work as plain training of this network on this many rows of the data."""

    rows: float
    data: TaskSequence
    architecture: Architecture


@lru_cache(maxsize=32)
def task_size(data: TaskSequence, task: int) -> int:
    """Its training examples. Tasks are slow to make, so the second stands for all later ones."""
    return task_size(data, 2) if task > 2 else len(data.examples(task, "train").inputs)
