"""Which reader a file needs. Its first bytes decide, not its name."""

import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fsdbench.datasets.readers.arrays import read_named_array, read_npy, read_sparse
from fsdbench.datasets.readers.idx import is_idx, labels_beside, read_idx
from fsdbench.datasets.readers.image_folders import read_image_folder
from fsdbench.datasets.readers.named_arrays import pick_arrays
from fsdbench.datasets.readers.reading import (
    FOR_IMAGES,
    FOR_TABLES,
    NO_TARGET,
    Array,
    RawData,
    ReadOptions,
)
from fsdbench.datasets.readers.records import is_json, read_json_lines, read_parquet
from fsdbench.datasets.readers.spreadsheets import sheet_as_csv
from fsdbench.datasets.readers.streams import opened, read_text
from fsdbench.datasets.readers.table_columns import Columns
from fsdbench.datasets.readers.tables import read_table
from fsdbench.datasets.readers.tensors import LEGACY_MAGIC, as_array, is_safetensors, read_tensors
from fsdbench.estimators import FsdError

_NPY, _ZIP = b"\x93NUMPY", (b"PK\x03\x04", b"PK\x05\x06")
_UNSUPPORTED = {
    (b"\x89PNG", b"\xff\xd8\xff"): "one image. Name its folder",
    (b"\x89HDF", b"CDF\x01", b"CDF\x02"): "an HDF5 or NetCDF file. Save it with numpy.savez",
    (b"MATLAB 5.0 MAT", b"MATLAB 7.3 MAT"): "a MATLAB file. Save its arrays with numpy.savez",
    (b"ARROW1", b"\xff\xff\xff\xff"): "an Arrow file. Save it as Parquet",
    (b"RDX2\n", b"RDX3\n", b"X\n\0\0"): "a file of R's. Save it as CSV or Parquet",
    (b"SQLite format 3\0",): "an SQLite database. Save a table as CSV",
    (b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf", b"Rar!\x1a"): "packed by zstd, 7-Zip or RAR. Unpack it",
    (b"\xd0\xcf\x11\xe0",): "an old or encrypted spreadsheet. Save it as CSV or .xlsx",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): "a pickle. Save it with numpy.savez",
    (b"version https://git-lfs",): "a Git LFS pointer. Fetch the data with `git lfs pull`",
}


def read_raw(path: Path, options: ReadOptions) -> RawData:
    stored = _read_folder(path, options) if path.is_dir() else _read_file(path, options)
    if options.labels is not None:
        if options.target not in (None, NO_TARGET):
            raise FsdError("Give the labels with --target or with --labels, not both.")
        stored.labels, stored.test_labels = _read_array(Path(options.labels).expanduser()), None
        stored.notes.append(f"Took the labels from {options.labels}.")
    return stored


def _read_folder(path: Path, options: ReadOptions) -> RawData:
    options.refuse("an image folder", "array", "channels", *FOR_TABLES)
    if options.target not in (None, NO_TARGET):
        raise FsdError(
            "--target does not apply to an image folder: its subfolders are the classes."
        )
    stored = read_image_folder(path, options)
    if options.target == NO_TARGET:
        stored.labels = stored.test_labels = None
    return stored


def _read_file(path: Path, options: ReadOptions) -> RawData:
    start = first_bytes(path)
    options.refuse("a file, only to an image folder", *FOR_IMAGES)
    if start.startswith(_ZIP):
        return _read_zip(path, options)
    if start.startswith(_NPY) or is_idx(start):
        stored = _single(path, _read_array(path), options)
        wants_labels = options.target is None and options.labels is None and is_idx(start)
        if wants_labels and (beside := labels_beside(path)):
            stored.labels = _read_array(beside)
            stored.notes.append(f"Took the labels from {beside}.")
        return stored
    if start.startswith(b"PAR1\x15"):
        return read_parquet(path, options)
    if is_safetensors(start) or LEGACY_MAGIC in start[:32]:
        return _read_tensors(path, options)
    for marks, what in _UNSUPPORTED.items():
        if start.startswith(marks):
            raise FsdError(f"{path} is {what}.")
    if start[257:263] in (b"ustar\0", b"ustar "):
        raise FsdError(f"{path} is a tar archive. Unpack it.")
    if path.suffix.lower() in (".npy", ".npz"):
        raise FsdError(f"{path} is damaged: it does not begin as a {path.suffix} file does.")
    text, encoding = read_text(path, options.encoding)
    if is_json(text):
        stored = read_json_lines(path, text, options)
    else:
        options.refuse("a table", "array")
        stored = read_table(path, text, options)
    if encoding != "utf-8":
        stored.notes.insert(0, f"Read the text as {encoding} (--encoding).")
    return stored


def _read_zip(path: Path, options: ReadOptions) -> RawData:
    with opened(path) as stream, zipfile.ZipFile(stream) as archive:
        members = archive.namelist()
    if "xl/workbook.xml" in members:
        options.refuse("a spreadsheet", "delimiter", "encoding")
        return read_table(path, sheet_as_csv(path, options.array), replace(options, delimiter=","))
    if any(member.endswith("/data.pkl") for member in members):
        return _read_tensors(path, options)
    names = [member.removesuffix(".npy") for member in members if member.endswith(".npy")]
    if not names:
        raise FsdError(
            f"{path} is a zip archive without NumPy arrays. Unpack a table or a folder of images, "
            "and save a spreadsheet as CSV or .xlsx."
        )
    if {"format", "shape", "data"} <= set(names):
        stored = _single(path, read_sparse(path), options)
        stored.notes.insert(0, "Filled in the zeros of a sparse matrix.")
        return stored
    options.refuse("a .npz file", *FOR_TABLES)
    return pick_arrays(path, names, partial(read_named_array, path), options)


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


def first_bytes(path: Path) -> bytes:
    if not path.exists():
        raise FsdError(f"There is no data file {path}.")
    if not path.is_file():
        raise FsdError(
            f"{path} is not a plain file. Data is read more than once, so save it first."
        )
    with opened(path) as stream:
        start = stream.read(512)
    if not start:
        raise FsdError(f"{path} is empty.")
    return start


def _read_array(path: Path) -> Array:
    start = first_bytes(path)
    if not start.startswith(_NPY) and not is_idx(start):
        raise FsdError(f"{path} is neither a .npy nor an IDX file.")
    return read_idx(path) if is_idx(start) else read_npy(path)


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
