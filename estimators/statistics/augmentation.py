"""Shifting and flipping photographs, so that an optimizer cannot memorize a few of them."""

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import Unsupported
from fsdbench.estimators.core.interface import Context
from fsdbench.estimators.inputs.selection import View, join, split

_SHIFT = 1 / 8
"""The most, as a share of the side."""
_MIN_SIDE, _MAX_CHANNELS = 8, 4


def augmented(anchor: nn.Module, rows: Tensor, context: Context) -> Tensor:
    """Every image is shifted, mirrored at its border, and in half the cases flipped sideways."""
    parts = anchor.selection.parts if isinstance(anchor, View) else None
    inputs = [rows] if parts is None else list(split(rows, parts, context.dtype))
    large = [place for place, one in enumerate(inputs) if one.ndim > 2]
    if len(large) != 1 or (images := inputs[large[0]]).ndim != 4:
        shapes = " and ".join(str(tuple(one.shape[1:])) for one in inputs)
        raise Unsupported(
            "augment needs one image in each example, with an axis for its channels and no mask "
            f"of its pixels. An example here has the shape {shapes}."
        )
    channels = 3 if images.shape[3] <= _MAX_CHANNELS < images.shape[1] else 1
    images = images.movedim(channels, 3)
    if min(images.shape[1:3]) < _MIN_SIDE:
        raise Unsupported(f"augment needs images of {_MIN_SIDE} × {_MIN_SIDE} pixels or more.")
    down, across = (_shifted(len(images), side, context) for side in images.shape[1:3])
    across = across.where(context.uniform(len(images), 1) < 0.5, across.flip(1))
    each = torch.arange(len(images), device=images.device)[:, None, None]
    moved = images[each, down[:, :, None], across[:, None]].movedim(3, channels).contiguous()
    if parts is None:
        return moved
    inputs[large[0]] = moved
    typed = [one.to(getattr(torch, part.dtype)) for one, part in zip(inputs, parts, strict=True)]
    return join(typed).to(rows.dtype)


def _shifted(rows: int, side: int, context: Context) -> Tensor:
    """(rows, side): where each pixel along one axis comes from."""
    most = int(_SHIFT * side)
    shifts = torch.randint(
        -most, most + 1, (rows, 1), generator=context.generator, device=context.device
    )
    places = (torch.arange(side, device=context.device) + shifts).abs()
    return places.minimum(2 * (side - 1) - places)
