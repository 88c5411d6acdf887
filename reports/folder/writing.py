"""Replacing several files together, so that a full disk changes none of them."""

import glob
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fsdbench.reports.errors import ReportError


def replace_together(changes: Sequence[tuple[Path, bytes | None]]) -> None:
    """All content is on the disk before the first file is replaced.

    Args:
        changes: Each path with its new content, or None to remove it, in the order to apply them.
    """
    for path, _ in changes:  # What a killed process left.
        with _naming(path):
            for left in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 32}.partial"):
                left.unlink(missing_ok=True)
    with ExitStack() as cleanup:
        ready = []
        for path, content in changes:
            with _naming(path):
                ready.append((path, None if content is None else _stage(path, content, cleanup)))
        for path, scratch in ready:
            with _naming(path):
                if scratch is None:
                    path.unlink(missing_ok=True)
                else:
                    scratch.replace(path)


def _stage(path: Path, content: bytes, cleanup: ExitStack) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    with scratch.open("xb") as file:
        cleanup.callback(scratch.unlink, missing_ok=True)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    if path.exists():
        shutil.copymode(path, scratch)
    return scratch


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ReportError(f"Cannot write {path}: {error.strerror or error}.") from error
