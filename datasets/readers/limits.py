"""How much data a file may hold. Readers ask before they allocate."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

from fsdbench.estimators import FsdError

MAX_VALUES = 2_000_000_000
MAX_TABLE_BYTES = 2**30
MAX_IMAGES = 2_000_000


def require_room(path: Path, shape: Sequence[int], itemsize: int) -> None:
    """An array with `itemsize` bytes to a value must fit, beside its float32 copy."""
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
