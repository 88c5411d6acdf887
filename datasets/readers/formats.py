"""From a file of any format to its arrays."""

from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from fsdbench.datasets.readers.arrays import read_named_array, read_npy, read_sparse
from fsdbench.datasets.readers.detection import array_names, format_of
from fsdbench.datasets.readers.idx import labels_beside, read_idx
from fsdbench.datasets.readers.image_folders import Prepare, read_image_folder
from fsdbench.datasets.readers.named_arrays import pick_arrays
from fsdbench.datasets.readers.reading import (
    FOR_IMAGES,
    FOR_TABLES,
    NO_TARGET,
    Array,
    RawData,
    ReadOptions,
    listed,
)
from fsdbench.datasets.readers.records import is_json, read_json, read_parquet
from fsdbench.datasets.readers.spreadsheets import sheet_as_csv
from fsdbench.datasets.readers.streams import is_guessed, read_text
from fsdbench.datasets.readers.table_columns import Columns
from fsdbench.datasets.readers.tables import read_table
from fsdbench.datasets.readers.tensors import as_array, read_tensors
from fsdbench.estimators import FsdError


def read_raw(path: Path, options: ReadOptions, prepare: Prepare | None = None) -> RawData:
    stored = _read_folder(path, options, prepare) if path.is_dir() else _read_file(path, options)
    if options.labels is not None:
        if options.target not in (None, NO_TARGET):
            raise FsdError("Give the labels with --target or with --labels, not both.")
        stored.labels, stored.test_labels = _read_array(Path(options.labels).expanduser()), None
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
            stored = _single(path, _read_array(path), options)
            wants_labels = options.target is None and options.labels is None and kind == "idx"
            if wants_labels and (beside := labels_beside(path)):
                stored.labels = _read_array(beside)
                stored.notes.append(f"Took the labels from {beside}.")
            return stored
        case "npz":
            options.refuse("a .npz file", *FOR_TABLES)
            return pick_arrays(path, array_names(path), partial(read_named_array, path), options)
        case "sparse":
            stored = _single(path, read_sparse(path), options)
            stored.notes.insert(0, "Filled in the zeros of a sparse matrix.")
            return stored
        case "tensors":
            return _read_tensors(path, options)
        case "parquet":
            return read_parquet(path, options)
        case "spreadsheet":
            options.refuse("a spreadsheet", "delimiter", "encoding")
            sheet = sheet_as_csv(path, options.array)
            return read_table(path, sheet, replace(options, delimiter=","))
        case "text":
            return _read_text(path, options)


def _read_text(path: Path, options: ReadOptions) -> RawData:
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


def _read_tensors(path: Path, options: ReadOptions) -> RawData:
    if not isinstance(found := read_tensors(path), dict):
        return _single(path, as_array(path, found), options)
    options.refuse("a file of tensors", *FOR_TABLES)
    return pick_arrays(path, list(found), lambda name: as_array(path, found[name]), options)


def _single(path: Path, array: Array, options: ReadOptions) -> RawData:
    options.refuse("a single array", "array", *FOR_TABLES)
    stored = RawData("array", array)
    if options.target not in (None, NO_TARGET):
        _split_off_target(path, stored, options)
    return stored


def _read_array(path: Path) -> Array:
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
