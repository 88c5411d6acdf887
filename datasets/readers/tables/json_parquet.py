"""The values in JSON, JSON Lines and Parquet files."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from fsdbench.datasets.readers.opening import damaged, opened, require_room
from fsdbench.estimators import FsdError

_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_OPENING = re.compile(r'\s*(\{\s*"|\[\s*["{\[])')


def is_json(path: Path, text: str) -> bool:
    """Judged by the name, by most of the lines, or by a first value that spans several lines."""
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
    """The values' line numbers, and the values. A file that is one array gives its items."""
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
            if text.startswith(separator, start):
                start += len(separator)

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


def parquet_columns(path: Path) -> dict[str, list[Any]]:
    """Each column's cells as Python's lists and dicts. pandas' unnamed index is left out."""
    table = parquet_table(path)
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


def parquet_table(path: Path) -> Any:
    import pyarrow.parquet

    with opened(path) as stream:
        try:
            file = pyarrow.parquet.ParquetFile(stream, page_checksum_verification=True)
            require_room(path, (file.metadata.num_rows, file.metadata.num_columns), 8)
            table = file.read(use_threads=False)
        except pyarrow.ArrowException as error:
            raise damaged(path, error) from error
    if len(set(table.column_names)) < table.num_columns:
        raise FsdError(f"{path} has two columns of one name. Rename one.")
    return table
