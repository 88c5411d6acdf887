"""NumPy's `.npy` and `.npz` files. Nothing is unpickled."""

import tokenize
import zipfile
from io import BufferedIOBase
from pathlib import Path
from typing import cast

from numpy.lib import format as npy

from fsdbench.datasets.readers.limits import require_room
from fsdbench.datasets.readers.reading import Array
from fsdbench.datasets.readers.streams import opened
from fsdbench.estimators import FsdError


def read_npy(path: Path) -> Array:
    with opened(path) as stream:
        return _read_array(stream, path, str(path))


def read_named_array(path: Path, name: str) -> Array:
    """From a `.npz` file."""
    with opened(path) as stream, zipfile.ZipFile(stream) as archive:
        try:
            member = cast(BufferedIOBase, archive.open(f"{name}.npy"))
        except (KeyError, RuntimeError) as error:  # It is missing, or encrypted.
            raise FsdError(f"Cannot read {name!r} in {path}: {error.args[0]}.") from error
        with member:
            return _read_array(member, path, f"{name!r} in {path}")


def read_sparse(path: Path) -> Array:
    """What `scipy.sparse.save_npz` wrote, with its zeros filled in."""
    from scipy.sparse import load_npz

    require_room(path, read_named_array(path, "shape").tolist(), 8)
    with opened(path) as stream:
        try:
            matrix = load_npz(stream)
            if hasattr(matrix, "check_format"):  # Otherwise, a wrong index would not be noticed.
                matrix.check_format()
        except (KeyError, TypeError, ValueError) as error:
            raise FsdError(f"{path} is a damaged sparse matrix ({error}).") from error
    array: Array = matrix.toarray()
    return array


def _read_array(stream: BufferedIOBase, path: Path, title: str) -> Array:
    """The header is checked first: NumPy would allocate whatever it promises."""
    try:
        first = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise FsdError(f"{title} is damaged: its header cannot be read.") from error
    if dtype.hasobject:
        raise FsdError(
            f"{title} holds Python objects, which are never unpickled. Save an array of numbers "
            "with rows of equal length, or labels as `labels.astype(str)`."
        )
    if dtype.kind not in "biufUS" or not dtype.itemsize:
        raise FsdError(f"{title} has the type {dtype}. Save a plain array of real numbers.")
    require_room(path, shape, dtype.itemsize)
    stream.seek(0)
    try:
        array: Array = npy.read_array(stream, allow_pickle=False)
    except ValueError as error:
        raise FsdError(f"{title} is truncated or damaged ({error}).") from error
    if stream.read(1):
        raise FsdError(f"{title} goes on after its first array. Save several with numpy.savez.")
    return array
