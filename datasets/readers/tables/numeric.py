"""A table of numbers as inputs and labels, as spreadsheets, pandas, NumPy and R save it."""

import re
import unicodedata
from array import array
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fsdbench.datasets.readers.arrays import pick_arrays
from fsdbench.datasets.readers.interface import (
    FOR_COLUMNS,
    FOR_TEXT,
    Array,
    RawData,
    ReadOptions,
    listed,
)
from fsdbench.datasets.readers.tables.cells import find_mark, is_missing, is_number, is_text, parse
from fsdbench.datasets.readers.tables.columns import (
    Columns,
    RecordError,
    Records,
    plain,
    require_characters,
)
from fsdbench.datasets.readers.tables.delimited import (
    SPACE,
    Layout,
    NumberRows,
    Row,
    find_layout,
    first_rows,
)
from fsdbench.datasets.readers.tables.json_parquet import json_values, parquet_table
from fsdbench.estimators import FsdError

_LABEL_NAMES = ("label", "labels", "target", "class")
_NUMBER = int | float | np.number | np.bool_
_UNNAMED = re.compile(r"|unnamed:[\d.]+")
_ID_NAME = re.compile(r"(?i:id|idx|index|row|no\.?|nr\.?|.*[ _.-]id)|.*[a-z](Id|ID)")
_TOTAL = re.compile(r"(grand )?totals?:?|sum(me)?:?|mean:?|average:?", re.I)
_AMOUNT = re.compile(r"(?P<before>[^\d+-]{0,5})[+-]?\W?(?P<number>\d([\d.,' ]*\d)?)\D{0,12}")
_MIN_ROWS_FOR_A_PATTERN, _MAX_USUAL_CLASSES = 5, 20


def read_table(path: Path, text: str, options: ReadOptions) -> RawData:
    """From delimited text. The cells are parsed row by row, and never all held as strings."""
    rows = NumberRows(path, text, options)
    table = _Table(path, find_layout(rows, options), options)
    return table.read(partial(table.fitting, rows), {}, rows.delimiter in (",", SPACE))


def read_json(path: Path, text: str, options: ReadOptions) -> RawData:
    options.refuse("JSON", *FOR_TEXT)
    lines, values = json_values(path, text)
    if len(values) == 1 or not all(isinstance(value, dict | list) for value in values):
        raise FsdError(
            f"{path} is one JSON value, or holds bare ones. Save an object or a list for each "
            "example, in one array or on a line each."
        )
    rows = [
        value if isinstance(value, dict) else {str(n): item for n, item in enumerate(value, 1)}
        for value in values
    ]
    records = Records.of(path, rows, lines)
    raw = _read_records(path, records, options)
    inputs = {name for name in records.columns if plain(name) in raw.columns}
    orders = {tuple(name for name in row if name in inputs) for row in rows}
    if len(orders) > 1 and not options.columns:
        raise FsdError(
            f"The records of {path} differ in the order of their keys. Give one with --columns."
        )
    return raw


def read_parquet(path: Path, options: ReadOptions) -> RawData:
    options.refuse("a Parquet file", *FOR_TEXT, "encoding")
    frame = parquet_table(path).to_pandas()
    # The columns stay pandas' series, so that numbers stay arrays.
    columns = {str(name): cells.reset_index(drop=True) for name, cells in frame.items()}
    raw = _read_records(path, Records(path, columns, range(1, len(frame) + 1)), options)
    raw.notes += [f"Did not use pandas' index {name!r}." for name in frame.index.names if name]
    return raw


def _read_records(path: Path, records: Records, options: ReadOptions) -> RawData:
    """As named arrays if a column holds lists, and otherwise as a table."""
    if not records.places or not records.columns:
        raise FsdError(f"There are no examples in {path}.")
    has_lists = any(isinstance(cells[0], list | np.ndarray) for cells in records.columns.values())
    if options.array is not None or (has_lists and not (options.columns or options.drop)):
        options.refuse("a file whose inputs are lists", *FOR_COLUMNS)
        raw = pick_arrays(path, list(records.columns), partial(_column_as_array, records), options)
        if raw.labels is not None and raw.labels.dtype.kind == "U" and raw.labels.ndim == 1:
            _require_one_spelling(path, zip(records.places, raw.labels.tolist(), strict=True))
        return raw
    return _records_as_table(path, records, options)


def _records_as_table(path: Path, records: Records, options: ReadOptions) -> RawData:
    """Columns of finite numbers are taken as they are. Any other is read as a CSV's would be."""
    names, columns = list(records.columns), list(records.columns.values())
    arrays = {
        c: _stacked(cells) for c, cells in enumerate(columns) if isinstance(cells[0], _NUMBER)
    }
    stored = {c: a for c, a in arrays.items() if a.dtype.kind in "biuf" and np.isfinite(a).all()}
    blank = [""] * len(records.places)
    texts = [blank if c in stored else _as_text(cells) for c, cells in enumerate(columns)]

    def rows() -> Iterator[Row]:
        for number, cells in enumerate(zip(*texts, strict=True)):
            try:
                require_characters("".join(cells))
            except RecordError as error:
                raise records.error(number, error) from error
            yield Row(records.places[number], list(cells))

    sample = first_rows(map(Row, records.places, map(_as_text, zip(*columns, strict=True))))
    table = _Table(path, Layout(names, len(names), sample, []), options)
    return table.read(rows, stored, usually_points=True)


def _as_text(values: Iterable[object]) -> list[str]:
    return ["" if value is None else str(value).strip() for value in values]


def _column_as_array(records: Records, name: str) -> Array:
    rows: list[Array] = []
    for number, cell in enumerate(records.columns[name]):
        place, row = records.place(number), _stacked(cell)
        kinds = {one.dtype.kind == "U" for one in (row, *rows[:1])}
        if row.dtype.kind not in "biufU" or len(kinds) > 1:
            raise FsdError(f"{place}: {name!r} is missing, or is not like the others.")
        if rows and row.shape != rows[0].shape:
            raise FsdError(
                f"{place}: {name!r} has shape {row.shape}, but the first "
                f"example has {rows[0].shape}. Pad or cut all to one shape."
            )
        rows.append(row)
    return np.stack(rows)


def _stacked(value: Any) -> Array:
    """Arrow gives nested lists as arrays of arrays. Ragged ones become an array of one object."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = [_stacked(item) for item in value]
    try:
        return np.asarray(value)
    except ValueError:
        return np.empty((), object)


class _Table:
    """Which columns are the inputs and which is the target, and the checks of what they hold."""

    def __init__(self, path: Path, layout: Layout, options: ReadOptions) -> None:
        self.path, self.layout, self.options = path, layout, options
        self.columns = columns = Columns(path, layout.names, layout.width)
        self.target = columns.target(options)
        chosen = columns.find_all("--columns", options.columns)
        self.kept = kept = {*columns.find_all("--keep", options.keep), *chosen}
        self.dropped = dropped = set(columns.find_all("--drop", options.drop))
        if twice := [c for c in kept | dropped if c == self.target or c in kept & dropped]:
            raise columns.error(min(twice), "can be only one of the target, an input and dropped.")
        others = [c for c in range(layout.width) if c != self.target and c not in dropped]
        unchecked = [] if chosen else [c for c in others if c not in kept]
        self.empty, self.index = self._unnamed_columns(unchecked)
        self.inputs = chosen or [c for c in others if c not in self.empty and c not in self.index]
        if not self.inputs:
            raise FsdError(f"{path} has no columns left for the inputs.")
        for column in unchecked:
            if options.target is None and columns.plain_name(column) in _LABEL_NAMES:
                advice = "Name it with --target, or pass --target none if it is an input."
                raise columns.error(column, f"looks like the labels. {advice}")
        self.comments: list[Row] = []

    def fitting(self, rows: NumberRows) -> Iterator[Row]:
        """The rows of data, which must fit the columns. The comments among them are set aside."""
        self.comments, width = [], self.layout.width
        for row in rows:
            if row.is_comment:
                self.comments.append(row)
            elif row.line < self.layout.sample[0].line:
                continue
            elif len(row.cells) < width or row.filled > width or any(row.at(self.empty)):
                raise FsdError(
                    f"{self.path}, line {row.line} has {len(row.cells)} cells, which do not fit "
                    f"the table's {width} columns: {listed(row.cells)}. Correct or delete the "
                    "line, or see --delimiter and --skip-rows."
                )
            else:
                yield row

    def read(
        self, rows: Callable[[], Iterable[Row]], stored: dict[int, Array], usually_points: bool
    ) -> RawData:
        """`stored` has the columns that are numbers already. The others are parsed from `rows`."""
        spelled = [column for column in self.inputs if column not in stored]
        target = [] if self.target is None or self.target in stored else [self.target]
        mark = self.options.decimal or find_mark(
            self.path,
            lambda: ((row.line, row.at(spelled + target)) for row in rows()),
            usually_points,
        )
        values, lines, targets = array("d"), [], []
        for row in rows():
            if (numbers := parse(row.at(spelled), mark)) is None:
                column = next(c for c in spelled if not is_number(row.cells[c], mark))
                raise self._bad_cell(row.line, column, row.cells[column], mark)
            values.extend(numbers)
            lines.append(row.line)
            targets += row.at(target)
        inputs = np.frombuffer(values).reshape(len(lines), len(spelled))
        if stored:
            found = stored | dict(zip(spelled, inputs.T, strict=True))
            inputs = np.stack([found[column] for column in self.inputs], 1, dtype=np.float64)
        self._refuse_total_and_ids(inputs, last=row)
        self._refuse_examples_in_comments(mark)
        labels = None
        if self.target in stored:
            labels = stored[self.target].astype(np.float64)
        elif self.target is not None:
            labels = self._labels(self.target, dict(zip(lines, targets, strict=True)), mark)
        names = list(map(self.columns.plain_name, self.inputs)) if self.layout.names else []
        return RawData("table", inputs, labels, notes=self._notes(mark), columns=names)

    def _unnamed_columns(self, unchecked: list[int]) -> tuple[list[int], list[int]]:
        """The empty ones, and the index that pandas and R write before the first named one."""
        empty, index, leading = [], [], self.layout.names is not None
        for column in range(self.layout.width):
            name = self.columns.plain_name(column)
            unnamed = bool(_UNNAMED.fullmatch(name)) or (leading and name == "#")
            leading &= unnamed
            if not unnamed or column not in unchecked:
                continue
            cells = [cell for row in self.layout.sample for cell in row.at([column])]
            numbers = filter(is_number, cells)
            if not any(cells):
                empty.append(column)
            elif leading and all(re.fullmatch(r"\d+([.,]0*)?", cell) for cell in numbers):
                index.append(column)
            elif self.layout.names:
                raise self._drop_or_keep(column, "has no name, so it may be an index")
        return empty, index

    def _refuse_total_and_ids(self, inputs: Array, last: Row) -> None:
        above = {cell for row in self.layout.sample if row.line < last.line for cell in row.cells}
        if _ends_in_sum(inputs) or any(_TOTAL.fullmatch(c) and c not in above for c in last.cells):
            raise FsdError(
                f"{self.path}, line {last.line} looks like a total, not an example. Delete it."
            )
        for column, values in zip(self.inputs, inputs.T, strict=True):
            name = self.layout.names[column] if self.layout.names else ""
            if column not in self.kept and len(self.inputs) > 1 and _is_id(name, values):
                raise self._drop_or_keep(column, "looks like row numbers or IDs")

    def _refuse_examples_in_comments(self, mark: str) -> None:
        for row in self.comments:
            if len(row.cells) == self.layout.width and parse(row.at(self.inputs), mark):
                raise FsdError(
                    f"{self.path}, line {row.line} could be a comment or an example. Delete the "
                    "line, or the '# ' at its start."
                )

    def _labels(self, target: int, by_line: dict[int, str], mark: str) -> Array:
        """Numbers, or class names if most cells are text."""
        cells = list(by_line.values())
        numeric = 2 * sum(map(is_number, cells)) >= len(cells)
        for line, cell in by_line.items():
            if numeric and is_text(cell):
                fault = f"line {line}: {cell[:40]!r} is text, but most targets are numbers"
                raise FsdError(f"{self.path}, {fault}. Write all of them one way.")
            if is_missing(cell) or (numeric and not is_number(cell, mark)):
                raise self._bad_cell(line, target, cell, mark)
        if numeric:
            return np.array(parse(cells, mark))
        names = [unicodedata.normalize("NFKC", cell) for cell in cells]
        _require_one_spelling(self.path, zip(by_line, names, strict=True))
        if _are_amounts(names):
            raise self.columns.error(
                target,
                f"holds amounts such as {names[0][:40]!r}. Write them as plain numbers, without a "
                "unit, or as words if they are classes.",
            )
        return np.array(names)

    def _notes(self, mark: str) -> list[str]:
        names, title, notes = self.layout.names, self.columns.title, list(self.layout.notes)
        if self.comments:
            count, first = len(self.comments), self.comments[0].line
            notes.append(f"Skipped comments ('# '): {count:,}, from line {first}.")
        if mark == ",":
            notes.append("Read commas as decimal marks.")
        notes += [f"Dropped {title(column)}, an unnamed index." for column in self.index]
        if self.dropped:
            notes.append(f"Dropped {', '.join(map(title, sorted(self.dropped)))}.")
        which = f": {listed([names[column] for column in self.inputs])}" if names else ""
        notes.append(f"Took {len(self.inputs)} columns as inputs{which}.")
        if self.target is not None:
            notes.append(f"Took {title(self.target)} of {self.layout.width} as the target.")
        elif self.options.labels is None:
            notes.append("There are no labels (--target).")
        return notes

    def _bad_cell(self, line: int, column: int, cell: str, mark: str) -> FsdError:
        fault = f"{cell[:40]!r} is not a finite number" if cell else "the cell is empty"
        if is_number(cell):
            fault = f"{cell!r} is no number, since the decimal mark (--decimal) is {mark!r}"
        return FsdError(
            f"{self.path}, line {line}, {self.columns.title(column)}: {fault}. Correct it or "
            "delete the line. If the column holds text or is no input, name it with --target or "
            "--drop."
        )

    def _drop_or_keep(self, column: int, doubt: str) -> FsdError:
        name = column + 1 if column else "first"
        advice = f"Pass --drop {name}, or --keep {name} if it is an input."
        return self.columns.error(column, f"{doubt}. {advice}")


def _ends_in_sum(inputs: Array) -> bool:
    above, last = inputs[:-1], inputs[-1]
    many = len(inputs) >= _MIN_ROWS_FOR_A_PATTERN and (above != 0).sum(axis=0).max() > 2
    return bool(many and last.any() and np.allclose(above.sum(0), last, atol=0))


def _is_id(name: str, values: Array) -> bool:
    counts = values.min() in (0, 1) and np.ptp(values) == len(values) - 1
    suspect = bool(_ID_NAME.fullmatch(name) or (counts and len(values) >= _MIN_ROWS_FOR_A_PATTERN))
    return suspect and not (values % 1).any() and len(np.unique(values)) == len(values)


def _require_one_spelling(path: Path, names: Iterable[tuple[int, str]]) -> None:
    """`names` has each example's line and class."""
    spellings: dict[str, str] = {}
    for line, name in names:
        key = unicodedata.normalize("NFKC", name)
        if len(key) > 1:  # Single letters are different classes in upper and lower case.
            key = SPACE.join(key.casefold().rstrip(".").split())
        if spellings.setdefault(key, name) != name:
            raise FsdError(
                f"{path}, line {line}: are {name[:40]!r} and {spellings[key][:40]!r} one "
                "class? Spell them alike, or write class numbers if they are two."
            )


def _are_amounts(cells: list[str]) -> bool:
    """Whether most are numbers with a currency or a unit. `class 1` and `>50K` are not."""
    kinds = set(cells)
    found = [m for m in map(_AMOUNT.fullmatch, kinds) if m and is_number(m["number"])]
    signed = [m for m in found if any(c == "%" or unicodedata.category(c) == "Sc" for c in m[0])]
    measured = [m for m in found if not m["before"] or not m["number"].isdecimal()]
    many = len(kinds) > min(_MAX_USUAL_CLASSES, max(2, len(cells) / 2))
    mostly_signed = len(kinds) > 2 and 2 * len(signed) > len(kinds)
    return mostly_signed or (many and 2 * len(measured) > len(kinds))
