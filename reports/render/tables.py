"""Scores as tables of text, for the terminal, the page and the exports alike."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import pandas as pd

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.reports.render import text
from fsdbench.reports.render.methods import REFERENCES

SHORTENED = "† Shortened: fewer epochs a task than the method's authors took."

ScoreRow: TypeAlias = Mapping[str, Any]
"""One method's scores, by column."""
Cell: TypeAlias = Callable[[ScoreRow], str]


class Span(NamedTuple):
    """Some letters in the first line of a cell."""

    column: int
    start: int
    stop: int


@dataclass(frozen=True)
class Line:
    name: str
    cells: list[str]
    """A second line within a cell holds its interval or range."""
    reference: bool
    group: str = ""
    bold: Sequence[Span] = ()


@dataclass(frozen=True)
class TextTable:
    headings: list[str]
    lines: list[Line]
    corner: str = "Estimator"
    footnotes: list[str] = field(default_factory=list)
    prose: bool = False
    """Whether its cells are sentences, which wrap."""
    datasets: Sequence[str] = ()
    """Those that its caption is about, if not all of its section's."""

    def with_lines(self, names: Collection[str]) -> "TextTable":
        """With just these methods. A line may be named by its label alone."""
        labels = {name.partition(" (")[0] for name in names}
        return self._with([x for x in self.lines if x.name in names or x.name in labels])

    def with_columns(self, wanted: Sequence[str]) -> "TextTable":
        """With just these, in their order. Each is named by its heading's first line."""
        keys = [_key(heading) for heading in self.headings]
        for name in wanted:
            if _key(name) not in keys:
                raise FsdError.unknown("column", name, keys)
        kept = [i for name in wanted for i, key in enumerate(keys) if key == _key(name)]
        headings = [self.headings[index] for index in kept]
        datasets = [name for name in self.datasets if _key(name) in map(_key, headings)]
        lines = [replace(x, cells=[x.cells[index] for index in kept]) for x in self.lines]
        return replace(self._with(lines), headings=headings, datasets=datasets or self.datasets)

    def _with(self, lines: list[Line]) -> "TextTable":
        """Without the footnotes whose marks are gone."""
        cells = "".join(cell for line in lines for cell in line.cells)
        notes = [note for note in self.footnotes if note[0].isascii() or note[0] in cells]
        return replace(self, lines=lines, footnotes=notes)


def _key(heading: str) -> str:
    """Such as `flops-value` for "FLOPs, value"."""
    return "-".join(re.findall(r"[^\W_]+", heading.partition("\n")[0].lower()))


class Styled(NamedTuple):
    """A line for the terminal, with one of rich's styles."""

    text: str
    style: str | None = None


Printed: TypeAlias = str | Styled | TextTable
"""A line or a table for the terminal."""


def method_table(scores: pd.DataFrame, columns: Mapping[str, Cell], by: str = "") -> TextTable:
    """A line for each method, with the references last.

    Args:
        scores: A row for each method.
        columns: By heading, what makes a cell from a row.
        by: The column to sort by, lowest first. By default the rows keep their order.
    """
    rows = (scores.sort_values([by, "name"]) if by else scores).to_dict("records")
    lines = [
        Line(row["name"], [cell(row) for cell in columns.values()], row["estimator"] in REFERENCES)
        for row in rows
    ]
    return TextTable(list(columns), sorted(lines, key=lambda line: line.reference))


def plain(column: str, show: Callable[[float], str] = text.significant) -> Cell:
    """A cell with one column's value, as `show` writes it."""
    return lambda row: show(row[column])


def ranged(column: str, show: Callable[[float], str], ends: str = "low high") -> Cell:
    """With a second line from the columns `COLUMN_low` and `COLUMN_high`, or other `ends`."""

    def cell(row: ScoreRow) -> str:
        low, high = (show(row[f"{column}_{end}"]) for end in ends.split())
        return show(row[column]) + ("" if low == high else f"\n{low} to {high}")

    return cell
