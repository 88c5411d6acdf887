"""The IDX format, in which MNIST is published."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fsdbench.estimators import FsdError

_GZIP = b"\x1f\x8b"
_UNSIGNED_BYTES = b"\x00\x00\x08"


def read_idx(path: Path) -> NDArray[np.uint8]:
    """An array of bytes from a plain or gzipped file, whatever its name says."""
    try:
        content = path.read_bytes()
        if content.startswith(_GZIP):
            content = gzip.decompress(content)
    except (OSError, EOFError, zlib.error) as error:
        raise FsdError(f"Cannot read {path}: {error}") from error
    if len(content) < 4 or not content.startswith(_UNSIGNED_BYTES):
        raise FsdError(f"{path} is not an IDX file of unsigned bytes.")
    start = 4 + 4 * content[3]
    shape = [int.from_bytes(content[at : at + 4], "big") for at in range(4, start, 4)]
    if len(content) != start + math.prod(shape):
        raise FsdError(
            f"{path} is damaged: its header promises {start + math.prod(shape):,} bytes, "
            f"and it has {len(content):,}."
        )
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)
