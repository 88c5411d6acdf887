"""Changing a network's weight matrices as people do to save memory: LoRA, rounding and pruning."""

import copy
import math
from collections import Counter

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

_GROUP = 64
"""Weights that share a scale when they are rounded."""


def matrices(model: nn.Module) -> dict[str, Tensor]:
    """The weight matrices by layer name, without embeddings or a head that is tied to one."""
    owners = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    return {
        name: weight
        for name, layer in model.named_modules()
        if isinstance(weight := getattr(layer, "weight", None), nn.Parameter)
        if weight.ndim > 1 and owners[id(weight)] == 1 and not isinstance(layer, nn.Embedding)
    }


@torch.no_grad()
def quantize(model: nn.Module, bits: float) -> None:
    """Round to levels that lie evenly around 0 and reach each group's largest weight."""
    for weight in matrices(model).values():
        groups = nn.functional.pad(weight.flatten(), (0, -weight.numel() % _GROUP)).view(-1, _GROUP)
        unit = groups.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
        rounded = (groups / unit).nan_to_num(0).round() * unit
        weight.copy_(rounded.flatten()[: weight.numel()].view(weight.shape))


@torch.no_grad()
def prune(model: nn.Module, share: float) -> None:
    """Zero this share of each matrix: its smallest weights."""
    for weight in matrices(model).values():
        if count := round(share * weight.numel()):
            weight.masked_fill_(weight.abs() <= weight.abs().flatten().kthvalue(count).values, 0)


def with_lora(model: nn.Module, rank: int) -> nn.Module:
    """A copy in which each matrix is W + BA, and only A and B are trained. B starts at 0."""
    adapted = copy.deepcopy(model).requires_grad_(False)
    for name, weight in matrices(adapted).items():
        parametrize.register_parametrization(
            adapted.get_submodule(name), "weight", _LowRank(weight, rank)
        )
    return adapted


@torch.no_grad()
def merge_lora(adapted: nn.Module, model: nn.Module) -> None:
    """Write W + BA into the network that `adapted` was copied from."""
    for name, weight in matrices(model).items():
        weight.copy_(adapted.get_submodule(name).weight)  # type: ignore[arg-type]


class _LowRank(nn.Module):
    def __init__(self, weight: Tensor, rank: int) -> None:
        super().__init__()
        inputs = weight[0].numel()
        self.down = nn.Parameter(weight.new_empty(rank, inputs).uniform_(-1, 1) / math.sqrt(inputs))
        self.up = nn.Parameter(weight.new_zeros(len(weight), rank))

    def forward(self, weight: Tensor) -> Tensor:
        return weight + (self.up @ self.down).view(weight.shape)
