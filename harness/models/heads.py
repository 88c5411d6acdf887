"""One task's view of a multi-head network. Estimators see only such views."""

from torch import Tensor, nn

from fsdbench.datasets import TaskSequence


class Head(nn.Module):
    """Shares the network's parameters, and returns its outputs from `start` up to `stop`."""

    def __init__(self, network: nn.Module, start: int, stop: int) -> None:
        super().__init__()
        self.network, self.start, self.stop = network, start, stop

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.network(inputs)
        return outputs[:, self.start : self.stop]


def task_view(model: nn.Module, data: TaskSequence, task: int) -> nn.Module:
    """`model` is a whole network or any task's view. With a single head, it is its own view."""
    if not data.multi_head:
        return model
    network = model.network if isinstance(model, Head) else model
    return Head(network, (task - 1) * data.classes, task * data.classes)
