"""The papers' networks."""

from itertools import pairwise

from torch import nn

from fsdbench.datasets import TaskSequence
from fsdbench.estimators.randomness import derive_seed, private_randomness

HIDDEN_WIDTHS = {"mlp-2x100": (100, 100), "mlp-2x512": (512, 512)}


def new_network(data: TaskSequence, seed: int) -> nn.Module:
    """The data set's ReLU network, with PyTorch's default initialization."""
    widths = (data.features, *HIDDEN_WIDTHS[data.network], data.classes)
    with private_randomness(derive_seed(seed, "initialization")):
        layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])
