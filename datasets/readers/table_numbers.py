"""Numbers as tables spell them: decimal points or commas, and groups of thousands."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path

from fsdbench.estimators import FsdError

_PLAIN = re.compile(r"[+-]?(?:\d+\.?|\d*(?P<mark>[.,])\d+)(?:[eE][+-]?\d+)?", re.ASCII)
_GROUPED = re.compile(
    r"[+-]?[1-9]\d{0,2}(?P<group>[.,'’ \xa0\u202f\u2009])\d{3}(?:(?P=group)\d{3})*"
    r"(?:(?!(?P=group))(?P<mark>[.,])\d+)?",
    re.ASCII,
)
_SIMPLE = {mark: re.compile(rf"[0-9eE+\-{mark}]*") for mark in ".,"}
_OTHER = {".": ",", ",": "."}
_TRUTH = {"true": 1.0, "false": 0.0}
_MISSING = re.compile(r"|n/?a|[+-]?nan|null|<na>|\?|\.|#[a-z/0]+[!?]?|[+-]?inf(inity)?", re.I)


def is_number(cell: str) -> bool:
    """Under either decimal mark."""
    return bool(_PLAIN.fullmatch(cell) or _GROUPED.fullmatch(cell)) or cell.lower() in _TRUTH


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell))


def is_text(cell: str) -> bool:
    return not is_number(cell) and not is_missing(cell)


class Numbers:
    """One decimal mark for a whole table. `1.234` and `1,234` alone prove none.

    `rows` yields each line's number and its cells, as often as asked. With `points`, the table's
    form rules out that a point groups thousands.
    """

    def __init__(
        self,
        path: Path,
        rows: Callable[[], Iterable[tuple[int, list[str]]]],
        given: str | None,
        points: bool,
    ) -> None:
        self._path, self._rows, self._given = path, rows, given
        self.mark = given or self._find_mark(points)

    def parse_row(self, line: int, cells: list[str]) -> list[float] | None:
        """None if any cell is no number."""
        if _SIMPLE[self.mark].fullmatch("".join(cells)):
            try:
                plain = cells if self.mark == "." else [cell.replace(",", ".") for cell in cells]
                return list(map(float, plain))
            except ValueError:
                return None
        return [self._parse(line, cell) for cell in cells] if all(map(is_number, cells)) else None

    def _parse(self, line: int, cell: str) -> float:
        if cell.lower() in _TRUTH:
            return _TRUTH[cell.lower()]
        if _PLAIN.fullmatch(cell) and _OTHER[self.mark] not in cell:
            return float(cell.replace(",", "."))
        grouped = _GROUPED.fullmatch(cell)
        if not grouped or grouped["group"] == self.mark or grouped["mark"] == _OTHER[self.mark]:
            source = "--decimal says" if self._given else "other cells say"
            raise FsdError(
                f"{self._path}, line {line}: {source} that the decimal mark is {self.mark!r}, "
                f"so {cell!r} is no number. Write all numbers one way."
            )
        if _is_ambiguous(cell) and not self._given and not self._groups_thousands:
            raise self._ambiguity(line, cell)
        return float(cell.replace(grouped["group"], "").replace(",", "."))

    def _find_mark(self, points: bool) -> str:
        doubt = None
        for line, cell in self._marked_cells():
            if _is_ambiguous(cell):
                doubt = doubt or (None if points and "." in cell else (line, cell))
            elif plain := _PLAIN.fullmatch(cell):
                return plain["mark"] or "."
            elif grouped := _GROUPED.fullmatch(cell):
                return grouped["mark"] or _OTHER[grouped["group"]]
        if doubt:
            raise self._ambiguity(*doubt)
        return "."

    @cached_property
    def _groups_thousands(self) -> bool:
        matches = (_GROUPED.fullmatch(c) for _, c in self._marked_cells() if not _is_ambiguous(c))
        return any(match and match["group"] == _OTHER[self.mark] for match in matches)

    def _marked_cells(self) -> Iterator[tuple[int, str]]:
        for line, cells in self._rows():
            joined = "".join(cells)
            if "." in joined or "," in joined:
                yield from ((line, cell) for cell in cells if "." in cell or "," in cell)

    def _ambiguity(self, line: int, cell: str) -> FsdError:
        mark = cell[-4]
        return FsdError(
            f"{self._path}, line {line}: {cell!r} could be {cell.replace(',', '.')} "
            f"(--decimal {mark}) or {cell.replace(mark, '')} (--decimal {_OTHER[mark]}). Say which."
        )


def _is_ambiguous(cell: str) -> bool:
    return bool(_PLAIN.fullmatch(cell) and _GROUPED.fullmatch(cell))
