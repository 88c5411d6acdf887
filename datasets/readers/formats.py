"""Which reader a file needs. Its first bytes decide, not its name."""

from pathlib import Path

import numpy as np

from fsdbench.datasets.readers.arrays import read_npy, read_npz
from fsdbench.datasets.readers.idx import is_idx, labels_beside, read_idx
from fsdbench.datasets.readers.image_folders import read_image_folder
from fsdbench.datasets.readers.reading import NO_TARGET, Array, RawData, ReadOptions
from fsdbench.datasets.readers.streams import opened
from fsdbench.datasets.readers.table_columns import Columns
from fsdbench.datasets.readers.tables import read_table
from fsdbench.estimators import FsdError

_NPY, _ZIP = b"\x93NUMPY", (b"PK\x03\x04", b"PK\x05\x06")
_FOR_TABLES = ("columns", "drop", "keep", "header", "skip_rows", "delimiter", "decimal", "encoding")
_FOR_IMAGES = ("resize", "crop", "color", "exif")
_UNSUPPORTED = {
    (b"\x89PNG", b"\xff\xd8\xff"): "one image. Name its folder",
    (b"\x89HDF",): "an HDF5 file. Save its arrays with numpy.savez",
    (b"PAR1", b"ARROW1"): "a Parquet or Arrow file. Save it as CSV or .npz",
    (b"\xd0\xcf\x11\xe0",): "a spreadsheet. Save it as CSV",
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
    options.refuse("an image folder", "array", "channels", *_FOR_TABLES)
    if options.target not in (None, NO_TARGET):
        raise FsdError(
            "--target does not apply to an image folder: its subfolders are the classes."
        )
    stored = read_image_folder(path, options)
    if options.target == NO_TARGET:
        stored.labels = stored.test_labels = None
    return stored


def _read_file(path: Path, options: ReadOptions) -> RawData:
    start = _start(path)
    options.refuse("a file, only to an image folder", *_FOR_IMAGES)
    if start.startswith(_ZIP):
        options.refuse("a .npz file", *_FOR_TABLES)
        return read_npz(path, options)
    if start.startswith(_NPY) or is_idx(start):
        options.refuse("a single array", "array", *_FOR_TABLES)
        stored = RawData("array", _read_array(path))
        if options.target is None and options.labels is None and is_idx(start):
            if beside := labels_beside(path):
                stored.labels = _read_array(beside)
                stored.notes.append(f"Took the labels from {beside}.")
        elif options.target not in (None, NO_TARGET):
            _split_off_target(path, stored, options)
        return stored
    for marks, what in _UNSUPPORTED.items():
        if start.startswith(marks):
            raise FsdError(f"{path} is {what}.")
    if path.suffix.lower() in (".npy", ".npz"):
        raise FsdError(f"{path} is damaged: it does not begin as a {path.suffix} file does.")
    options.refuse("a table", "array")
    return read_table(path, options)


def _start(path: Path) -> bytes:
    if not path.exists():
        raise FsdError(f"There is no data file {path}.")
    if not path.is_file():
        raise FsdError(
            f"{path} is not a plain file. Data is read more than once, so save it first."
        )
    with opened(path) as stream:
        start = stream.read(32)
    if not start:
        raise FsdError(f"{path} is empty.")
    return start


def _read_array(path: Path) -> Array:
    start = _start(path)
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
