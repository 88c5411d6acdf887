"""A table's columns: their values by name, and which of them a flag means."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fsdbench.datasets.readers.interface import NO_TARGET, ReadOptions, listed
from fsdbench.estimators import FsdError

_SURROGATE = re.compile("[\ud800-\udfff]")


class RecordError(Exception):
    """What is wrong with one record. `Records.error` adds where that record is."""

    def __init__(self, fault: str, remedy: str = "Correct or delete it") -> None:
        super().__init__(f"{fault}. {remedy}.")


@dataclass(frozen=True)
class Records:
    """A table in memory, with a record of named values for each example."""

    source: Path | str
    columns: dict[str, list[Any]]
    """A record that lacks a name has None there."""
    places: Sequence[int]
    """For messages: the number of each record's line, row or index, as `unit` says."""
    unit: str = "line"
    notes: list[str] = field(default_factory=list)
    languages: Sequence[str] = ()
    """The columns that came out of a `translation` dict."""
    is_sheet: bool = False

    @classmethod
    def of(
        cls, source: Path | str, rows: list[dict[str, Any]], lines: list[int] | None
    ) -> "Records":
        names = dict.fromkeys(name for row in rows for name in row)
        columns = {name: [row.get(name) for row in rows] for name in names}
        if lines is None:
            return cls(source, columns, range(len(rows)), "index")
        if len(set(lines)) == len(lines):
            return cls(source, columns, lines)
        unit = f"line {lines[0]}, record" if lines[0] == lines[-1] else "record"
        return cls(source, columns, range(1, len(rows) + 1), unit)

    def place(self, number: int) -> str:
        return f"{self.source}, {self.unit} {self.places[number]}"

    def error(self, number: int, fault: RecordError) -> FsdError:
        return FsdError(f"{self.place(number)}: {fault}")


def require_characters(text: str) -> None:
    if found := _SURROGATE.search(text):
        raise RecordError(
            f"{found[0]!a} is a lone surrogate: half of a character, such as an emoji"
        )


@dataclass(frozen=True)
class Columns:
    """Users name a column, or give its number from 1, or from -1 at the end."""

    path: Path | str
    names: list[str] | None
    width: int

    def title(self, column: int) -> str:
        name = self.names[column] if self.names else ""
        return f"column {column + 1}" + (f" ({name[:40]!r})" if name else "")

    def error(self, column: int, fault: str) -> FsdError:
        return FsdError(f"{self.path}: {self.title(column)} {fault}")

    def plain_name(self, column: int) -> str:
        return plain(self.names[column]) if self.names else ""

    def target(self, options: ReadOptions) -> int | None:
        wanted = options.target
        if wanted is None or (wanted == NO_TARGET and NO_TARGET not in (self.names or ())):
            return None
        # People count from 0 as often as from 1, and the last column is the usual target.
        if wanted == str(self.width - 1) and self.width > 2 and wanted not in (self.names or ()):
            raise FsdError(
                f"{self.path} has {self.width} columns, so --target {wanted} is the last if you "
                "count from 0. Write --target last, or --target -2 for the one before it."
            )
        return self.find("--target", wanted)

    def find_all(self, flag: str, lists: Sequence[str]) -> list[int]:
        """The columns that a flag names. Each of `lists` is one, or several joined by commas."""
        known = {self.plain_name(column) for column in range(self.width)}
        items = (part for i in lists for part in ([i] if plain(i) in known else i.split(",")))
        return [self.find(flag, item) for item in items]

    def find(self, flag: str, wanted: str) -> int:
        names = self.names or []
        found = [i for i, name in enumerate(names) if name == wanted.strip()] or [
            i for i, name in enumerate(names) if plain(name) == plain(wanted) != ""
        ]
        if len(found) > 1:
            raise FsdError(
                f"{self.path} has {len(found)} columns named {wanted!r}. Give {flag} a number: "
                f"{' or '.join(str(column - self.width) for column in found)}, from the end."
            )
        if found:
            return found[0]
        spelled = {"first": "1", "last": "-1"}.get(wanted, wanted.strip())
        if re.fullmatch(r"-?[0-9]{1,9}", spelled):
            number = int(spelled)
            if not 1 <= abs(number) <= self.width:
                raise FsdError(
                    f"{flag} {wanted}: the columns of {self.path} count from 1 to {self.width}, "
                    "or from -1 for the last."
                )
            return number - 1 if number > 0 else self.width + number
        if not names:
            raise FsdError(
                f"{self.path} has no header, so no column {wanted!r}. Give {flag} a number from 1, "
                "or last; or pass --header if the first row holds names."
            )
        suggestion = str(FsdError.unknown("column", wanted, names)).partition(" Choose from:")[0]
        raise FsdError(f"{self.path}: {suggestion} The columns are {listed(names, 20)}.")


def plain(name: str) -> str:
    """The name without what retyping changes: case, spaces, underscores and hyphens."""
    return re.sub(r"[\s_\-\u200b]+", "", unicodedata.normalize("NFKC", name).casefold())
