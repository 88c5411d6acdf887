"""The papers' networks."""

from collections.abc import Callable
from itertools import pairwise

from torch import nn

from fsdbench.datasets import TaskSequence
from fsdbench.estimators import FsdError
from fsdbench.estimators.randomness import derive_seed, private_randomness

HIDDEN_WIDTHS = {"mlp-2x100": (100, 100), "mlp-2x512": (512, 512)}


class ConvNet(nn.Sequential):
    """A CNN of ours. Unlike a `forward` that calls `view`, it takes images in any memory layout."""


def new_network(data: TaskSequence, seed: int) -> nn.Module:
    """The data set's whole network, with PyTorch's default initialization."""
    with private_randomness(derive_seed(seed, "initialization")):
        return NETWORKS[data.network](data)


def mlp_2x100(data: TaskSequence) -> nn.Module:
    """Two hidden layers of 100 ReLUs."""
    return _mlp(data, HIDDEN_WIDTHS["mlp-2x100"])


def mlp_2x512(data: TaskSequence) -> nn.Module:
    """Two hidden layers of 512 ReLUs."""
    return _mlp(data, HIDDEN_WIDTHS["mlp-2x512"])


def cifar_cnn(data: TaskSequence) -> nn.Module:
    """FROMP's CNN: four convolutions, a dense layer of 512, and dropout."""
    channels, height, width = _image_shape(data, smallest=10)
    pooled = [((side - 2) // 2 - 2) // 2 for side in (height, width)]
    return ConvNet(
        *_block(nn.Conv2d(channels, 32, 3, padding=1), nn.Conv2d(32, 32, 3)),
        *_block(nn.Conv2d(32, 64, 3, padding=1), nn.Conv2d(64, 64, 3)),
        *_dense(64 * pooled[0] * pooled[1], 512, data.outputs),
    )


def small_cnn(data: TaskSequence) -> nn.Module:
    """Two convolutions, a dense layer of 64, and dropout."""
    channels, height, width = _image_shape(data, smallest=7)
    pooled = [((side + 1) // 2 - 2) // 2 for side in (height, width)]
    return ConvNet(
        *_block(nn.Conv2d(channels, 8, 5, stride=2, padding=2), nn.Conv2d(8, 8, 3)),
        *_dense(8 * pooled[0] * pooled[1], 64, data.outputs),
    )


NETWORKS: dict[str, Callable[[TaskSequence], nn.Module]] = {
    "mlp-2x100": mlp_2x100,
    "mlp-2x512": mlp_2x512,
    "cifar-cnn": cifar_cnn,
    "small-cnn": small_cnn,
}


def _mlp(data: TaskSequence, hidden: tuple[int, ...]) -> nn.Module:
    widths = (data.features, *hidden, data.outputs)
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    flatten = [nn.Flatten()] if len(data.input_shape) > 1 else []
    return nn.Sequential(*flatten, *layers[:-1])


def _block(first: nn.Module, second: nn.Module) -> list[nn.Module]:
    return [first, nn.ReLU(), second, nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.25)]


def _dense(features: int, hidden: int, outputs: int) -> list[nn.Module]:
    first, last = nn.Linear(features, hidden), nn.Linear(hidden, outputs)
    return [nn.Flatten(), first, nn.ReLU(), nn.Dropout(0.5), last]


def _image_shape(data: TaskSequence, smallest: int) -> tuple[int, ...]:
    if len(data.input_shape) != 3 or min(data.input_shape[1:]) < smallest:
        raise FsdError(
            f"This CNN takes images of shape (channels, height, width), {smallest} pixels a side "
            f"or more, but the inputs have shape {data.input_shape}."
        )
    return data.input_shape
