"""One task's view of a multi-head network. Estimators see only such views."""

from torch import nn

from fsdbench.datasets import TaskSequence
from fsdbench.estimators.networks.running import Head


def task_view(model: nn.Module, data: TaskSequence, task: int) -> nn.Module:
    """`model` is a whole network or any task's view. With a single head, it is its own view."""
    if not data.multi_head:
        return model
    network = model.network if isinstance(model, Head) else model
    return Head(network, (task - 1) * data.classes, task * data.classes)
