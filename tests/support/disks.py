"""What is in a folder, and a disk that fills up."""

from contextlib import contextmanager

import pytest


def files_in(folder):
    """The content of each, by its path within the folder."""
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@contextmanager
def size_limit(nbytes):
    """The system cuts every file off at this size. Python ignores the signal, so a write raises."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
