"""Stored examples: choosing them from a stream, keeping them small, and varying photographs."""

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import Unsupported
from fsdbench.estimators.basics.precision import has_float64
from fsdbench.estimators.core.interface import Context, State
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.inputs.selection import View, join, split
from fsdbench.estimators.statistics.sampling import Classes, rank_within, stratified

_BYTE_VALUES = 256


def choose_coreset(data: Batches, size: int, context: Context) -> Tensor:
    """`size` inputs, or all if there are fewer. Each class gets its share of them.

    Each row gets a random key, and each class's smallest keys stay. Every row has the same chance,
    so a mean over the coreset is unbiased. With one seed and size, every estimator keeps the same.
    """
    classes = Classes.of(data, context.device)
    quotas = classes.counts
    if size < data.count():
        quotas = stratified(classes.counts, size, context).bincount(minlength=len(quotas))
    widest = torch.float64 if has_float64(context.device) else torch.float32
    held: list[tuple[Tensor, Tensor, Tensor]] = []

    def thin() -> None:
        keys, groups, rows = (torch.cat(column) for column in zip(*held, strict=True))
        order = keys.argsort(stable=True)
        kept = order[rank_within(groups[order]) < quotas[groups[order]]]
        held[:] = [(keys[kept], groups[kept], rows[kept])]

    for inputs, labels in data:
        keys = context.uniform(len(inputs), dtype=widest)
        held.append((keys, classes.index(inputs, labels), inputs))
        if sum(len(part[0]) for part in held) > 2 * size:
            thin()
    thin()
    return held[0][2]


def pack(inputs: Tensor) -> State:
    """The inputs as a state, without loss. Images take a byte a value, however they were scaled.

    `levels` lists the values that occur, for all channels or for each, and `codes` points into it.
    Where there are more than 256, or little would be saved, the state holds `inputs`.
    """
    for channels in (1, inputs.shape[1]) if inputs.ndim > 2 else (1,):
        found = [
            values.unique(return_inverse=True)
            for values in inputs.reshape(len(inputs), channels, -1).unbind(1)
        ]
        width = max(len(levels) for levels, _ in found)
        packed_nbytes = inputs.numel() + channels * width * inputs.element_size()
        if width <= _BYTE_VALUES and packed_nbytes <= 0.75 * inputs.nbytes:
            table = inputs.new_zeros(channels, width)
            for row, (levels, _) in zip(table, found, strict=True):
                row[: len(levels)] = levels
            codes = torch.stack([codes for _, codes in found], 1).reshape(inputs.shape)
            return {"codes": codes.to(torch.uint8), "levels": table}
    return {"inputs": inputs}


def unpack(state: State) -> Tensor:
    """The inputs that `pack` was given."""
    if "inputs" in state:
        return state["inputs"]
    codes, levels = state["codes"], state["levels"]
    channels = torch.arange(len(levels), device=levels.device)[:, None]
    return levels[channels, codes.reshape(len(codes), len(levels), -1).long()].reshape(codes.shape)


_SHIFT = 1 / 8
"""The most, as a share of the side."""
_MIN_SIDE, _MAX_CHANNELS = 8, 4


def augmented(anchor: nn.Module, rows: Tensor, context: Context) -> Tensor:
    """Every image is shifted, mirrored at its border, and in half the cases flipped sideways.

    An optimizer then cannot memorize a few of them.
    """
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
