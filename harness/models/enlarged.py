"""A pretrained image model on small images."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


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
