"""A file's bytes or text, compressed or not, whatever its name says."""

import bz2
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path
from typing import Any

from bs4.dammit import UnicodeDammit

from fsdbench.datasets.readers import limits
from fsdbench.estimators import FsdError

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


@contextmanager
def opened(path: Path) -> Iterator[BufferedIOBase]:
    """A failure to read within the block becomes an error that names the file."""
    try:
        with path.open("rb") as file:
            found = [opener for mark, opener in _OPENERS.items() if re.match(mark, file.peek(10))]
            yield found[0](file) if found else file
    except _DAMAGE as error:
        raise FsdError(f"Cannot read {path}: it is truncated or damaged ({error}).") from error
    except OSError as error:
        raise FsdError(f"Cannot read {path}: {error.strerror or error}.") from error


def read_text(path: Path, encoding: str | None) -> tuple[str, str]:
    """The text, and the encoding that it was read in."""
    text, encoding = _decode(path, encoding)
    if "\0" in text:
        is_text = re.search(r"([\n -~]\0){4}", text[:1000]) is not None
        advice = " For UTF-16 without a byte-order mark, pass --encoding utf-16-le."
        raise FsdError(
            f"{path} is in no format that fsdbench reads: it has NUL bytes, which text does not."
            + advice * is_text
        )
    return text, encoding


def is_guessed(encoding: str) -> bool:
    """Whether `read_text` fell back on a code page. Nothing in a file says which it is in."""
    return not encoding.startswith("utf")


def _decode(path: Path, encoding: str | None) -> tuple[str, str]:
    with opened(path) as stream:
        stream.seek(limits.MAX_TABLE_BYTES)  # Keeps nothing: a small gzip file can hold any amount.
        if stream.read(1):
            raise FsdError(
                f"{path} holds more than {limits.MAX_TABLE_BYTES:,} bytes of text, the limit for a "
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
