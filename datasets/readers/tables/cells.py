"""What a cell holds: a number, however it is spelled, a mark for a missing one, or text.

pandas' `thousands` will not do for the numbers: it would read `1.5` as 15.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from fsdbench.estimators import FsdError

_OTHER = {".": ",", ",": "."}
_GROUPING = "'’ \xa0\u202f\u2009"
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(\d+|\d*[{mark}]\d+|\d+(?=\.)[{mark}])(e[+-]?\d+)?|true|false"
        rf"|[+-]?[1-9]\d?\d?(?P<by>[{other}{_GROUPING}])\d{{3}}((?P=by)\d{{3}})*([{mark}]\d+)?",
        re.ASCII | re.IGNORECASE,
    )
    for mark, other in _OTHER.items()
}
_TO_PYTHON = {mark: str.maketrans(mark, ".", other + _GROUPING) for mark, other in _OTHER.items()}
_PLAIN = {mark: re.compile(rf"[0-9eE+\-{mark}]*") for mark in ".,"}
_MISSING = re.compile(r"|n/?a|[+-]?nan|null|<na>|\?|\.|#[a-z/0]+[!?]?|[+-]?inf(inity)?", re.I)


def is_number(cell: str, marks: str = ".,") -> bool:
    """Whether the cell is a number under any of these decimal marks."""
    return any(_NUMBER[mark].fullmatch(cell) for mark in marks)


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell))


def is_text(cell: str) -> bool:
    return not is_number(cell) and not is_missing(cell)


def parse(cells: list[str], mark: str) -> list[float] | None:
    """The cells as numbers, or None if any is no number under this decimal mark."""
    if _PLAIN[mark].fullmatch("".join(cells)):  # Several times as fast as a match for each cell.
        with suppress(ValueError):
            return list(map(float, cells if mark == "." else [c.replace(",", ".") for c in cells]))
    if not all(map(_NUMBER[mark].fullmatch, cells)):
        return None
    plain = (cell.lower().translate(_TO_PYTHON[mark]) for cell in cells)
    return [float({"true": "1", "false": "0"}.get(cell, cell)) for cell in plain]


def find_mark(
    path: Path, rows: Callable[[], Iterable[tuple[int, list[str]]]], usually_points: bool
) -> str:
    """The decimal mark. Points and commas each need a cell that shows their role, as `1.5` does.

    `rows` gives each line's number and its cells, anew on each call. With `usually_points`,
    `1.234` is a fraction unless another cell says otherwise.
    """
    shown, doubts = [], dict[str, tuple[int, str]]()
    for sign in ".,":
        lines = ((line, cells) for line, cells in rows() if sign in "".join(cells))
        for line, cell in ((line, cell) for line, cells in lines for cell in cells if sign in cell):
            marks = [mark for mark in ".," if is_number(cell, mark)]
            if len(marks) == 1:
                shown += marks
                doubts.pop(sign, None)
                break
            if marks:
                doubts.setdefault(sign, (line, cell))
    for sign, (line, cell) in doubts.items():
        if sign == "," or not usually_points or "," in shown:
            raise FsdError(
                f"{path}, line {line}: {cell!r} could be {cell.replace(',', '.')} (--decimal "
                f"{sign}) or {cell.replace(sign, '')} (--decimal {_OTHER[sign]}). Say which."
            )
    return shown[-1] if shown else "."
