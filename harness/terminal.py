"""What the commands print: results to standard output, and all else to standard error."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout

from fsdbench.reports.render.text import printable


def show(*lines: str) -> None:
    for line in lines:
        print(printable(line))


def warn(*messages: str) -> None:
    for message in messages:
        print(printable(message), file=sys.stderr)


@contextmanager
def printing_to_stderr() -> Iterator[Callable[[str], None]]:
    """Keeps standard output for the results, whatever the user's code or its children print.

    It gives a function that prints a line of results there.
    """
    stdout = sys.stdout
    stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)

    def show_result(line: str) -> None:
        stdout.flush()
        os.dup2(kept, 1)
        try:
            print(line, file=stdout, flush=True)
        finally:
            os.dup2(2, 1)

    try:
        with redirect_stdout(sys.stderr):
            yield show_result
    finally:
        stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)
