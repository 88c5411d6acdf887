"""Parquet and JSON Lines: a record of named values for each example."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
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

_JSON = re.compile(r'^\s*\{\s*"|\A\s*\[(\s*[\[{]|[-+\d.,eE ]+\] *[\r\n])', re.MULTILINE)


def is_json(text: str) -> bool:
    return bool(_JSON.search(text[: 2**20].removeprefix("\ufeff")))


def read_json_lines(path: Path, text: str, options: ReadOptions) -> RawData:
    options.refuse("JSON Lines", *FOR_TEXT)
    columns, records = json_columns(path, text)
    if len(records) == 1:
        raise FsdError(f"{path} is one JSON value. Save JSON Lines, with an example on each line.")
    raw = _Records(path, columns, list(records)).read(options)
    inputs = {name for name in columns if plain(name) in raw.columns}
    orders = {tuple(name for name in record if name in inputs) for record in records.values()}
    if len(orders) > 1 and not options.columns:
        raise FsdError(
            f"The lines of {path} differ in the order of their keys. Give one with --columns."
        )
    return raw


def json_columns(path: Path, text: str) -> tuple[dict[str, Any], dict[int, dict[str, Any]]]:
    """Also gives the records, by line."""
    records: dict[int, dict[str, Any]] = {}
    for line, content in enumerate(re.split(r"\r\n?|\n", text.replace("\ufeff", "")), 1):
        if content.strip():
            try:
                value = json.loads(content, object_pairs_hook=_without_repeats)
            except (ValueError, RecursionError) as error:
                raise FsdError(
                    f"{path}, line {line} is not valid on its own ({getattr(error, 'msg', error)})."
                    " JSON is read as JSON Lines, which has one example on each line."
                ) from error
            if isinstance(value, list):
                value = {str(place): item for place, item in enumerate(value, 1)}
            if not isinstance(value, dict):
                raise FsdError(f"{path}, line {line} is neither an object nor a list.")
            records[line] = value
    names = dict.fromkeys(name for record in records.values() for name in record)
    return {name: [record.get(name) for record in records.values()] for name in names}, records


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("it has a key twice")
    return record


def read_parquet(path: Path, options: ReadOptions) -> RawData:
    options.refuse("a Parquet file", *FOR_TEXT, "encoding")
    columns, index = parquet_columns(path)
    raw = _Records(path, columns, list(range(1, len(index) + 1))).read(options)
    raw.notes += [f"Did not use pandas' index {name!r}." for name in index.names if name]
    return raw


def parquet_columns(path: Path) -> tuple[dict[str, Any], Any]:
    """Also gives pandas' index."""
    import pyarrow.parquet

    with opened(path) as stream:
        try:
            file = pyarrow.parquet.ParquetFile(stream, page_checksum_verification=True)
            require_room(path, (file.metadata.num_rows, file.metadata.num_columns), 8)
            frame = file.read(use_threads=False).to_pandas()
        except pyarrow.ArrowException as error:
            raise FsdError(f"{path} is truncated or damaged ({error}).") from error
    columns = {str(name): values.tolist() for name, values in frame.items()}
    if len(columns) < frame.shape[1]:
        raise FsdError(f"{path} has two columns of one name.")
    return columns, frame.index


class _Record(Row):
    is_comment = False


@dataclass(frozen=True)
class _Records:
    path: Path
    columns: dict[str, Any]
    lines: list[int]

    def read(self, options: ReadOptions) -> RawData:
        """As named arrays if a column holds lists, and otherwise as a table."""
        if not self.lines or not self.columns:
            raise FsdError(f"There are no examples in {self.path}.")
        lists = [name for name, cells in self.columns.items() if _is_list(cells[0])]
        if options.array is not None or (lists and not (options.columns or options.drop)):
            options.refuse("a file whose inputs are lists", *FOR_COLUMNS)
            return pick_arrays(self.path, list(self.columns), self._array, options)
        layout = Layout(list(self.columns), len(self.columns), first_rows(self), [])
        return read_rows(self.path, self, layout, options, usually_points=True)

    def __iter__(self) -> Iterator[Row]:
        for line, *values in zip(self.lines, *self.columns.values(), strict=True):
            cells = ["" if value is None else str(value).strip() for value in values]
            if not any(cells):
                raise FsdError(f"{self.path}, line {line} has no values. Delete it.")
            yield _Record(line, cells)

    def _array(self, name: str) -> Array:
        rows: list[Array] = []
        for line, cell in zip(self.lines, self.columns[name], strict=True):
            row = _stacked(cell)
            kinds = {one.dtype.kind == "U" for one in (row, *rows[:1])}
            if row.dtype.kind not in "biufU" or len(kinds) > 1:
                raise FsdError(
                    f"{self.path}, line {line}: {name!r} is missing, or is not like the others."
                )
            if rows and row.shape != rows[0].shape:
                raise FsdError(
                    f"{self.path}, line {line}: {name!r} has shape {row.shape}, but the first "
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
