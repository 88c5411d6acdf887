"""How much data a file may hold. Readers ask before they allocate."""

import os
from pathlib import Path

from fsdbench.estimators import FsdError

MAX_VALUES = 2_000_000_000
MAX_TABLE_BYTES = 2**30
MAX_IMAGES = 2_000_000


def require_room(path: Path, values: int, itemsize: int) -> None:
    """`values` numbers of `itemsize` bytes each must fit, beside their float32 copy."""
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
