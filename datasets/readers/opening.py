"""Opening a user's file: its format, its bytes or its text, and the limits on its size."""

import bz2
import gzip
import lzma
import math
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path
from typing import Any, Literal, TypeAlias

import torch
from bs4.dammit import UnicodeDammit

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.errors import describe

Format: TypeAlias = Literal[
    "npy", "idx", "npz", "sparse", "tensors", "parquet", "spreadsheet", "text"
]

MAX_VALUES = 2_000_000_000
MAX_TABLE_BYTES = 2**30
MAX_IMAGES = 2_000_000


_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
}
_ENCODINGS = ["utf-8", "cp1252", "latin-1"]
# zipfile takes a damaged version number for a feature that it lacks.
_DAMAGE = (
    EOFError,
    zlib.error,
    gzip.BadGzipFile,
    lzma.LZMAError,
    zipfile.BadZipFile,
    NotImplementedError,
)
IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MAX_IDX_AXES = 8
# Before zip files, torch began with a pickle of this number.
LEGACY_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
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


def require_room(path: Path, shape: Sequence[int], itemsize: int) -> None:
    """Call before allocating: the array must fit in memory, beside its float32 copy."""
    values = math.prod(max(size, 1) for size in shape)
    if values > MAX_VALUES:
        raise FsdError(
            f"{path} holds {values:,} values; the limit is {MAX_VALUES:,}. Use a part of the data."
        )
    needed = values * (itemsize + 4)
    if hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if needed > memory:
            raise FsdError(
                f"Reading {path} takes {needed:,} bytes, and this machine has {memory:,}. "
                "Use a part of the data."
            )


@contextmanager
def opened(path: Path) -> Iterator[BufferedIOBase]:
    """A failure to read within the block becomes an error that names the file."""
    try:
        with path.open("rb") as file:
            found = [opener for mark, opener in _OPENERS.items() if re.match(mark, file.peek(10))]
            yield found[0](file) if found else file
    except _DAMAGE as error:
        raise damaged(path, error) from error
    except OSError as error:
        raise FsdError(f"Cannot read {path}: {error.strerror or error}.") from error


def damaged(path: Path | str, error: Exception) -> FsdError:
    cause = describe(error).partition("\n")[0][:120].rstrip(": ")
    return FsdError(f"{path} is truncated or damaged ({cause}). Copy or save it again.")


def read_text(path: Path, encoding: str | None) -> tuple[str, str]:
    """The text, and the encoding that it was read in."""
    text, encoding = _decode(path, encoding)
    if "\0" in text:
        fault = f"{path} is in no format that fsdbench reads: it has NUL bytes, unlike text."
        if re.search(r"([\n -~]\0){4}", text[:1000]):
            fault += " For UTF-16 without a byte-order mark, pass --encoding utf-16-le."
        raise FsdError(fault)
    return text, encoding


def is_guessed(encoding: str) -> bool:
    """Whether `read_text` fell back on a code page. Nothing in a file says which it is in."""
    return not encoding.startswith("utf")


def _decode(path: Path, encoding: str | None) -> tuple[str, str]:
    with opened(path) as stream:
        stream.seek(MAX_TABLE_BYTES)  # Keeps nothing: a small gzip file can hold any amount.
        if stream.read(1):
            raise FsdError(
                f"{path} holds more than {MAX_TABLE_BYTES:,} bytes of text, the limit for a "
                "table. Save it as .npz, or use a part of it."
            )
        stream.seek(0)
        content = stream.read()
    if encoding is None:
        decoded = UnicodeDammit(content, user_encodings=_ENCODINGS)
        return decoded.unicode_markup or "", str(decoded.original_encoding)
    try:
        return content.decode(encoding), encoding
    except (LookupError, UnicodeError) as error:
        raise FsdError(f"Cannot read {path} with --encoding {encoding}: {error}.") from error


def format_of(path: Path) -> Format:
    """The first bytes decide, not the name. A format that nothing reads is named in an error."""
    start = first_bytes(path)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _format_of_zip(path)
    if start.startswith(b"\x93NUMPY"):
        return "npy"
    if is_idx(start):
        return "idx"
    if start.startswith(b"PAR1\x15"):
        return "parquet"
    if is_safetensors(start) or LEGACY_MAGIC in start[:32]:
        return "tensors"
    for marks, what in _UNSUPPORTED.items():
        if start.startswith(marks):
            raise FsdError(f"{path} is {what}.")
    if start[257:263] in (b"ustar\0", b"ustar "):
        raise FsdError(f"{path} is a tar archive. Unpack it.")
    if path.suffix.lower() in (".npy", ".npz"):
        raise FsdError(f"{path} is damaged: it does not begin as a {path.suffix} file does.")
    return "text"


def is_idx(start: bytes) -> bool:
    is_marked = len(start) >= 4 and not any(start[:2])
    return is_marked and start[2] in IDX_TYPES and start[3] <= _MAX_IDX_AXES


def is_safetensors(start: bytes) -> bool:
    return start[8:9] == b"{" and not any(start[4:8])


def array_names(path: Path) -> list[str]:
    """The names of the arrays in a `.npz` file."""
    return [member.removesuffix(".npy") for member in zip_members(path) if member.endswith(".npy")]


def _format_of_zip(path: Path) -> Format:
    members = zip_members(path)
    if "xl/workbook.xml" in members:
        return "spreadsheet"
    if any(member.endswith("/data.pkl") for member in members):
        return "tensors"
    if not (names := array_names(path)):
        raise FsdError(
            f"{path} is a zip archive without NumPy arrays. Unpack a table or a folder of images, "
            "and save a spreadsheet as CSV or .xlsx."
        )
    return "sparse" if {"format", "shape", "data"} <= set(names) else "npz"


def zip_members(path: Path) -> list[str]:
    with opened(path) as stream, zipfile.ZipFile(stream) as archive:
        return archive.namelist()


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
