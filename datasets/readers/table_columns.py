"""Which of a table's columns are the inputs, and which is the target."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fsdbench.datasets.readers.reading import NO_TARGET, ReadOptions, listed
from fsdbench.estimators import FsdError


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
        """Each item is a column, or several with commas between."""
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
    """Without the differences that retyping makes: case, spaces, underscores and hyphens."""
    return re.sub(r"[\s_\-\u200b]+", "", unicodedata.normalize("NFKC", name).casefold())
