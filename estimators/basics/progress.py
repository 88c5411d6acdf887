"""A progress bar on standard error, for a fit that turns out to take long."""

import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

DELAY = 3.0
"""Seconds before the bar appears."""
_TERMINAL_SECONDS, _LOG_SECONDS = 0.5, 15

Item = TypeVar("Item")


@dataclass
class _Status:
    stage: tuple[str, int, int | None] = "starting", 0, None


_status: ContextVar[_Status | None] = ContextVar("progress", default=None)


def report(what: str, done: int, total: int | None) -> None:
    """Say how far the fit has come in its present stage. Outside a fit, this does nothing."""
    if status := _status.get():
        status.stage = what, done, total


def track(items: Collection[Item], what: str) -> Iterator[Item]:
    """The items, with a `report` for each."""
    for done, item in enumerate(items):
        report(what, done, len(items))
        yield item


@contextmanager
def showing(title: str | None) -> Iterator[None]:
    """Show what the block reports. None shows nothing. Of nested blocks, the outermost decides."""
    if _status.get():
        yield
        return
    status, ended = _Status(), threading.Event()
    # In a thread of its own, the clock runs on through a long step that reports nothing.
    painter = threading.Thread(target=_paint, args=(title, status, ended), daemon=True)
    token = _status.set(status)
    try:
        if title is not None:
            painter.start()
        yield
    finally:
        _status.reset(token)
        ended.set()
        if painter.is_alive():
            painter.join()


def _paint(title: str, status: _Status, ended: threading.Event) -> None:
    if ended.wait(DELAY):
        return
    from tqdm import tqdm

    seconds = _TERMINAL_SECONDS if sys.stderr.isatty() else _LOG_SECONDS
    layout = "{desc}: {n_fmt}/{total_fmt} |{bar:20}| {elapsed}"
    with tqdm(desc=title, bar_format=layout, leave=False) as bar:
        while True:
            what, bar.n, bar.total = status.stage
            bar.set_description_str(f"{title}, {what}")
            if ended.wait(seconds):
                return
