"""Continual learning's scores as tables of text: a row per method, a column per data set."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat, zip_longest
from typing import Any
from unicodedata import normalize

import pandas as pd

from fsdbench.reports.comparisons import Comparison
from fsdbench.reports.papers import display_order as lineup
from fsdbench.reports.papers.published import MEMORY, POSTER, quote
from fsdbench.reports.render import text
from fsdbench.reports.studies import Study
from fsdbench.reports.tables import SHORTENED, Line, TextTable

_Row = dict[str, Any]
_Cell = Callable[[_Row], list[str]]
_SUBSET = "A subset of Split CIFAR cannot be compared with the values published for the whole."
_CHOSEN = {"file": "from a file", "search": "searched here", "user": "set by hand"}


@dataclass(frozen=True)
class _Column:
    """One data set's part of one experiment."""

    dataset: str
    rows: list[_Row]
    """Of scores."""
    pieces: list[_Row]
    score: str = "accuracy"

    def usual(self, key: str) -> Any:
        """The value that most rows have, plain labels first. None if there is none."""
        rows = [row for row in self.rows if row["headline"]] or self.rows
        values = [row[key] for row in rows if key in row]
        return max(values, key=values.count, default=None)

    @property
    def heading(self) -> str:
        lines = [self.dataset, lineup.remark_on(self.dataset)]
        if tasks := self.usual("tasks"):
            lines += [f"{self.usual('scenario')}, {tasks:g} tasks", self.usual("network")]
        lines.append("" if self.score == "accuracy" else self.score)
        lines.append("" if self.rows or self.pieces else "published only")
        return "\n".join(filter(None, lines))

    def cells(self, label: str, cell: _Cell) -> list[list[str]]:
        """A cell, as its lines, for each setting that the label was run with."""
        pieces = [piece for piece in self.pieces if piece["label"] == label]
        rows = [row for row in self.rows if row["label"] == label]
        cells = [[*cell(row), *self._remarks(row, pieces)] for row in rows]
        scored = {row["options"] for row in rows}
        if statuses := {p["status"] for p in pieces if p["options"] not in scored}:
            cells.append([", ".join(sorted(statuses)).replace("done", "rows missing")])
        return cells or [[text.NOT_RUN]]

    def _remarks(self, row: _Row, pieces: list[_Row]) -> Iterator[str]:
        """Whatever makes a cell less than its heading and label promise."""
        if setting := row["name"].removeprefix(row["label"]).strip():
            yield setting
        for key, form in (("scenario", "{}"), ("tasks", "{:g} tasks"), ("network", "{}")):
            if row.get(key) != self.usual(key) and f"{key}=" not in setting:
                yield form.format(row[key])
        own = [piece for piece in pieces if piece["options"] == row["options"]]
        for status in ("failed", "skipped"):
            if count := sum(p["status"] == status and not p["rows"] for p in own):
                yield f"{count} more {status}"
        if any(piece["status"] == "failed" and piece["rows"] for piece in own):
            yield "a later run failed"


def accuracy_table(comparison: Comparison, *, brief: bool = False) -> TextTable | None:
    """Table 1. In brief, it has no published values."""
    columns = _columns(comparison)
    if brief:
        return _table(columns, _accuracy)
    return _table(_with_whole_cifar(columns), _accuracy, ("accuracy", ["paper", "poster"]))


def memory_table(comparison: Comparison) -> TextTable | None:
    """Table 1's memory costs."""
    table = _table(_columns(comparison), lambda row: [_diverged(row) or text.nbytes(row["nbytes"])])
    if table is None:
        return None
    lines = [replace(one, cells=[*one.cells, MEMORY.get(one.name, "")]) for one in table.lines]
    return replace(table, headings=[*table.headings, "Paper's formula\nfor each task"], lines=lines)


def transfer_table(comparison: Comparison) -> TextTable | None:
    """Tables 2 and 8."""
    return _table(
        _with_whole_cifar(_columns(comparison)),
        lambda row: [_over_seeds(row, "backward_transfer")],
        ("backward_transfer", ["paper"]),
    )


def is_on_the_poster(dataset: str) -> bool:
    return lineup.benchmark_of(dataset) in POSTER["s-fsvi"] and dataset != lineup.WIDE


def poster_table(comparison: Comparison) -> TextTable | None:
    """The S-FSVI poster's rows and columns, with its methods' variants. None without S-FSVI."""
    columns = [column for column in _columns(comparison) if is_on_the_poster(column.dataset)]
    if "s-fsvi" not in _methods(columns).values():
        return None
    variants = [label for label, name in _methods(columns).items() if name in POSTER]
    labels = list(dict.fromkeys([*POSTER, *variants]))
    return _table(columns, _accuracy, ("accuracy", ["poster"]), labels)


def settings_table(comparison: Comparison) -> TextTable | None:
    def cell(row: _Row) -> list[str]:
        published = f" of {row['published_epochs']:g}" * row["shortened"]
        epochs = f"{row['epochs']:g}{published} epoch{'s' * (row['epochs'] > 1 or bool(published))}"
        chosen_by: str = row["chosen_by"]
        return [epochs, *_choice(row), _CHOSEN.get(chosen_by, chosen_by)]

    return _table(_columns(comparison), cell)


def tuning_table(comparison: Comparison) -> TextTable | None:
    def cell(row: _Row) -> list[str]:
        diverged = f", {row['trials_diverged']} diverged" * (row["trials_diverged"] > 0)
        best = "diverged" if math.isnan(row["accuracy"]) else f"{row['accuracy']:.2f}"
        return [best, *_choice(row), f"{row['trials']} tried{diverged}"]

    return _table(_columns(comparison, "tuning"), cell)


def toy_table(study: Study) -> TextTable:
    columns = {
        "Task 1, after task 1": "task1_error_before",
        "Task 1, after task 2": "task1_error",
        "Task 2, after task 2": "task2_error",
    }
    lines = [
        Line(
            row["name"],
            [*(_spread(row, column, 3) for column in columns.values()), str(row["seeds"])],
            lineup.group_of(row["estimator"], row["label"]) == lineup.BOUNDS,
        )
        for row in lineup.in_order(study.scores["toy"]).to_dict("records")
    ]
    return TextTable([*columns, "Seeds"], lines, "RMS error on")


def _columns(comparison: Comparison, experiment: str = "continual") -> list[_Column]:
    columns = []
    for study in comparison.studies:
        rows = study.scores.get(experiment, pd.DataFrame()).to_dict("records")
        pieces = [piece for piece in study.pieces if piece["experiment"] == experiment]
        if rows or pieces:
            columns.append(_Column(study.dataset, rows, pieces, study.score))
    return columns


def _with_whole_cifar(columns: list[_Column]) -> list[_Column]:
    """Published values never share a cell with a subset's. They get a column of their own."""
    names = [column.dataset for column in columns]
    if lineup.CIFAR in names or not any(map(lineup.is_subset, names)):
        return columns
    return [*columns, _Column(lineup.CIFAR, [], [])]


def _methods(columns: list[_Column]) -> dict[str, str]:
    """Each label with its estimator, in the tables' order."""
    found = {(r["estimator"], r["label"]) for c in columns for r in (*c.rows, *c.pieces)}
    return {label: name for name, label in sorted(found, key=lambda m: lineup.method_rank(*m))}


def _table(
    columns: list[_Column],
    cell: _Cell,
    published: tuple[str, Sequence[str]] | None = None,
    labels: list[str] | None = None,
) -> TextTable | None:
    """`published` is a score and its sources. Without `labels`, all methods appear, in groups."""
    if not columns:
        return None
    methods, lines, footnotes = _methods(columns), [], set()
    for label in labels or methods:
        stacks = []
        for column in columns:
            cells = column.cells(label, cell) if column.rows or column.pieces else [[""]]
            own = [row for row in column.rows if row["label"] == label]
            for cell_lines, row in zip(cells, chain(own, repeat({})), strict=False):
                if "†" in cell_lines[0]:
                    footnotes.add(SHORTENED)
                if published and (
                    quoted := quote(*published, label, column.dataset, row.get("tasks"))
                ):
                    cell_lines.append(quoted.text)
                    footnotes.update(quoted.caveats)
            stacks.append(["\n".join([first, *filter(None, rest)]) for first, *rest in cells])
        group = "" if labels else lineup.group_of(methods[label], label)
        for across in zip_longest(*stacks, fillvalue=""):
            lines.append(Line(label, list(across), group == lineup.BOUNDS, group))
    if published and any(lineup.is_subset(column.dataset) for column in columns):
        footnotes.add(_SUBSET)
    by_mark = sorted(footnotes, key=lambda footnote: normalize("NFKC", footnote))
    return TextTable([column.heading for column in columns], lines, "Method", by_mark)


def _accuracy(row: _Row) -> list[str]:
    lines = [_over_seeds(row, "accuracy")]
    if 0 < row["seeds_diverged"] < row["seeds"]:
        lines.append(f"the rest: {row['finished_accuracy']:.2f}")
    return lines


def _over_seeds(row: _Row, score: str) -> str:
    value = _diverged(row) or f"{_spread(row, score, 2)} ({row['seeds']})"
    return text.BLANK if value.startswith(text.BLANK) else value + "†" * row["shortened"]


def _spread(row: _Row, score: str, places: int) -> str:
    values = (row[score], row[f"{score}_std"])
    return " ± ".join(f"{v:z.{places}f}" for v in values if not math.isnan(v)) or text.BLANK


def _diverged(row: _Row) -> str:
    diverged, seeds = row["seeds_diverged"], row["seeds"]
    if diverged == seeds:
        return f"diverged ({seeds})"
    return f"{diverged} of {seeds} diverged" if diverged else ""


def _choice(row: _Row) -> list[str]:
    strength, temperature = (
        "" if math.isnan(row[key]) else f"{symbol} {row[key]:.4g}"
        for symbol, key in (("strength", "strength"), ("T", "temperature"))
    )
    distance = ", ".join(filter(None, [row["penalty_distance"], temperature]))
    return [strength + " (edge)" * row["at_edge"], distance]
