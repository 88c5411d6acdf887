"""Opening a user's file: its bytes or its text, compressed or not, and the limits on its size."""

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
from typing import Any

from bs4.dammit import UnicodeDammit

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.errors import describe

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
