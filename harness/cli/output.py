"""What the commands on the user's own models share."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from fsdbench.reports.render.text import printable


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def parse_key(text: str | None) -> str | int | None:
    return int(text) if text and text.removeprefix("-").isdecimal() else text


@contextmanager
def printing_to_stderr() -> Iterator[None]:
    """Keeps standard output for the results, whatever the user's code or its children print."""
    stdout = sys.stdout
    stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)
