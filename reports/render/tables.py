"""Scores as tables of text, for the terminal, the page and the exports alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import pandas as pd

from fsdbench.reports.render import text
from fsdbench.reports.render.methods import REFERENCES

SHORTENED = "† Shortened: fewer epochs a task than the method's authors took."

ScoreRow: TypeAlias = Mapping[str, Any]
"""One method's scores, by column."""
Cell: TypeAlias = Callable[[ScoreRow], str]


@dataclass(frozen=True)
class Line:
    name: str
    cells: list[str]
    """A second line within a cell holds its interval or range."""
    reference: bool
    group: str = ""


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
