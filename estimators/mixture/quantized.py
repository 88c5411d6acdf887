"""Rows of numbers at a byte each."""

import torch
from torch import Tensor

from fsdbench.estimators.core.interface import State

UNIT_NBYTES = 4
"""What a row takes beside its values."""


def quantize(name: str, rows: Tensor) -> State:
    """int8 values under `name`, and each row's unit under `name/unit`: 1/127 of its largest."""
    unit = (rows.abs().amax(-1, keepdim=True) / 127).float()
    codes = (rows / unit).nan_to_num(0, 0, 0).round().clamp(-127, 127)
    return {name: codes.to(torch.int8), f"{name}/unit": unit}


def dequantize(state: State, name: str, dtype: torch.dtype) -> Tensor:
    return state[name].to(dtype).mul_(state[f"{name}/unit"].to(dtype))
