"""A file's bytes, plain or gzipped, whatever its name says."""

import gzip
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path

from fsdbench.estimators import FsdError

_GZIP = b"\x1f\x8b"
# zipfile takes a damaged version number for a feature that it lacks.
_DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile, NotImplementedError)


@contextmanager
def opened(path: Path) -> Iterator[BufferedIOBase]:
    """A failure to read within the block becomes an error that names the file."""
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
    except _DAMAGE as error:
        raise FsdError(f"Cannot read {path}: it is truncated or damaged ({error}).") from error
    except OSError as error:
        raise FsdError(f"Cannot read {path}: {error.strerror or error}.") from error
