"""Writing a file whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fsdbench.estimators.basics.errors import FsdError

SCRATCH_PATTERN = f".{'[0-9a-f]' * 32}.partial"
"""Finds what `replacing` leaves if its process is killed."""


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path that takes the place of `path` if the block ends without an error.

    A symbolic link stays, and its target is replaced.
    """
    require_writable(path)
    target = path.resolve()
    scratch = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, scratch)
        scratch.replace(target)
    except OSError as error:
        raise FsdError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        scratch.unlink(missing_ok=True)


def require_writable(path: Path) -> None:
    """Raise now what would stop a file from being written after the work is done."""
    target = Path(os.path.realpath(path))
    nearest = next(folder for folder in target.parents if os.path.lexists(folder))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise FsdError(f"Cannot write {path}: {nearest} is no folder, or is read-only.")
    if os.path.lexists(target) and not target.is_file():
        raise FsdError(f"Cannot write {path}: something other than a file is there.")
