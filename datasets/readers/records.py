"""Parquet, JSON and JSON Lines: a record of named values for each example."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from fsdbench.datasets.readers.limits import require_room
from fsdbench.datasets.readers.named_arrays import pick_arrays
from fsdbench.datasets.readers.reading import FOR_COLUMNS, FOR_TEXT, Array, RawData, ReadOptions
from fsdbench.datasets.readers.streams import opened
from fsdbench.datasets.readers.table_columns import plain
from fsdbench.datasets.readers.table_layout import Layout
from fsdbench.datasets.readers.table_text import Row, first_rows
from fsdbench.datasets.readers.tables import read_rows
from fsdbench.estimators import FsdError

_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_OPENING = re.compile(r'\s*(\{\s*"|\[\s*["{\[])')
_SURROGATE = re.compile("[\ud800-\udfff]")


class RecordError(Exception):
    """What is wrong with one record. `Records.error` adds where that record is."""

    def __init__(self, fault: str, remedy: str = "Correct or delete it") -> None:
        super().__init__(f"{fault}. {remedy}.")


@dataclass(frozen=True)
class Records:
    source: Path | str
    columns: dict[str, list[Any]]
    """A record that lacks a name has None there."""
    places: Sequence[int]
    """Each record's line, or whatever else `unit` says."""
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


def is_json(path: Path, text: str) -> bool:
    """By its name, by most of its lines, or by a first value that runs over several lines."""
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]} - {".gz", ".bz2", ".xz"}
    if suffixes and suffixes <= {".json", ".jsonl", ".ndjson"}:
        return True
    start = _skip_space(text, 0)
    if suffixes & {".csv", ".tsv"} and not text.startswith(("{", "["), start):
        return False
    lines = [match[0] for match in islice(re.finditer(r"[^\s\ufeff][^\r\n]*", text), 200)]
    if 2 * sum(map(_is_json_line, lines)) > len(lines):
        return True
    if not _OPENING.match(text, start):
        return False
    try:
        end = json.JSONDecoder().raw_decode(text, start)[1]
    except json.JSONDecodeError as error:
        return len(lines) == 1 or len(text[start : error.pos].strip().splitlines()) > 1
    except (ValueError, RecursionError):
        return True
    rest = _skip_space(text, end)
    return rest == len(text) or bool(_OPENING.match(text, rest) and "\n" in text[start:rest])


def _is_json_line(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict | list)
    except (ValueError, RecursionError):
        return False


def json_values(path: Path, text: str) -> tuple[list[int], list[Any]]:
    """The items of the file's one array, or else its values; and first, the line of each."""
    text = re.sub(r"\r\n?", "\n", text)
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)

    def values_from(start: int, separator: str) -> Iterator[tuple[int, Any]]:
        line, counted = 1, 0
        while (start := _skip_space(text, start)) < len(text):
            if separator and text[start] == "]":
                return
            line, counted = line + text.count("\n", counted, start), start
            try:
                value, end = decoder.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                # In JSON Lines, a line that was cut short is only noticed on the next one.
                is_first = not text[:start].strip()
                where = getattr(error, "lineno", line) if is_first and text[start] == "[" else line
                raise FsdError(
                    f"{path}, line {where} is not valid JSON ({getattr(error, 'msg', error)}). "
                    "Correct or delete it. If the file is plain text, pass --delimiter none."
                ) from error
            yield line, value
            start = _skip_space(text, end)
            start += len(separator) if text.startswith(separator, start) else 0

    found = list(values_from(0, ""))
    if len(found) == 1 and isinstance(found[0][1], list):
        found.clear()
        found = list(values_from(text.index("[") + 1, ","))
    return [line for line, _ in found], [value for _, value in found]


def _skip_space(text: str, start: int) -> int:
    match = _SPACE.match(text, start)
    return match.end() if match else start


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("it has a key twice")
    return record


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
    raw = _Numbers(path, records).read(options)
    inputs = {name for name in records.columns if plain(name) in raw.columns}
    orders = {tuple(name for name in row if name in inputs) for row in rows}
    if len(orders) > 1 and not options.columns:
        raise FsdError(
            f"The records of {path} differ in the order of their keys. Give one with --columns."
        )
    return raw


def read_parquet(path: Path, options: ReadOptions) -> RawData:
    options.refuse("a Parquet file", *FOR_TEXT, "encoding")
    frame = _parquet_table(path).to_pandas()
    columns = {str(name): values.tolist() for name, values in frame.items()}
    raw = _Numbers(path, Records(path, columns, range(1, len(frame) + 1))).read(options)
    raw.notes += [f"Did not use pandas' index {name!r}." for name in frame.index.names if name]
    return raw


def parquet_columns(path: Path) -> dict[str, list[Any]]:
    """As Python's lists and dicts, and without pandas' unnamed index."""
    table = _parquet_table(path)
    columns = {}
    for column in table.schema:
        if not column.name.startswith("__index_level_"):
            cells = table[column.name].to_pylist()
            try:
                has_json = "arrow.json" in str(column.type)
                columns[column.name] = (
                    [_decoded(c, column.type) for c in cells] if has_json else cells
                )
            except ValueError as error:
                raise FsdError(f"{path} has damaged JSON in {column.name!r} ({error}).") from error
    return columns


def _decoded(value: Any, kind: Any) -> Any:
    """Arrow leaves values of its JSON type as text, at any depth."""
    if value is not None and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict):
        return {key: _decoded(item, kind.field(key).type) for key, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(item, kind.value_type) for item in value]
    return value


def _parquet_table(path: Path) -> Any:
    import pyarrow.parquet

    with opened(path) as stream:
        try:
            file = pyarrow.parquet.ParquetFile(stream, page_checksum_verification=True)
            require_room(path, (file.metadata.num_rows, file.metadata.num_columns), 8)
            table = file.read(use_threads=False)
        except pyarrow.ArrowException as error:
            raise FsdError(f"{path} is truncated or damaged ({error}).") from error
    if len(set(table.column_names)) < table.num_columns:
        raise FsdError(f"{path} has two columns of one name. Rename one.")
    return table


class _Record(Row):
    is_comment = False


@dataclass(frozen=True)
class _Numbers:
    """Records of numbers."""

    path: Path
    records: Records

    def read(self, options: ReadOptions) -> RawData:
        """As named arrays if a column holds lists, and otherwise as a table."""
        if not self.records.places or not self.records.columns:
            raise FsdError(f"There are no examples in {self.path}.")
        lists = [name for name, cells in self.records.columns.items() if _is_list(cells[0])]
        if options.array is not None or (lists and not (options.columns or options.drop)):
            options.refuse("a file whose inputs are lists", *FOR_COLUMNS)
            return pick_arrays(self.path, list(self.records.columns), self._array, options)
        layout = Layout(list(self.records.columns), len(self.records.columns), first_rows(self), [])
        return read_rows(self.path, self, layout, options, usually_points=True)

    def __iter__(self) -> Iterator[Row]:
        for number, values in enumerate(zip(*self.records.columns.values(), strict=True)):
            cells = ["" if value is None else str(value).strip() for value in values]
            if not any(cells):
                raise FsdError(f"{self.records.place(number)} has no values. Delete it.")
            try:
                require_characters("".join(cells))
            except RecordError as error:
                raise self.records.error(number, error) from error
            yield _Record(self.records.places[number], cells)

    def _array(self, name: str) -> Array:
        rows: list[Array] = []
        for number, cell in enumerate(self.records.columns[name]):
            place = self.records.place(number)
            row = _stacked(cell)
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


def _is_list(value: object) -> bool:
    return isinstance(value, list | np.ndarray)


def _stacked(value: Any) -> Array:
    """Arrow gives nested lists as arrays of arrays. Ragged ones become an array of one object."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = [_stacked(item) for item in value]
    try:
        return np.asarray(value)
    except ValueError:
        return np.empty((), object)
