"""Making sure that the user's data and network suit each other."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fsdbench.datasets.readers.inputs import dims
from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.errors import describe, is_interruption
from fsdbench.estimators.basics.randomness import private_randomness
from fsdbench.estimators.networks.running import placement


def has_embedding(network: nn.Module) -> bool:
    """Whether the network has an embedding table, and so may take token ids."""
    return any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in network.modules())


def shape_for(
    network: nn.Module, inputs: Tensor, *, fixed: bool = False, moved_channels: bool = False
) -> tuple[Tensor, list[str]]:
    """The inputs as they are if the network takes them, else flat or as images; and notes.

    Only reshapes that leave no doubt about the order of the values are tried.

    Args:
        network: Is called on a few of the inputs.
        inputs: A row to an example.
        fixed: Try no other shape.
        moved_channels: Whether the file had the channels last, so that flattening is ambiguous.
    """
    given = tuple(inputs.shape[1:])
    fault = _fault(network, inputs, given)
    if fault is None:
        return inputs, []
    for shape in () if fixed else _alternatives(given):
        if _fault(network, inputs, shape) is not None:
            continue
        if moved_channels and given[0] > 1:
            raise FsdError(
                f"The model takes {dims(shape)} values, but were its images flattened channel by "
                f"channel (--shape {math.prod(given)}) or as the file has them (--channels none)?"
            )
        note = f"Reshaped each example from {dims(given)} to {dims(shape)}, which the model takes."
        return inputs.reshape(len(inputs), *shape), [note]
    advice = (
        "If one column holds the labels, name it with --target. See also --drop and --values."
        if len(given) == 1
        else "See --shape, --channels, --color, --resize and --values."
    )
    raise FsdError(
        f"The model does not take {inputs.dtype} examples of shape {dims(given)}: {fault}\n{advice}"
    )


def outputs_of(network: nn.Module, inputs: Tensor, seed: int = 0) -> Any:
    dtype, device = placement(network)
    batch = inputs.to(device, dtype if inputs.is_floating_point() else inputs.dtype, copy=True)
    with torch.no_grad(), private_randomness(seed, device):
        return network(batch)


def _alternatives(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    size = math.prod(shape)
    side = math.isqrt(size)
    if len(shape) == 1:
        return [(1, size), *([(1, side, side), (side, side)] if side**2 == size else [])]
    return [shape[1:] if shape[0] == 1 else (1, *shape), (size,)]


def _fault(network: nn.Module, inputs: Tensor, shape: tuple[int, ...]) -> str | None:
    """Two batch sizes, as a convolution may take one of them for a single example's channels."""
    for rows in (2, 3):
        batch = inputs[torch.arange(rows) % len(inputs)].reshape(rows, *shape)
        try:
            outputs = outputs_of(network, batch)
        except Exception as error:
            if is_interruption(error) or isinstance(error, FsdError):
                raise
            return describe(error)
        parts = outputs.values() if isinstance(outputs, Mapping) else outputs
        parts = parts if isinstance(outputs, Mapping | tuple | list) else [outputs]
        shapes = [tuple(part.shape) for part in parts if isinstance(part, Tensor)]
        if shapes and all(found[:1] != (rows,) for found in shapes):
            return f"it turns {rows} of them into outputs of shape {shapes[0]}."
    return None
