"""The user's own data, from a file or a folder of images."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsdbench.datasets.readers.formats import read_raw
from fsdbench.datasets.readers.image_folders import Prepare
from fsdbench.datasets.readers.inputs import dims, plan_conversion
from fsdbench.datasets.readers.labels import convert_labels
from fsdbench.datasets.readers.reading import Array, ReadOptions
from fsdbench.datasets.tasks import fingerprint
from fsdbench.estimators import FsdError


@dataclass(frozen=True, eq=False)
class UserData:
    inputs: Tensor
    """Floating point, images as N×C×H×W. Token ids are int64."""
    labels: Tensor | None
    """int64 for classes and other whole numbers, else floating point."""
    test_inputs: Tensor | None
    test_labels: Tensor | None
    notes: list[str]
    """What was done to the file's contents. Show these to the user."""
    fingerprint: str
    """A hash of the tensors, so the same however the file was saved."""
    moved_channels: bool = False
    """Whether the file had the channels last."""
    columns: Sequence[str] = ()
    """The inputs' names, in lower case and without spaces, if a table has a header."""
    classes: Sequence[str] = ()
    """The name for each class number, if the labels were text."""


def read_data(
    path: str | os.PathLike[str],
    *,
    target: str | int | None = None,
    float64: bool = False,
    has_embedding: bool = False,
    like: UserData | None = None,
    prepare: Prepare | None = None,
    **options: Any,
) -> UserData:
    """Read arrays, tensors, a table or an image folder. What is ambiguous is an `FsdError`.

    Args:
        path: The file or folder.
        target: The labels' column or array.
        float64: Whether real numbers get 64 bits instead of 32.
        has_embedding: Whether the network has one. Rows of whole numbers are then token ids.
        like: Data for the same network, whose columns and classes these must agree with.
        prepare: Turns each image of a folder into the network's input, C×H×W, which is then
            neither scaled nor normalized. It is ignored for a file.
        **options: The other fields of `ReadOptions`.
    """
    file, dtype = Path(path).expanduser(), np.float64 if float64 else np.float32
    chosen = ReadOptions(target=None if target is None else str(target), **options)
    try:
        stored = read_raw(file, chosen, prepare)
        if stored.kind == "prepared":
            chosen = replace(chosen, values="raw", channels="first", mean=(), std=())
        _require_examples(str(file), stored.inputs, stored.labels)
        _require_same_order(file, stored.columns, like.columns if like else ())
        convert = plan_conversion(file, stored, chosen, has_embedding)
        inputs, test_inputs = convert(stored.inputs, dtype, str(file)), None
        if stored.test_inputs is not None:
            title = f"the test split of {file}"
            _require_examples(title, stored.test_inputs, stored.test_labels)
            _require_alike(file, stored.inputs, stored.test_inputs)
            test_inputs = convert(stored.test_inputs, dtype, title)
    except MemoryError as error:
        raise FsdError(f"{file} does not fit in memory. Use a part of the data.") from error
    notes = [*stored.notes, *convert.notes]
    labels = test_labels = None
    classes: list[str] = []
    if stored.labels is not None:
        splits = [split for split in (stored.labels, stored.test_labels) if split is not None]
        known = like.classes if like else ()
        (labels, *rest), classes, remarks = convert_labels(file, splits, dtype, known)
        test_labels = rest[0] if rest else None
        notes += remarks
    arrays = (inputs, labels, test_inputs, test_labels)
    return UserData(
        torch.from_numpy(inputs),
        _tensor(labels),
        _tensor(test_inputs),
        _tensor(test_labels),
        notes,
        fingerprint(*(np.empty(0) if array is None else array for array in arrays)),
        convert.channels_last,
        stored.columns,
        classes,
    )


def _require_examples(title: str, inputs: Array, labels: Array | None) -> None:
    if inputs.dtype.kind not in "biuf":
        raise FsdError(f"The inputs in {title} are text, not numbers.")
    if not inputs.ndim or not inputs.size:
        raise FsdError(f"There are no examples in {title}: the inputs have shape {inputs.shape}.")
    if labels is not None and (labels.shape[:1] != inputs.shape[:1] or not labels.size):
        raise FsdError(
            f"There are {len(inputs)} examples in {title}, but the labels have shape "
            f"{labels.shape}. The first axis of both must count the examples."
        )


def _require_same_order(file: Path, names: Sequence[str], earlier: Sequence[str]) -> None:
    for place, (name, expected) in enumerate(zip(names, earlier, strict=False), 1):
        if name != expected and name in earlier:
            raise FsdError(
                f"Input {place} is {name!r} in {file}, but {expected!r} in the first file. "
                "Give both one order with --columns."
            )


def _require_alike(file: Path, train: Array, test: Array) -> None:
    """The splits get one conversion, which is only right if they were stored alike."""
    forms = [f"{dims(split.shape[1:])} {split.dtype.name}" for split in (train, test)]
    floats = [split.dtype.kind == "f" for split in (train, test)]
    same_type = train.dtype.name == test.dtype.name or all(floats)
    if train.shape[1:] != test.shape[1:] or not same_type:
        raise FsdError(f"{file} has training examples of {forms[0]}, but test ones of {forms[1]}.")


def _tensor(array: Array | None) -> Tensor | None:
    return None if array is None else torch.from_numpy(array)
