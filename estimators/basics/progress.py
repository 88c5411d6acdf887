"""A progress bar on standard error, for a fit that turns out to take long."""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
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
    # Imported here, since most fits end sooner.
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    bar = progress.Progress(
        progress.TextColumn("{task.description}:", markup=False),
        progress.MofNCompleteColumn(),
        progress.BarColumn(20),
        progress.TimeElapsedColumn(),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task, is_live = bar.add_task(title), console.is_interactive
    with bar if is_live else nullcontext():
        while True:
            what, done, bar.tasks[task].total = status.stage
            bar.update(task, description=f"{title}, {what}", completed=done, refresh=is_live)
            if not is_live:
                console.print(bar.get_renderable())
            if ended.wait(_TERMINAL_SECONDS if is_live else _LOG_SECONDS):
                return
