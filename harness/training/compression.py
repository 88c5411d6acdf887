"""Changing a network's weight matrices as people do to save memory: LoRA, rounding and pruning."""

import copy
import math
from collections import Counter
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fsdbench.estimators.curvature.layers import find_layers
from fsdbench.estimators.networks.copies import frozen_copy
from fsdbench.estimators.tracing.calls import trace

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


def hidden_layers(model: nn.Module, inputs: Tensor) -> dict[str, bool]:
    """The layers of `matrices` but for the head, and whether each is stored as (in, out).

    A pass shows both. The head is the last matrix that it uses.
    """
    watched = frozen_copy(model)
    calls = find_layers(watched, trace(watched, inputs))
    used = [call for call in calls if call.kind in ("linear", "convolution")]
    transposed = {call.weight for call in used if call.transposed}
    return {
        name: f"{name}.weight" in transposed
        for name in matrices(model)
        if used and f"{name}.weight".removeprefix(".") != used[-1].weight
    }


@torch.no_grad()
def to_codes(model: nn.Module, bits: int, layers: Mapping[str, bool]) -> None:
    """Store each weight of these `hidden_layers` as an integer code, as quantized models do.

    Just the scales and offsets are then trained, so the model keeps its number of bits.
    """
    model.requires_grad_(False)
    for name, is_transposed in layers.items():
        layer = model.get_submodule(name)
        weight = layer.get_parameter("weight")
        groups = _Groups(weight, bits, is_transposed)
        weight.copy_(groups.codes(weight))
        parametrize.register_parametrization(layer, "weight", groups)


class _Groups(nn.Module):
    """From codes to weights. A group is neighbouring inputs of one output.

    At first its levels lie evenly from its least weight to its greatest. The offset is midway.
    """

    def __init__(self, weight: Tensor, bits: int, is_transposed: bool) -> None:
        super().__init__()
        self.is_transposed, self.middle = is_transposed, (2**bits - 1) / 2
        least, greatest = self._grouped(weight).aminmax(dim=-1, keepdim=True)
        self.scale = nn.Parameter((greatest - least) / (2**bits - 1))
        self.offset = nn.Parameter((greatest + least) / 2)

    def codes(self, weight: Tensor) -> Tensor:
        steps = (self._grouped(weight) - self.offset) / self.scale
        codes = (steps.nan_to_num(0, 0, 0) + self.middle).round().clamp(0, 2 * self.middle)
        return self._shaped(codes, weight)

    def forward(self, codes: Tensor) -> Tensor:
        steps = self._grouped(codes) - self.middle
        return self._shaped(self.offset.addcmul(self.scale, steps), codes)

    def _grouped(self, values: Tensor) -> Tensor:
        """(outputs, groups, inputs in a group). A short last group repeats its last value."""
        rows = values.T if self.is_transposed else values.flatten(1)
        if lacking := -rows.shape[1] % _GROUP:
            rows = torch.cat([rows, rows[:, -1:].expand(-1, lacking)], 1)
        return rows.view(len(rows), -1, _GROUP)

    def _shaped(self, groups: Tensor, like: Tensor) -> Tensor:
        if self.is_transposed:
            return groups.flatten(1)[:, : len(like)].T
        return groups.flatten(1)[:, : like[0].numel()].reshape(like.shape)


@torch.no_grad()
def quantize(model: nn.Module, bits: float) -> None:
    """Round to levels that lie evenly around 0 and reach each group's largest weight."""
    for weight in matrices(model).values():
        groups = nn.functional.pad(weight.flatten(), (0, -weight.numel() % _GROUP)).view(-1, _GROUP)
        unit = groups.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
        rounded = (groups / unit).nan_to_num(0).round() * unit
        weight.copy_(rounded.flatten()[: weight.numel()].view(weight.shape))


@torch.no_grad()
def prune(model: nn.Module, share: float, layers: Collection[str] | None = None) -> None:
    """Zero this share of each matrix, or of those of these layers: its smallest weights."""
    for name, weight in matrices(model).items():
        if (layers is None or name in layers) and (count := round(share * weight.numel())):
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
