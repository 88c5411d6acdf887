"""Telling apart architectures whose parameters have the same names and shapes.

A saved summary holds weights but no code. Loaded into a network with, say, another activation,
it would give wrong numbers. So it also holds a few of the anchor's outputs on fixed inputs.
"""

import math
import warnings

import torch
from torch import nn

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.networks.checks import differ
from fsdbench.estimators.networks.handling import checked_forward, evaluating, placement

_ROWS, _VALUES = 2, 64


def signature(anchor: nn.Module, input_shape: tuple[int, ...] | None) -> list[float] | None:
    """None where there is none to take: for integer inputs, or a network that rejects ours."""
    if input_shape is None:
        return None
    dtype, device = placement(anchor)
    # Multiples of the golden ratio fill [0, 1) evenly and need no generator.
    steps = torch.arange(1, _ROWS * math.prod(input_shape) + 1, dtype=torch.float64)
    inputs = (steps * 0.6180339887498949).frac().reshape(_ROWS, *input_shape).to(device, dtype)
    try:
        with torch.no_grad(), evaluating(anchor, device):
            outputs = checked_forward(anchor, inputs, "network").flatten().double()
    except (FsdError, AssertionError):
        return None
    values: list[float] = outputs[:_VALUES].nan_to_num(0, 0, 0).tolist()
    return values


def require_signature(
    anchor: nn.Module,
    input_shape: tuple[int, ...] | None,
    saved: list[float] | None,
    saved_dtype: torch.dtype,
) -> None:
    if saved is None:
        return
    found = signature(anchor, input_shape)
    rounding = max(torch.finfo(dtype).eps for dtype in (saved_dtype, placement(anchor)[0]))
    # The floor leaves room for GPUs, whose float32 convolutions may keep ten bits only.
    share = max(1e-2, 16 * rounding)
    old, new = (torch.tensor(v or [], dtype=torch.float64, device="cpu") for v in (saved, found))
    if old.shape != new.shape or differ(old, new, share):
        raise FsdError(
            "With the anchor's weights, the model does not give the anchor's outputs. "
            "Pass a model of the architecture that the summary was fitted on."
        )


def activations_of(anchor: nn.Module) -> dict[str, type]:
    return {name: type(module) for name, module in anchor.named_modules() if _activates(module)}


def warn_of_other_activations(expected: dict[str, type], model: nn.Module, estimator: str) -> None:
    """For estimators that take the model to be the anchor with other weights."""
    for name, module in model.named_modules():
        if expected.get(name, type(module)) is not type(module) and _activates(module):
            warnings.warn(
                f"{name!r} is {type(module).__name__} in the model and {expected[name].__name__} "
                f"in the anchor, which {estimator} cannot see. Use coreset or mixture.",
                stacklevel=4,
            )


def _activates(module: nn.Module) -> bool:
    return type(module).__module__ == nn.ReLU.__module__
