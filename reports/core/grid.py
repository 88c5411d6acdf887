"""Tables with a row per method and a column per data set."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, repeat, zip_longest
from typing import Any
from unicodedata import normalize

import pandas as pd

from fsdbench.reports.core.chapter import Chapter
from fsdbench.reports.papers.published import is_subset, quote, remark_on
from fsdbench.reports.render import text
from fsdbench.reports.render.methods import BOUNDS, GROUPS, group_of, method_rank
from fsdbench.reports.render.tables import SHORTENED, Line, ScoreRow, TextTable

CellLines = Callable[[ScoreRow], list[str]]
_FIXED_RATE = "‡ From an earlier or smaller search, which kept the profile's rate and epochs."
_SUBSET = "A subset of Split CIFAR cannot be compared with the values published for the whole."


@dataclass(frozen=True)
class Column:
    """One data set's part of one experiment."""

    dataset: str
    rows: list[ScoreRow]
    pieces: list[dict[str, Any]]
    score: str = "accuracy"

    def usual(self, key: str) -> Any:
        """The value that most rows have, plain labels first. None if there is none."""
        rows = [row for row in self.rows if row["headline"]] or self.rows
        values = [row[key] for row in rows if key in row]
        return max(values, key=values.count, default=None)

    @property
    def heading(self) -> str:
        lines = [self.dataset, remark_on(self.dataset)]
        if tasks := self.usual("tasks"):
            lines += [f"{self.usual('scenario')}, {tasks:g} tasks", self.usual("network")]
        lines.append("" if self.score == "accuracy" else self.score)
        lines.append("" if self.rows or self.pieces else "published only")
        return "\n".join(filter(None, lines))

    def cells(self, label: str, cell: CellLines) -> list[list[str]]:
        """A cell, as its lines, for each setting that the label was run with."""
        pieces = [piece for piece in self.pieces if piece["label"] == label]
        rows = [row for row in self.rows if row["label"] == label]
        cells = [[*cell(row), *self._remarks(row, pieces)] for row in rows]
        scored = {row["options"] for row in rows}
        if statuses := {p["status"] for p in pieces if p["options"] not in scored}:
            cells.append([", ".join(sorted(statuses)).replace("done", "rows missing")])
        return cells or [[text.NOT_RUN]]

    def _remarks(self, row: ScoreRow, pieces: Sequence[ScoreRow]) -> Iterator[str]:
        """Whatever makes a cell less than its heading and label promise."""
        if setting := row["name"].removeprefix(row["label"]).strip():
            yield setting
        for key, form in (("scenario", "{}"), ("tasks", "{:g} tasks"), ("network", "{}")):
            if row.get(key) != self.usual(key) and f"{key}=" not in setting:
                yield form.format(row[key])
        matching = [piece for piece in pieces if piece["options"] == row["options"]]
        for status in ("failed", "skipped"):
            if count := sum(p["status"] == status and not p["rows"] for p in matching):
                yield f"{count} more {status}"
        if any(piece["status"] == "failed" and piece["rows"] for piece in matching):
            yield "a later run failed"


def columns_of(chapter: Chapter, experiment: str) -> list[Column]:
    columns = []
    for study in chapter.studies:
        rows = study.scores.get(experiment, pd.DataFrame()).to_dict("records")
        if rows or study.pieces_of(experiment):
            columns.append(Column(study.dataset, rows, study.pieces_of(experiment), study.score))
    return columns


def methods_of(columns: list[Column]) -> dict[str, str]:
    """Each label with its estimator, in the tables' order."""
    found = {(r["estimator"], r["label"]) for c in columns for r in (*c.rows, *c.pieces)}
    ranks = {m: (GROUPS.index(_group(columns, *m)), method_rank(*m)) for m in found}
    return {label: estimator for estimator, label in sorted(found, key=ranks.__getitem__)}


def _group(columns: list[Column], estimator: str, label: str) -> str:
    return group_of(estimator, label, (piece for column in columns for piece in column.pieces))


def grid_table(
    columns: list[Column],
    cell: CellLines,
    published: tuple[str, Sequence[str]] | None = None,
    labels: list[str] | None = None,
    references: Sequence[str] = (),
) -> TextTable | None:
    """A row for each method and setting. None without columns.

    Args:
        columns: One for each data set.
        cell: From a method's scores on a data set to its cell's lines.
        published: A score and its sources in `published.toml`, to quote below our values.
        labels: The methods to show. By default all, in their groups.
        references: The estimators to mark as references, beside the bounds.
    """
    if not columns:
        return None
    methods, lines, footnotes = methods_of(columns), [], set[str]()
    for label in labels or methods:
        stacks = []
        for column in columns:
            cells = column.cells(label, cell) if column.rows or column.pieces else [[""]]
            matching = [row for row in column.rows if row["label"] == label]
            for cell_lines, row in zip(cells, chain(matching, repeat({})), strict=False):
                footnotes.update(
                    note for note in (SHORTENED, _FIXED_RATE) if note[0] in cell_lines[0]
                )
                quoted = published and quote(*published, label, column.dataset, row.get("tasks"))
                if quoted:
                    cell_lines.append(quoted[0])
                    footnotes.update(quoted[1])
            stacks.append(["\n".join([first, *filter(None, rest)]) for first, *rest in cells])
        group = "" if labels else _group(columns, methods[label], label)
        is_reference = group == BOUNDS or methods.get(label) in references
        for across in zip_longest(*stacks, fillvalue=""):
            lines.append(Line(label, list(across), is_reference, group))
    if published and any(is_subset(column.dataset) for column in columns):
        footnotes.add(_SUBSET)
    by_mark = sorted(footnotes, key=lambda footnote: normalize("NFKC", footnote))
    headings = [column.heading for column in columns]
    datasets = [column.dataset for column in columns if column.rows or column.pieces]
    return TextTable(headings, lines, "Method", by_mark, datasets=datasets)
