"""From stored values to a network's inputs and labels: scale, order of axes and class numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from fsdbench.datasets.readers.interface import Array, RawData, ReadOptions, dims, listed
from fsdbench.estimators import FsdError

_MAX_CHANNELS = 4
_MIN_FLAT_SIDE = 8
# Real photographs and scans have some pixel at least this bright.
_DIM, _BRIGHT = 32, 128


@dataclass(frozen=True)
class Conversion:
    """Decided on the training inputs, and applied to every split alike."""

    stored_shape: tuple[int, ...]
    channels_last: bool
    shape: tuple[int, ...]
    tokens: bool
    divisor: int
    mean: Array
    std: Array
    notes: list[str]

    def __call__(self, stored: Array, dtype: DTypeLike, title: str) -> Array:
        rows = stored.reshape(len(stored), *self.stored_shape)
        rows = np.moveaxis(rows, -1, 1) if self.channels_last else rows
        with np.errstate(over="ignore", invalid="ignore"):
            inputs: Array = rows.astype(np.int64 if self.tokens else dtype, order="C")
            if self.tokens:
                _require_in_every_row(inputs == rows, title, "a number that is no token id")
            else:
                inputs /= self.divisor
                inputs -= self.mean.astype(dtype)
                inputs /= self.std.astype(dtype)
                _require_in_every_row(
                    np.isfinite(inputs), title, f"NaN or infinity as {inputs.dtype}"
                )
        return inputs.reshape(len(inputs), *self.shape)


def plan_conversion(
    path: Path, stored: RawData, options: ReadOptions, has_embedding: bool
) -> Conversion:
    """From the flags and the values. With an embedding, whole numbers are taken for token ids."""
    notes: list[str] = []
    shape: tuple[int, ...] = stored.inputs.shape[1:] or (1,)
    if options.shape and math.prod(options.shape) != math.prod(shape):
        raise FsdError(
            f"--shape {dims(options.shape)} has {math.prod(options.shape)} values, but an example "
            f"in {path} has {math.prod(shape)}."
        )
    unfolds = len(shape) == 1 and bool(options.shape)
    stored_shape = shape = tuple(options.shape) if unfolds else shape
    values = options.values or _guess_values(path, stored, shape, has_embedding)
    divisor = _divisor(path, stored.inputs) if values == "pixels" else 1
    if values == "pixels":
        plain = "" if options.mean or options.std else ", with no normalization (--mean, --std)"
        notes.append(f"Divided {stored.inputs.dtype.name} pixels by {divisor}{plain}.")
    elif values == "tokens":
        options.refuse("token ids", "mean", "std")
        notes.append("Took the inputs as token ids.")
    elif stored.inputs.dtype.kind != "f":
        notes.append(f"Took the {stored.inputs.dtype.name} inputs as numbers, unscaled.")

    last = _channels_last(path, shape, "first" if stored.kind == "images" else options.channels)
    if last:
        notes.append(
            f"Moved the channels first: {dims(shape)} to {dims((shape[-1], *shape[:-1]))}."
        )
        shape = (shape[-1], *shape[:-1])
    elif len(shape) == 2 and values == "pixels" and options.channels is None and not unfolds:
        stored_shape = shape = (1, *shape)
        notes.append(f"Added a channel axis: {dims(shape)}.")
    elif len(shape) == 3 and stored.kind not in ("images", "prepared"):
        notes.append(f"Kept the order of the axes: {dims(shape)}.")

    mean, std = (_per_channel(name, options, shape) for name in ("mean", "std"))
    if options.mean or options.std:
        notes.append("Normalized the inputs by --mean and --std.")
    final = shape if unfolds or not options.shape else tuple(options.shape)
    if not {1, *accumulate(final, mul)} <= {1, *accumulate(shape, mul)}:
        raise FsdError(
            f"--shape {dims(final)} would scramble examples of shape {dims(shape)}: it can only "
            "join axes. To keep the file's order of axes, pass --channels none."
        )
    return Conversion(stored_shape, last, final, values == "tokens", divisor, mean, std, notes)


def _guess_values(path: Path, stored: RawData, shape: tuple[int, ...], has_embedding: bool) -> str:
    if stored.kind == "images":
        return "pixels"
    array = stored.inputs
    low, high = array.min(), array.max()
    if has_embedding and low >= 0 and len(shape) == 1:
        is_table = stored.kind == "table"
        if array.dtype.kind in "iu" or (is_table and (array == np.floor(array)).all()):
            return "tokens"
    pictures = len(shape) > 1 or _is_flat_image(shape[0])
    if array.dtype == np.uint8:
        if pictures and high >= (_DIM if len(shape) > 1 else _BRIGHT):
            return "pixels"
        if len(shape) == 1 and high <= 1:
            return "raw"
    elif not pictures or not (low >= 0 and _BRIGHT <= high <= _white(array)):
        return "raw"
    kind = "numbers" if stored.kind == "table" else f"{array.dtype.name} values"
    raise FsdError(
        f"{path} holds {kind} from {low:g} to {high:g}, {dims(shape)} to an example. Say what "
        f"the network expects: --values pixels (divided by {_white(array)}), --values raw (as they "
        "are) or --values tokens (integer ids)."
    )


def _is_flat_image(width: int) -> bool:
    sides = [(math.isqrt(width // channels), channels) for channels in (1, 3)]
    return any(side >= _MIN_FLAT_SIDE and side**2 * count == width for side, count in sides)


def _white(array: Array) -> int:
    """The value of the brightest pixel that the array's type stands for."""
    return 65535 if array.dtype.name == "uint16" else 255


def _divisor(path: Path, array: Array) -> int:
    low, high = array.min(), array.max()
    if low < 0 or high > _white(array) or (array.dtype.kind == "f" and 0 < high <= 1):
        raise FsdError(
            f"--values pixels divides by {_white(array)}, but {path} holds values from {low:g} to "
            f"{high:g}. Use --values raw, with --mean and --std to rescale."
        )
    return _white(array)


def _channels_last(path: Path, shape: tuple[int, ...], chosen: str | None) -> bool:
    if chosen == "last" and len(shape) < 2:
        raise FsdError(f"The rows of {path} are flat. Give --channels last a --shape like 32,32,3.")
    if chosen is not None or len(shape) != 3:
        return chosen == "last"
    first, last = shape[0] <= _MAX_CHANNELS, shape[2] <= _MAX_CHANNELS
    if first != last:
        return last
    if not first and not shape[0] == shape[1] != shape[2]:
        return False
    raise FsdError(
        f"The examples in {path} have shape {dims(shape)}, so the channels could come first or "
        "last. Say which with --channels first or --channels last."
    )


def _per_channel(name: str, options: ReadOptions, shape: tuple[int, ...]) -> Array:
    numbers = np.array(getattr(options, name) or [1 if name == "std" else 0], float)
    if len(numbers) not in (1, shape[0]) or not np.isfinite(numbers).all():
        raise FsdError(
            f"--{name} takes one finite number, or one for each of the {shape[0]} "
            f"{'channels' if len(shape) > 1 else 'columns'}."
        )
    return numbers.reshape(-1, *[1] * (len(shape) - 1))


def _require_in_every_row(good: Array, title: str, fault: str) -> None:
    rows = good.reshape(len(good), -1).all(axis=1)
    if not rows.all():
        raise FsdError(f"Row {rows.argmin()} of {title} (counting from 0) holds {fault}.")


def convert_labels(
    path: Path, splits: list[Array], dtype: DTypeLike, known: Sequence[str] = ()
) -> tuple[list[Array], list[str], list[str]]:
    """Each split's labels, the names of the classes, and notes for the user.

    Whole numbers and names become int64, and other numbers `dtype`. The splits are converted
    together, so that a class has one number in all of them. `known` are the classes of an earlier
    file, which keep their numbers if this one has any of them.
    """
    if len({(split.shape[1:], split.dtype.kind in "US") for split in splits}) > 1:
        raise FsdError(f"The training and test labels in {path} differ in shape or type.")
    labels, names, notes = np.concatenate(splits), [], []
    if labels.shape[1:] == (1,):
        labels = labels[:, 0]
    if labels.dtype.kind in "US":
        found, places = np.unique(labels, return_inverse=True)
        here = [
            n.decode(errors="backslashreplace") if isinstance(n, bytes) else str(n) for n in found
        ]
        names = here if set(here).isdisjoint(known) else list(dict.fromkeys([*known, *here]))
        numbers = {name: number for number, name in enumerate(names)}
        labels = np.array([numbers[name] for name in here])[places.reshape(labels.shape)]
        notes.append(f"Numbered {len(names)} classes from 0, in this order: {listed(names, 12)}.")
    elif not (finite := np.isfinite(labels).reshape(len(labels), -1).all(axis=1)).all():
        raise FsdError(f"Label {finite.argmin()} of {path} (counting from 0) is NaN or infinite.")
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        labels = labels.argmax(axis=1)
        notes.append("Turned one-hot labels into class numbers.")
    whole = labels.dtype.kind != "f" or (not (labels % 1).any() and abs(labels).max() < 2.0**15)
    if not whole:
        notes.append("The labels are real numbers, not classes.")
    labels = labels.astype(np.int64 if whole else dtype)
    return np.split(labels, np.cumsum([len(split) for split in splits])[:-1]), names, notes
