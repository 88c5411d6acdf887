"""Spending a mixture's budget of bytes on its basis, its components and their rank."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fsdbench.estimators.basics.errors import Unsupported
from fsdbench.estimators.core.interface import State

DEFAULT_EXAMPLES = 200
"""The default budget is what this many float32 examples take."""

# Found on MNIST and CIFAR-10. Around these values the factor changes little.
_BASIS_SHARE, _MAX_DIRECTIONS = 0.7, 256
_COMPONENTS_PER_ROOT_OF_ROWS = 1.25
_EXAMPLES_PER_COMPONENT = 25

_MAX_BASIS_VALUES = 2**26
# A share and a roughness.
_COMPONENT_NBYTES = 8


class SizeOptions(NamedTuple):
    """The estimator's options. Those that are None are chosen here."""

    budget: int | None
    basis: int | None
    components: int | None
    rank: int | None

    def limit(self, values: int) -> int:
        """The budget for inputs of so many values."""
        return DEFAULT_EXAMPLES * 4 * values if self.budget is None else self.budget


@dataclass(frozen=True)
class Sizes:
    basis: int
    components: int
    rank: int


@dataclass(frozen=True)
class Shape:
    """What the sizes must suit."""

    values: int
    """In one input."""
    examples: int
    classes: int
    fixed_nbytes: int
    """Taken whatever the sizes."""

    def nbytes(self, sizes: Sizes) -> int:
        component = (2 + sizes.rank) * (sizes.basis + UNIT_NBYTES) + _COMPONENT_NBYTES
        basis = sizes.basis * (self.values + UNIT_NBYTES)
        return self.fixed_nbytes + basis + sizes.components * component


def choose_sizes(shape: Shape, size_options: SizeOptions) -> Sizes:
    """Explicit sizes override the default budget. They must fit an explicit one."""
    (budget, basis, components, rank), limit = size_options, size_options.limit(shape.values)
    # With as many directions as examples, the basis would span them.
    max_basis = min(shape.values, max(1, shape.examples // 2))
    if basis is None:
        share = _BASIS_SHARE * (limit - shape.fixed_nbytes) / (shape.values + UNIT_NBYTES)
        wanted = min(max_basis, _MAX_DIRECTIONS, _MAX_BASIS_VALUES // shape.values, int(share))
        min_basis = max(1, min(rank or 0, max_basis))
        candidates = range(max(min_basis, wanted), min_basis - 1, -1)
    else:
        candidates = range(min(basis, max_basis), min(basis, max_basis) + 1)
    plans = [_with_basis(shape, limit, q, components, rank) for q in candidates]
    if budget is None:
        return plans[0]
    for sizes in plans:
        if shape.nbytes(sizes) <= budget:
            return sizes
    given = "" if basis is components is rank is None else " with the sizes given"
    raise Unsupported(
        f"A budget of {budget:,} bytes is too small: on this data, mixture needs "
        f"{shape.nbytes(plans[-1]):,}{given}."
    )


def _with_basis(
    shape: Shape, limit: int, basis: int, components: int | None, rank: int | None
) -> Sizes:
    """A component is 2 + rank rows of `basis` bytes. These share out the rows that fit."""
    room, row = limit - shape.nbytes(Sizes(basis, 0, 0)), basis + UNIT_NBYTES
    max_components = max(shape.classes, shape.examples // _EXAMPLES_PER_COMPONENT)

    def components_of(rank: int) -> int:
        return max(1, min(max_components, room // ((2 + rank) * row + _COMPONENT_NBYTES)))

    if rank is None:
        count = components
        if count is None:
            balanced = round(_COMPONENTS_PER_ROOT_OF_ROWS * math.sqrt(max(0, room / row)))
            count = min(max(balanced, shape.classes), components_of(1))
        rank = (room // count - _COMPONENT_NBYTES) // row - 2
        rank = max(0, min(rank, shape.examples // count // 2))
    rank = min(rank, basis)
    return Sizes(basis, components or components_of(rank), rank)


UNIT_NBYTES = 4
"""What a row takes beside its values."""


def quantize(name: str, rows: Tensor) -> State:
    """A byte a value: int8 under `name`, and 1/127 of each row's largest under `name/unit`."""
    unit = (rows.abs().amax(-1, keepdim=True) / 127).float()
    codes = (rows / unit).nan_to_num(0, 0, 0).round().clamp(-127, 127)
    return {name: codes.to(torch.int8), f"{name}/unit": unit}


def dequantize(state: State, name: str, dtype: torch.dtype) -> Tensor:
    return state[name].to(dtype).mul_(state[f"{name}/unit"].to(dtype))
