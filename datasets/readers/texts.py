"""Data for a language model: texts, or token ids with their mask and labels."""

import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from statistics import fmean
from typing import Any

from fsdbench.datasets.readers.arrays import read_named_array, read_npy
from fsdbench.datasets.readers.detection import array_names, format_of
from fsdbench.datasets.readers.reading import FOR_TEXT, NO_TARGET, ReadOptions, listed
from fsdbench.datasets.readers.records import is_json, json_columns, parquet_columns
from fsdbench.datasets.readers.spreadsheets import sheet_as_csv
from fsdbench.datasets.readers.streams import read_text
from fsdbench.datasets.readers.tensors import as_array, read_tensors
from fsdbench.datasets.readers.text_tables import TEXT_NAMES, text_columns
from fsdbench.estimators import FsdError

_TOKEN_NAMES = ("input_ids", "attention_mask", "token_type_ids", "labels")
_APPLICABLE = {"array", "target", "encoding", *FOR_TEXT}


@dataclass(frozen=True)
class Texts:
    """Just one of the first two has entries."""

    texts: list[str] = field(default_factory=list)
    tokens: dict[str, list[Any]] = field(default_factory=dict)
    """Columns such as `input_ids`, with a row for each example."""
    classes: list[Any] | None = None
    """The cells of the column that `--target` names."""
    notes: list[str] = field(default_factory=list)


def read_texts(path: Path, options: ReadOptions) -> Texts:
    """Plain text has an example on each line that is not empty. `options.array` names a column."""
    options.refuse("text", *(f.name for f in fields(options) if f.name not in _APPLICABLE))
    columns, notes = _columns(path, options)
    classes = None
    if options.target is not None and options.target != NO_TARGET:
        target = list(columns)[-1] if options.target == "last" else options.target
        classes = _lists(_column(path, columns, target))
        del columns[target]
    if options.array is None and "input_ids" in columns:
        tokens = _tokens(path, columns)
        return Texts([], tokens, classes, [*notes, f"Took {listed(list(tokens))}."])
    name = options.array or _text_column(path, columns)
    cells = _column(path, columns, name)
    for number, text in enumerate(cells, 1):
        if not isinstance(text, str):
            raise FsdError(f"{path}: example {number} has no text in {name!r}.")
    if not (rows := [row for row, text in enumerate(cells) if text.strip()]):
        raise FsdError(f"{path} has no text.")
    notes += [f"Took the texts in {name!r}."] * (len(columns) > 1)
    return Texts([cells[row] for row in rows], {}, classes and [classes[r] for r in rows], notes)


def _column(path: Path, columns: dict[str, Any], name: str) -> Any:
    if name not in columns:
        raise FsdError(f"{path}: {FsdError.unknown('column', name, columns)}")
    return columns[name]


def _tokens(path: Path, columns: dict[str, Any]) -> dict[str, list[Any]]:
    tokens = {name: _lists(columns[name]) for name in _TOKEN_NAMES if name in columns}
    if len({len(rows) for rows in tokens.values()}) > 1:
        raise FsdError(f"In {path}, {listed(list(tokens))} differ in their number of rows.")
    for number, (ids, *others) in enumerate(zip(*tokens.values(), strict=True), 1):
        if not (isinstance(ids, list) and ids and all(type(one) is int for one in ids)):
            raise FsdError(f"{path}: example {number} has no list of whole numbers as its ids.")
        for name, row in zip(list(tokens)[1:], others, strict=True):
            if name != "labels" and not (isinstance(row, list) and len(row) == len(ids)):
                raise FsdError(f"{path}: example {number} has no {name} as long as its ids.")
    return tokens


def _columns(path: Path, options: ReadOptions) -> tuple[dict[str, Any], list[str]]:
    match kind := format_of(path):
        case "text":
            return _columns_of_text(path, options)
        case "spreadsheet":
            return text_columns(path, sheet_as_csv(path, None), options, ",")
        case "parquet":
            return parquet_columns(path)[0], []
        case "npy":
            return {"input_ids": read_npy(path).tolist()}, []
        case "npz":
            return {name: read_named_array(path, name).tolist() for name in array_names(path)}, []
        case "tensors":
            found = read_tensors(path)
            named = found if isinstance(found, dict) else {"input_ids": found}
            return {name: as_array(path, tensor).tolist() for name, tensor in named.items()}, []
    raise FsdError(f"{path} holds an array ({kind}), and the model takes text or token ids.")


def _columns_of_text(path: Path, options: ReadOptions) -> tuple[dict[str, Any], list[str]]:
    """Any text can be prose, so here the file's name has a say."""
    text, encoding = read_text(path, options.encoding)
    notes = [f"Read the text as {encoding} (--encoding)."] * (encoding != "utf-8")
    text, suffixes = text.replace("\ufeff", ""), {suffix.lower() for suffix in path.suffixes}
    if ".txt" not in suffixes and is_json(text):
        return json_columns(path, text)[0], notes
    if options.delimiter or suffixes & {".csv", ".tsv"}:
        columns, more = text_columns(path, text, options, "\t" if ".tsv" in suffixes else ",")
        return columns, notes + more
    options.refuse("plain text", "header")
    return {"text": re.split(r"\r\n?|\n", text)[options.skip_rows :]}, notes


def _text_column(path: Path, columns: dict[str, Any]) -> str:
    """The one with a usual name, or else the only one whose cells have several words."""
    texts = {n: cells for n, cells in columns.items() if len(cells) and isinstance(cells[0], str)}
    wordy = [n for n, cells in texts.items() if fmean(len(str(c).split()) for c in cells) > 2]
    found = [name for name in columns if name.lower() in TEXT_NAMES] or wordy or list(texts)
    if len(found) != 1:
        raise FsdError(
            f"{path} has {listed(list(columns))}. Name the texts with --array, or save token ids "
            "as input_ids."
        )
    return found[0]


def _lists(rows: Any) -> list[Any]:
    return [row.tolist() if hasattr(row, "tolist") else row for row in rows]
