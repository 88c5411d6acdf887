"""Examples for a language model from a file of any format, or from records in memory."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from fsdbench.datasets.readers.arrays import read_named_array, read_npy
from fsdbench.datasets.readers.interface import FOR_TEXT, ReadOptions, listed
from fsdbench.datasets.readers.opening import array_names, format_of, is_guessed, read_text
from fsdbench.datasets.readers.tables.columns import Records
from fsdbench.datasets.readers.tables.json_parquet import is_json, json_values, parquet_columns
from fsdbench.datasets.readers.tables.spreadsheets import sheet_as_csv, sheet_names
from fsdbench.datasets.readers.tensors import as_array, read_tensors
from fsdbench.datasets.readers.texts.columns import first_line, is_header_line, table_records
from fsdbench.datasets.readers.texts.examples import Texts, as_text, examples_of
from fsdbench.estimators import FsdError

_FOR_RECORDS = ("array", "columns", "target")


def read_texts(path: Path, options: ReadOptions, further: Collection[str] = ()) -> Texts:
    """Read a file of examples for a language model. What is ambiguous is an `FsdError`.

    `further` names other columns to keep beside token ids, if the file has them.
    """
    _refuse_other_options("text", options, *_FOR_RECORDS, *FOR_TEXT, "encoding")
    kind = format_of(path)
    if kind == "text":
        return _read_text_file(path, options, further)
    if kind == "spreadsheet":
        return _read_workbook(path, options)
    _refuse_other_options(f"{path}, which is no text file", options, *_FOR_RECORDS)
    columns: dict[str, Any]
    match kind:
        case "parquet":
            columns = _without_nulls(parquet_columns(path))
        case "npy":
            columns = {"input_ids": read_npy(path).tolist()}
        case "npz":
            columns = {name: read_named_array(path, name).tolist() for name in array_names(path)}
        case "tensors":
            found = read_tensors(path)
            named = found if isinstance(found, dict) else {"input_ids": found}
            columns = {name: as_array(path, tensor).tolist() for name, tensor in named.items()}
        case _:
            raise FsdError(
                f"{path} holds an array ({kind}), and the model takes text or token ids."
            )
    return examples_of(_of_columns(path, columns), options, further)


def texts_of(records: Iterable[Any], options: ReadOptions) -> Texts:
    """Examples from strings, records (such as a `Dataset`'s) or lists of messages."""
    _refuse_other_options("data in memory", options, *_FOR_RECORDS)
    if hasattr(records, "iloc") and hasattr(records, "columns"):
        frame: Any = records  # Iterating would give the names of its columns.
        records = frame.astype(object).where(frame.notna(), None).to_dict("records")
    if isinstance(records, str | bytes | Mapping):
        raise FsdError(
            f"The data is one {type(records).__name__}. Pass a list with an item for each example, "
            "or one split of a DatasetDict."
        )
    values = [_without_nulls(record) for record in records]
    return examples_of(_of_values("The data", values, None), options)


def _refuse_other_options(kind: str, options: ReadOptions, *applicable: str) -> None:
    options.refuse(kind, *(one.name for one in fields(options) if one.name not in applicable))


def _read_text_file(path: Path, options: ReadOptions, further: Collection[str]) -> Texts:
    text, encoding = read_text(path, options.encoding)
    text = re.sub(r"(?<![^\r\n])\ufeff", "", text).removesuffix("\x1a")  # Joined files, and DOS's.
    suffixes = {suffix.lower() for suffix in path.suffixes}
    if options.delimiter == "none":
        records = _lines(path, text, options)
    elif not options.delimiter and is_json(path, text):
        options.refuse("JSON", *FOR_TEXT)
        lines, values = json_values(path, text)
        records = _of_values(path, values, lines)
    elif options.delimiter or suffixes & {".csv", ".tsv"}:
        records = table_records(path, text, options, "\t" if ".tsv" in suffixes else ",")
    else:
        records = _lines(path, text, options)
        tabs = {line.strip().count("\t") for line in records.columns["text"]}
        has_columns = len(records.places) > 1 and len(tabs) == 1 and tabs != {0}
        if has_columns or is_header_line(first_line(text, options)):
            raise FsdError(
                f"{path} looks like a table. Name its delimiter, as in --delimiter tab or "
                "--delimiter ',', or pass --delimiter none if each line is one text."
            )
    found = examples_of(records, options, further)
    if options.encoding is None and is_guessed(encoding):
        for number, example in zip(found.numbers, found.examples, strict=True):
            # Western text has its accents among plain letters. Another script has none between.
            if match := re.search(r".{0,20}[^\0-\x7f]{4}.{0,20}", as_text(example)):
                raise FsdError(
                    f"{records.place(number)} is not in UTF-8. If it should read {match[0]!r}, "
                    f"pass --encoding {encoding}. Else name its code page, such as gbk or cp1251."
                )
    return found


def _lines(path: Path, text: str, options: ReadOptions) -> Records:
    if options.header is not None:
        raise FsdError("--header does not apply to plain text. See --skip-rows and --delimiter.")
    lines = list(enumerate(re.split(r"\r\n?|\n", text), 1))[options.skip_rows :]
    filled = {number: line for number, line in lines if line.strip()}
    return Records(path, {"text": list(filled.values())}, list(filled))


def _read_workbook(path: Path, options: ReadOptions) -> Texts:
    """`--array` names a sheet, or else a column of the only one."""
    options.refuse("a spreadsheet", "delimiter", "encoding")
    sheet = options.array if options.array in sheet_names(path) else None
    text = sheet_as_csv(path, sheet, " and, if need be, its column with --columns")
    as_table = replace(options, delimiter=",", array=None if sheet else options.array)
    records = table_records(path, text, as_table, ",")
    if sheet and (options.columns or sheet not in records.columns):
        options = replace(options, array=None)
    return examples_of(replace(records, is_sheet=True), options)


def _without_nulls(value: Any, keep_keys: bool = True) -> Any:
    """Plain lists and dicts. Arrow gives each dict the keys of all the others, as nulls."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        items = ((key, item) for key, item in value.items() if keep_keys or item is not None)
        return {key: _without_nulls(item, keep_keys=False) for key, item in items}
    if isinstance(value, list | tuple):
        return [v if type(v) is int else _without_nulls(v, keep_keys=False) for v in value]
    return value


def _of_columns(path: Path, columns: dict[str, Any]) -> Records:
    columns = {name: cells for name, cells in columns.items() if isinstance(cells, list)}
    if len(counts := set(map(len, columns.values()))) > 1:
        raise FsdError(
            f"In {path}, {listed(list(columns))} differ in their number of rows. "
            "Save only arrays that have a row for each example."
        )
    return Records(path, columns, range(1, max(counts, default=0) + 1), unit="row")


def _of_values(source: Path | str, values: list[Any], lines: list[int] | None) -> Records:
    """Records from JSON's or Python's values. One that is no dict gets its kind's usual name."""
    rows = []
    for value in values:
        if isinstance(value, dict):
            rows.append({str(name): cell for name, cell in value.items()})
        elif isinstance(value, list) and value and all(isinstance(item, int) for item in value):
            rows.append({"input_ids": value})
        elif isinstance(value, list):
            rows.append({"messages": value})
        else:
            rows.append({"text": value})
    return Records.of(source, rows, lines)
