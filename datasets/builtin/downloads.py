"""Downloads that end, leave no part of a file behind, and say what to do where they fail."""

import socket
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from http.client import HTTPException
from pathlib import Path

from fsdbench.estimators import FsdError

_TIMEOUT_SECONDS = 30
_DISABLED = ContextVar("downloads disabled", default=False)


class NotDownloaded(FsdError):
    """The data is missing, and downloads are disabled."""


@contextmanager
def without_downloads() -> Iterator[None]:
    token = _DISABLED.set(True)
    try:
        yield
    finally:
        _DISABLED.reset(token)


@contextmanager
def downloading(title: str, folder: Path, what: str, files: Sequence[str]) -> Iterator[Path]:
    """Gives a scratch folder within `folder`, from which whole files are to be moved."""
    if _DISABLED.get():
        raise NotDownloaded(f"{title} is not in {folder}.")
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_TIMEOUT_SECONDS)  # torchvision sets none.
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            yield Path(scratch)
    except (OSError, RuntimeError, HTTPException) as error:
        reason = " ".join(str(error).split())
        raise FsdError(
            f"{title} is not in {folder}, and the download failed ({reason}). Put {what}, "
            f"or name another folder with --data-dir: {', '.join(files)}."
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)
