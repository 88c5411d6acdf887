"""Networks by name: the papers', and those that plugins register."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self, TypeAlias, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsdbench.datasets import TaskSequence
from fsdbench.datasets.builtin.prose import GPT2
from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.errors import describe
from fsdbench.estimators.basics.randomness import derive_seed, private_randomness
from fsdbench.estimators.basics.registry import Registry, description_of, module_of, origin_of
from fsdbench.estimators.networks.running import Head, checked_forward, evaluating, placement
from fsdbench.harness.identity.code import Code
from fsdbench.harness.models.plain import pretrained_copy

HIDDEN_WIDTHS = {
    f"mlp-{depth}x{width}": (width,) * depth
    for depth, widths in {1: [400], 2: [100, 128, 256, 300, 500, 512, 1024], 4: [200]}.items()
    for width in widths
}

Build: TypeAlias = Callable[[TaskSequence], nn.Module]
Builder = TypeVar("Builder", bound=Build)


@dataclass(frozen=True)
class RegisteredNetwork:
    description: str
    build: Build
    origin: str


NETWORKS: Registry[RegisteredNetwork] = Registry("network", group="fsdbench.networks")


def register_network(name: str) -> Callable[[Builder], Builder]:
    """Decorator for a function that takes the `TaskSequence`, and gives a new network for it.

    Args:
        name: What `--network` and a data set's `network` call it.
    """
    NETWORKS.require_name(name)

    def add(build: Builder) -> Builder:
        NETWORKS.add(name, RegisteredNetwork(description_of(build), build, origin_of(build)))
        return build

    return add


@dataclass(frozen=True)
class Architecture:
    """A way to make networks, as a job holds it."""

    name: str
    code: Code
    build: Build = dataclasses.field(compare=False)

    @classmethod
    def named(cls, name: str) -> Self:
        entry = NETWORKS.find(name)
        return cls(name, Code.of_modules(module_of(entry)), entry.build)

    def new(self, data: TaskSequence, seed: int) -> nn.Module:
        """The whole network, initialized from the seed."""
        with private_randomness(derive_seed(seed, "initialization")):
            try:
                network: object = self.build(data)
            except FsdError:
                raise
            except (Exception, SystemExit) as error:
                raise FsdError(f"The network {self.name} failed: {describe(error)}") from error
            if not isinstance(network, nn.Module):
                kind = type(network).__name__
                raise FsdError(f"The network {self.name} is a {kind}, not a torch.nn.Module.")
            if any(map(nn.parameter.is_lazy, network.parameters())):
                _give_lazy_layers_their_shapes(network, data.examples(1, "train").inputs)
        return network


class ConvNet(nn.Sequential):
    """A CNN of ours. Unlike a `forward` that calls `view`, it takes images in any memory layout."""


class ChannelsLast(ConvNet):
    """Lays its images out with the channels innermost, which saves a quarter of a CPU's step."""

    def forward(self, images: Tensor) -> Tensor:
        # `vmap` refuses to be given a memory format.
        outputs: Tensor = super().forward(images.movedim(1, 3).contiguous().movedim(3, 1))  # type: ignore[no-untyped-call]
        return outputs


def new_network(data: TaskSequence, seed: int) -> nn.Module:
    """The network that goes with the data set."""
    return Architecture(data.network, Code(), NETWORKS.find(data.network).build).new(data, seed)


def _give_lazy_layers_their_shapes(network: nn.Module, inputs: Tensor) -> None:
    """Their weights are drawn from the global random state, as the other layers' were."""
    (dtype, device), rows = placement(network), inputs[:3]
    with evaluating(network, device):
        rows = rows.to(device, dtype if rows.is_floating_point() else rows.dtype)
        checked_forward(network, rows, "network")


@register_network("mlp-2x100")
def mlp_2x100(data: TaskSequence) -> nn.Module:
    """Two hidden layers of 100 ReLUs."""
    return _mlp(data, HIDDEN_WIDTHS["mlp-2x100"])


@register_network("mlp-2x512")
def mlp_2x512(data: TaskSequence) -> nn.Module:
    """Two hidden layers of 512 ReLUs."""
    return _mlp(data, HIDDEN_WIDTHS["mlp-2x512"])


def _register_mlp(name: str) -> None:
    hidden = HIDDEN_WIDTHS[name]

    def build(data: TaskSequence) -> nn.Module:
        return _mlp(data, hidden)

    build.__doc__ = f"Hidden layers of ReLUs: {len(hidden)} of {hidden[0]}."
    register_network(name)(build)


for _name in sorted(HIDDEN_WIDTHS.keys() - NETWORKS.keys()):
    _register_mlp(_name)


@register_network("cifar-cnn")
def cifar_cnn(data: TaskSequence) -> nn.Module:
    """FROMP's CNN: four convolutions, a dense layer of 512, and dropout."""
    channels, height, width = _image_shape(data, smallest=10)
    pooled = [((side - 2) // 2 - 2) // 2 for side in (height, width)]
    return ChannelsLast(
        *_conv_block(nn.Conv2d(channels, 32, 3, padding=1), nn.Conv2d(32, 32, 3)),
        *_conv_block(nn.Conv2d(32, 64, 3, padding=1), nn.Conv2d(64, 64, 3)),
        *_dense(64 * pooled[0] * pooled[1], 512, data.outputs),
    )


@register_network("small-cnn")
def small_cnn(data: TaskSequence) -> nn.Module:
    """Two convolutions, a dense layer of 64, and dropout."""
    channels, height, width = _image_shape(data, smallest=7)
    pooled = [((side + 1) // 2 - 2) // 2 for side in (height, width)]
    return ConvNet(
        *_conv_block(nn.Conv2d(channels, 8, 5, stride=2, padding=2), nn.Conv2d(8, 8, 3)),
        *_dense(8 * pooled[0] * pooled[1], 64, data.outputs),
    )


@register_network("transformer-1x32")
def transformer_1x32(data: TaskSequence) -> nn.Module:
    """A causal transformer: one block, 32 wide."""
    return Transformer(data.classes, data.features, 32, 1)


@register_network("transformer-2x64")
def transformer_2x64(data: TaskSequence) -> nn.Module:
    """A causal transformer: two blocks, 64 wide."""
    return Transformer(data.classes, data.features, 64, 2)


@register_network("distilgpt2")
def distilgpt2(data: TaskSequence) -> nn.Module:
    """Pretrained, with 82 million parameters."""
    return pretrained_copy(GPT2)


@register_network("resnet-18")
def resnet_18(data: TaskSequence) -> nn.Module:
    """Pretrained on ImageNet, with a new head. It enlarges images to 64 pixels."""
    _image_shape(data, smallest=1)
    network: Any = pretrained_copy("timm/resnet18.a1_in1k")
    network.reset_classifier(data.outputs)
    return Enlarged(network, 64)


def _mlp(data: TaskSequence, hidden: tuple[int, ...]) -> nn.Module:
    widths = (data.features, *hidden, data.outputs)
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    flatten = [nn.Flatten()] if len(data.input_shape) > 1 else []
    return nn.Sequential(*flatten, *layers[:-1])


def _conv_block(first: nn.Module, second: nn.Module) -> list[nn.Module]:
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


_HEAD_WIDTH = 16


class Transformer(nn.Module):
    """From tokens to the logits of the next: GPT-2's layout, without dropout or tied weights."""

    def __init__(self, vocabulary: int, length: int, width: int, depth: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        for table in (self.tokens, self.places):
            nn.init.normal_(table.weight, std=0.1)
        self.blocks = nn.Sequential(*(_TransformerBlock(width) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def forward(self, ids: Tensor) -> Tensor:
        places = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        hidden = self.blocks(self.tokens(ids) + self.places(places))
        logits: Tensor = self.head(self.norm(hidden))
        return logits


class _TransformerBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attend, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.dense = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        parts = self.attend(self.norm(hidden)).unflatten(-1, (3, -1, _HEAD_WIDTH))
        query, key, value = parts.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        result: Tensor = hidden + self.dense(hidden)
        return result


class Enlarged(nn.Module):
    """Takes pixels in [0, 1], enlarges them to `side`, and normalizes them as timm's model asks."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: Any, side: int) -> None:
        super().__init__()
        self.network, self.side = network, side
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(network.pretrained_cfg[name])[:, None, None])

    def forward(self, images: Tensor) -> Tensor:
        large = functional.interpolate((images - self.mean) / self.std, self.side, mode="bilinear")
        outputs: Tensor = self.network(large)
        return outputs


def task_view(model: nn.Module, data: TaskSequence, task: int) -> nn.Module:
    """`model` is a whole network or any task's view. With a single head, it is its own view."""
    if not data.multi_head:
        return model
    network = model.network if isinstance(model, Head) else model
    return Head(network, (task - 1) * data.classes, task * data.classes)
