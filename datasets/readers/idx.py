"""The IDX format, in which MNIST is published."""

import math
from pathlib import Path

import numpy as np

from fsdbench.datasets.readers.limits import require_room
from fsdbench.datasets.readers.reading import Array
from fsdbench.datasets.readers.streams import opened
from fsdbench.estimators import FsdError

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MAX_AXES = 8


def is_idx(start: bytes) -> bool:
    return len(start) >= 4 and not any(start[:2]) and start[2] in _TYPES and start[3] <= _MAX_AXES


def read_idx(path: Path) -> Array:
    with opened(path) as stream:
        start = stream.read(4)
        if not is_idx(start):
            raise FsdError(f"{path} is not an IDX file.")
        dtype, sizes = np.dtype(_TYPES[start[2]]), stream.read(4 * start[3])
        if len(sizes) < 4 * start[3]:
            raise FsdError(f"{path} is damaged: it ends within its header.")
        shape = np.frombuffer(sizes, ">u4").tolist()
        require_room(path, shape, dtype.itemsize)
        promised = math.prod(shape) * dtype.itemsize
        content = bytearray(stream.read(promised + 1))
    if len(content) != promised:
        held = "more" if len(content) > promised else f"{len(content):,}"
        raise FsdError(
            f"{path} is damaged: its header promises {promised:,} bytes of data, and it has {held}."
        )
    return np.frombuffer(content, dtype).reshape(shape)


def labels_beside(images: Path) -> Path | None:
    """The labels' file, where the two are named as MNIST's are."""
    name = images.name.removesuffix(".gz").replace("images", "labels").replace("idx3", "idx1")
    if "images" not in images.name:
        return None
    paths = (images.with_name(name + suffix) for suffix in ("", ".gz"))
    return next((path for path in paths if path.is_file()), None)
