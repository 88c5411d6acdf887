"""Data sets, as sequences of tasks."""

from fsdbench.datasets.catalog import DATASETS, load_dataset
from fsdbench.datasets.tasks import Examples, TaskSequence

__all__ = ["DATASETS", "Examples", "TaskSequence", "load_dataset"]
