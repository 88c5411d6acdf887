"""The tiny float64 networks of `fsdbench check`, each in train mode and with labelled data."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

_CLASSES = 3


class Toy(NamedTuple):
    anchor: nn.Sequential
    inputs: Tensor
    other_inputs: Tensor
    """From another distribution."""
    labels: Tensor


def table(rows: int, columns: int = 6) -> Toy:
    """One column is constant."""
    labels = torch.randint(_CLASSES, (rows,))
    inputs = torch.randn(rows, columns).double() + torch.randn(_CLASSES, columns)[labels]
    inputs[:, 2] = 0.5
    layers = nn.Linear(columns, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 7), nn.ReLU()
    anchor = nn.Sequential(*layers, nn.Linear(7, _CLASSES))
    return Toy(anchor.double(), inputs, 2 * inputs + 1, labels)


def images(rows: int) -> Toy:
    labels = torch.randint(_CLASSES, (rows,))
    inputs = (torch.rand(rows, 3, 10, 10).double() + torch.rand(_CLASSES, 3, 10, 10)[labels]) / 2
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AvgPool2d(4), nn.Dropout()
    anchor = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, _CLASSES))
    return Toy(anchor.double(), inputs, inputs.square(), labels)


def tokens(rows: int, vocabulary: int = 9) -> Toy:
    """A causal language model. Each row's tokens climb by small steps."""
    labels = torch.randint(_CLASSES, (rows,))
    ids = (labels[:, None] + torch.randint(3, (rows, 5)).cumsum(1)) % vocabulary
    layers = nn.Embedding(vocabulary, 6), _SumSoFar(), nn.Linear(6, 8), nn.Tanh(), nn.Dropout()
    anchor = nn.Sequential(*layers, nn.Linear(8, vocabulary))
    return Toy(anchor.double(), ids, ids // 2, labels)


class _SumSoFar(nn.Module):
    def forward(self, hidden: Tensor) -> Tensor:
        return hidden.cumsum(1)


TOYS = (table, images, tokens)
