"""Writing files whole or not at all: into a scratch file, which then takes the file's place."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fsdbench.estimators.basics.errors import FsdError

_HALF_A_NAME = "[0-9a-f]" * 16

SCRATCH_PATTERN = f".{_HALF_A_NAME}{_HALF_A_NAME}.partial"
"""Finds the scratch files that a killed process leaves."""


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path that takes the place of `path` if the block ends without an error.

    A symbolic link stays, and its target is replaced.
    """
    require_writable(path)
    target = path.resolve()
    with _reporting_errors(path), _scratch_for(target) as scratch:
        yield scratch
        _make_ready(scratch, target)
        scratch.replace(target)


def replace_together(changes: Sequence[tuple[Path, bytes | None]]) -> None:
    """Write all content before the first file is replaced, so that a full disk changes none.

    This is for files whose names we chose. So a symbolic link is itself replaced, since its target
    may be anyone's, and the scratch files that a killed process left for these names are removed.

    Args:
        changes: Each path with its new content, or None to remove it, in the order to apply them.
    """
    for path, _ in changes:
        with _reporting_errors(path):
            for left in path.parent.glob(f"{_scratch_prefix(path)}{_HALF_A_NAME}.partial"):
                left.unlink(missing_ok=True)
    with ExitStack() as cleanup:
        ready: list[tuple[Path, Path | None]] = []
        for path, content in changes:
            scratch = None
            if content is not None:
                with _reporting_errors(path):
                    scratch = cleanup.enter_context(_scratch_for(path))
                    scratch.write_bytes(content)
                    _make_ready(scratch, path)
            ready.append((path, scratch))
        for path, scratch in ready:
            with _reporting_errors(path):
                if scratch is None:
                    path.unlink(missing_ok=True)
                else:
                    scratch.replace(path)


def require_writable(path: Path) -> None:
    """Raise now what would stop a file from being written after the work is done."""
    target = Path(os.path.realpath(path))
    nearest = next(folder for folder in target.parents if os.path.lexists(folder))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise FsdError(f"Cannot write {path}: {nearest} is no folder, or is read-only.")
    if os.path.lexists(target) and not target.is_file():
        raise FsdError(f"Cannot write {path}: something other than a file is there.")


@contextmanager
def _scratch_for(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f"{_scratch_prefix(path)}{secrets.token_hex(8)}.partial")
    try:
        yield scratch
    finally:
        scratch.unlink(missing_ok=True)


def _scratch_prefix(path: Path) -> str:
    """Says which file a scratch file is for. It is a hash, as the name itself may be too long."""
    return f".{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}"


def _make_ready(scratch: Path, path: Path) -> None:
    """Flush the scratch file to the disk, and give it the permissions of the file it replaces."""
    with scratch.open("rb+") as file:
        os.fsync(file.fileno())
    if path.exists():
        shutil.copymode(path, scratch)


@contextmanager
def _reporting_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FsdError(f"Cannot write {path}: {error.strerror or error}.") from error
