"""Data sets, as sequences of tasks."""

from fsdbench.datasets.catalog import DATASETS, load_dataset, register_dataset
from fsdbench.datasets.given import Task
from fsdbench.datasets.tasks import Examples, TaskSequence
from fsdbench.datasets.tokenizing import tokenized

__all__ = [
    "DATASETS",
    "Examples",
    "Task",
    "TaskSequence",
    "load_dataset",
    "register_dataset",
    "tokenized",
]
