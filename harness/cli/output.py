"""What the commands on the user's own models share."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout

from fsdbench.estimators import FsdError
from fsdbench.reports.render.text import printable

_ARGUMENTS = re.compile(r"(?<![\w'/])(output|mask|class)_(key|axis)\b(?!['.]\w)(=?)")


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)


@contextmanager
def naming_flags() -> Iterator[None]:
    """An error from the library names the flag, in place of the argument that it stands for."""
    try:
        yield
    except FsdError as error:
        text = str(error).replace("mask_key=False", "mask_key none")
        flagged = _ARGUMENTS.sub(
            lambda found: f"--{found[1]}-{found[2]}{' ' if found[3] else ''}", text
        )
        raise FsdError(flagged) from error


def parse_key(text: str | None) -> str | int | None:
    return int(text) if text and text.removeprefix("-").isdecimal() else text


@contextmanager
def printing_to_stderr() -> Iterator[Callable[[str], None]]:
    """Keeps standard output for the results, whatever the user's code or its children print.

    It gives a function that prints a line of results there.
    """
    stdout = sys.stdout
    stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)

    def show(line: str) -> None:
        stdout.flush()
        os.dup2(kept, 1)
        try:
            print(line, file=stdout, flush=True)
        finally:
            os.dup2(2, 1)

    try:
        with redirect_stdout(sys.stderr):
            yield show
    finally:
        stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)
