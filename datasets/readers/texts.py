"""Data for a language model: texts, or token ids with their mask and labels."""

import csv
import io
import re
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from fsdbench.datasets.readers.arrays import read_named_array
from fsdbench.datasets.readers.formats import first_bytes
from fsdbench.datasets.readers.reading import ReadOptions, listed
from fsdbench.datasets.readers.records import is_json, json_columns, parquet_columns
from fsdbench.datasets.readers.streams import opened, read_text
from fsdbench.datasets.readers.tensors import as_array, is_safetensors, read_tensors
from fsdbench.estimators import FsdError

_TEXT_NAMES = ("text", "sentence", "content")
_TOKEN_NAMES = ("input_ids", "attention_mask", "token_type_ids", "labels")


@dataclass(frozen=True)
class Texts:
    """Just one of the first two has entries."""

    texts: list[str] = field(default_factory=list)
    tokens: dict[str, list[Any]] = field(default_factory=dict)
    """Columns such as `input_ids`, with a row for each example."""
    notes: list[str] = field(default_factory=list)


def read_texts(path: Path, options: ReadOptions) -> Texts:
    """Plain text has an example on each line that is not empty. `options.array` names a column."""
    columns, notes = _columns(path, options)
    if options.array is None and "input_ids" in columns:
        tokens = {name: _lists(columns[name]) for name in _TOKEN_NAMES if name in columns}
        if len({len(rows) for rows in tokens.values()}) > 1:
            raise FsdError(f"In {path}, {listed(list(tokens))} differ in their number of rows.")
        for number, row in enumerate(tokens["input_ids"], 1):
            if not (isinstance(row, list) and row and all(type(one) is int for one in row)):
                raise FsdError(f"{path}: example {number} has no list of whole numbers as its ids.")
        return Texts(tokens=tokens, notes=[*notes, f"Took {listed(list(tokens))}."])
    name = options.array or _text_column(path, columns)
    if name not in columns:
        raise FsdError(f"{path}: {FsdError.unknown('column', name, columns)}")
    for number, text in enumerate(columns[name], 1):
        if not isinstance(text, str):
            raise FsdError(f"{path}: example {number} has no text in {name!r}.")
    texts = [text for text in columns[name] if text.strip()]
    if not texts:
        raise FsdError(f"{path} has no text.")
    return Texts(texts, notes=notes + [f"Took the texts in {name!r}."] * (len(columns) > 1))


def _columns(path: Path, options: ReadOptions) -> tuple[dict[str, Any], list[str]]:
    start = first_bytes(path)
    if start.startswith(b"PAR1"):
        return parquet_columns(path)[0], []
    if start.startswith(b"PK"):
        with opened(path) as stream, zipfile.ZipFile(stream) as archive:
            names = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
        if names:
            return {name: read_named_array(path, name).tolist() for name in names}, []
    if start.startswith(b"PK") or is_safetensors(start):
        found = read_tensors(path)
        named = found if isinstance(found, dict) else {"input_ids": found}
        return {name: as_array(path, tensor).tolist() for name, tensor in named.items()}, []
    text, encoding = read_text(path, options.encoding)
    notes = [f"Read the text as {encoding} (--encoding)."] * (encoding != "utf-8")
    text = text.removeprefix("\ufeff")
    if path.suffix.lower() != ".txt" and is_json(text):
        return json_columns(path, text)[0], notes
    if delimiter := options.delimiter or {".csv": ",", ".tsv": "\t"}.get(path.suffix.lower()):
        return _table(path, text, delimiter.replace("tab", "\t"), options, notes), notes
    return {"text": re.split(r"\r\n?|\n", text)}, notes


def _table(
    path: Path, text: str, delimiter: str, options: ReadOptions, notes: list[str]
) -> dict[str, Any]:
    """Texts between tabs are seldom quoted, and often begin with a quotation mark."""
    quoting: Any = csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
    try:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, quoting=quoting)
        rows = [row for row in reader if any(row)]
    except (csv.Error, TypeError) as error:
        raise FsdError(f"Cannot read {path} as a table: {error}.") from error
    if len({len(row) for row in rows}) != 1:
        raise FsdError(f"The rows of {path} differ in their number of cells. See --delimiter.")
    names = [cell.strip() for cell in rows[0]]
    is_named = options.array in names or any(name.lower() in _TEXT_NAMES for name in names)
    if is_named if options.header is None else options.header:
        return dict(zip(names, map(list, zip(*rows[1:], strict=True)), strict=False))
    notes.append("The table has no header (--header).")
    return {str(place): list(cells) for place, cells in enumerate(zip(*rows, strict=True), 1)}


def _text_column(path: Path, columns: dict[str, Any]) -> str:
    """The one with a usual name, or else the only one whose cells have several words."""
    texts = {n: cells for n, cells in columns.items() if len(cells) and isinstance(cells[0], str)}
    wordy = [n for n, cells in texts.items() if fmean(len(str(c).split()) for c in cells) > 2]
    found = [name for name in columns if name.lower() in _TEXT_NAMES] or wordy or list(texts)
    if len(found) != 1:
        raise FsdError(
            f"{path} has {listed(list(columns))}. Name the texts with --array, or save token ids "
            "as input_ids."
        )
    return found[0]


def _lists(rows: Any) -> list[Any]:
    return [row.tolist() if hasattr(row, "tolist") else row for row in rows]
