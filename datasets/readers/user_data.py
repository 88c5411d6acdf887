"""`read_data`: a file of any format, or a folder of images, as a network's inputs and labels."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsdbench.datasets.readers.arrays import (
    labels_beside,
    pick_arrays,
    read_idx,
    read_named_array,
    read_npy,
    read_sparse,
)
from fsdbench.datasets.readers.conversion import convert_labels, plan_conversion
from fsdbench.datasets.readers.image_folders import Prepare, read_image_folder
from fsdbench.datasets.readers.interface import (
    FOR_IMAGES,
    FOR_TABLES,
    NO_TARGET,
    Array,
    RawData,
    ReadOptions,
    dims,
    listed,
)
from fsdbench.datasets.readers.opening import array_names, format_of, is_guessed, read_text
from fsdbench.datasets.readers.tables.columns import Columns
from fsdbench.datasets.readers.tables.json_parquet import is_json
from fsdbench.datasets.readers.tables.numeric import read_json, read_parquet, read_table
from fsdbench.datasets.readers.tables.spreadsheets import sheet_as_csv
from fsdbench.datasets.readers.tensors import as_array, read_tensors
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
        has_embedding: Whether the network has an embedding, so that whole numbers are token ids.
        like: Data for the same network, whose columns and classes these must agree with.
        prepare: Turns each image of a folder into the network's input, C×H×W, which is then
            neither scaled nor normalized. It is ignored for a file.
        **options: The other fields of `ReadOptions`.
    """
    file, dtype = Path(path).expanduser(), np.float64 if float64 else np.float32
    chosen = ReadOptions(target=None if target is None else str(target), **options)
    try:
        stored = _read_raw(file, chosen, prepare)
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


def _read_raw(path: Path, options: ReadOptions, prepare: Prepare | None = None) -> RawData:
    stored = _read_folder(path, options, prepare) if path.is_dir() else _read_file(path, options)
    if options.labels is not None:
        if options.target not in (None, NO_TARGET):
            raise FsdError("Give the labels with --target or with --labels, not both.")
        stored.labels, stored.test_labels = (
            _read_npy_or_idx(Path(options.labels).expanduser()),
            None,
        )
        stored.notes.append(f"Took the labels from {options.labels}.")
    return stored


def _read_folder(path: Path, options: ReadOptions, prepare: Prepare | None) -> RawData:
    options.refuse("an image folder", "array", "channels", *FOR_TABLES)
    if options.target not in (None, NO_TARGET):
        raise FsdError(
            "--target does not apply to an image folder: its subfolders are the classes."
        )
    stored = read_image_folder(path, options, prepare)
    if options.target == NO_TARGET:
        stored.labels = stored.test_labels = None
    return stored


def _read_file(path: Path, options: ReadOptions) -> RawData:
    kind = format_of(path)
    options.refuse("a file, only to an image folder", *FOR_IMAGES)
    match kind:
        case "npy" | "idx":
            stored = _from_one_array(path, _read_npy_or_idx(path), options)
            wants_labels = options.target is None and options.labels is None and kind == "idx"
            if wants_labels and (beside := labels_beside(path)):
                stored.labels = _read_npy_or_idx(beside)
                stored.notes.append(f"Took the labels from {beside}.")
            return stored
        case "npz":
            options.refuse("a .npz file", *FOR_TABLES)
            return pick_arrays(path, array_names(path), partial(read_named_array, path), options)
        case "sparse":
            stored = _from_one_array(path, read_sparse(path), options)
            stored.notes.insert(0, "Filled in the zeros of a sparse matrix.")
            return stored
        case "tensors":
            return _read_tensor_file(path, options)
        case "parquet":
            return read_parquet(path, options)
        case "spreadsheet":
            options.refuse("a spreadsheet", "delimiter", "encoding")
            sheet = sheet_as_csv(path, options.array)
            return read_table(path, sheet, replace(options, delimiter=","))
        case "text":
            return _read_text_file(path, options)


def _read_text_file(path: Path, options: ReadOptions) -> RawData:
    text, encoding = read_text(path, options.encoding)
    if is_json(path, text):
        stored = read_json(path, text, options)
    else:
        options.refuse("a table", "array")
        stored = read_table(path, text, options)
    if options.encoding is None and is_guessed(encoding):
        _require_known_order(path, stored.labels, encoding)
    if encoding != "utf-8":
        stored.notes.insert(0, f"Read the text as {encoding} (--encoding).")
    return stored


def _require_known_order(path: Path, labels: Array | None, encoding: str) -> None:
    """Classes are numbered in sorted order, on which code pages agree only as far as ASCII goes."""
    names = [] if labels is None or labels.dtype.kind != "U" else np.unique(labels).tolist()
    for pair in pairwise(names):
        differing = next((a + b for a, b in zip(*pair, strict=False) if a != b), "a")
        if not any(map(str.isascii, differing)):
            raise FsdError(
                f"{path} is not in UTF-8, and its code page decides the order of the classes. If "
                f"two are {listed(pair)}, pass --encoding {encoding}. Else name another, such as "
                "cp1251."
            )


def _read_tensor_file(path: Path, options: ReadOptions) -> RawData:
    if not isinstance(found := read_tensors(path), dict):
        return _from_one_array(path, as_array(path, found), options)
    options.refuse("a file of tensors", *FOR_TABLES)
    return pick_arrays(path, list(found), lambda name: as_array(path, found[name]), options)


def _from_one_array(path: Path, array: Array, options: ReadOptions) -> RawData:
    options.refuse("a single array", "array", *FOR_TABLES)
    stored = RawData("array", array)
    if options.target not in (None, NO_TARGET):
        _split_off_target(path, stored, options)
    return stored


def _read_npy_or_idx(path: Path) -> Array:
    if (kind := format_of(path)) not in ("npy", "idx"):
        raise FsdError(f"{path} is neither a .npy nor an IDX file.")
    return read_idx(path) if kind == "idx" else read_npy(path)


def _split_off_target(path: Path, stored: RawData, options: ReadOptions) -> None:
    if stored.inputs.ndim != 2:
        raise FsdError(
            f"{path} has shape {stored.inputs.shape}, so no columns for --target. See --labels."
        )
    columns = Columns(path, None, stored.inputs.shape[1])
    target = columns.target(options)
    assert target is not None
    stored.labels, stored.inputs = stored.inputs[:, target], np.delete(stored.inputs, target, 1)
    stored.notes.append(f"Took {columns.title(target)} of {columns.width} as the target.")
