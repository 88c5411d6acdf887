"""A layer's block of Δθ, and the key under which a state keeps its factors.

The key is `<weight>|<bias>`. `^T` follows the name of a weight that is stored as (in, out).
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from fsdbench.estimators.basics.precision import widened
from fsdbench.estimators.core.interface import State, under
from fsdbench.estimators.curvature.layers import Layer

_TRANSPOSED = "^T"


def key_of(layer: Layer) -> str:
    weight, *bias = layer.parameters
    return "|".join([weight + _TRANSPOSED * layer.transposed, *bias])


def joined(tensors: Mapping[str, Tensor], key: str, width: int, leading: int = 0) -> Tensor:
    """A layer's weight as a matrix of `width` columns, with the bias as the last.

    The first `leading` axes of the tensors are kept.
    """
    name, *bias = key.split("|")
    weight = tensors[name.removesuffix(_TRANSPOSED)]
    weight = weight.mT if name.endswith(_TRANSPOSED) else weight
    kept = weight.shape[:leading]
    columns = [tensors[one].reshape(*kept, -1, 1) for one in bias]
    return widened(torch.cat([weight.reshape(*kept, -1, width - len(bias)), *columns], -1))


def block_of(steps: Mapping[str, Tensor], key: str, factor: Tensor) -> Tensor:
    """ΔW as ([groups,] out, in), to suit a factor of shape ([groups,] in, in)."""
    step = joined(steps, key, factor.shape[-1])
    return torch.unflatten(step, 0, (len(factor), -1)) if factor.ndim == 3 else step


def diagonal_terms(state: State, steps: Mapping[str, Tensor]) -> list[Tensor]:
    """Σ DΔθ² for each parameter with an entry `D/<parameter>`."""
    diagonals = sorted(under("D/", state).items())
    return [(diagonal * steps[name] * steps[name]).sum() for name, diagonal in diagonals]
