"""Reading a result folder: `run.json` and the raw tables, checked."""

import csv
import io
import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.reports.folder.labels import relabelled
from fsdbench.reports.folder.ownership import REPORT_RECORD
from fsdbench.reports.folder.schema import (
    COMMON,
    STUDY,
    Manifest,
    RawTable,
    Version,
    declared_tables,
)

FORMAT_VERSION = 1

PIECE = [*STUDY, "estimator", "label", "options", "seed"]

_REBUILD = (
    "repeat the `fsdbench run` commands that filled the folder, with the same --out. The tables "
    "keep their rows, and jobs that are in its .cache are not run again."
)
_KINDS = {int: "a whole number", float: "a finite number", bool: "True or False", str: "text"}
_Model = TypeVar("_Model", bound=BaseModel)


def piece_key(row: Mapping[str, Any]) -> tuple[Any, ...]:
    return tuple(row[column] for column in PIECE)


def table_path(folder: Path, name: str) -> Path:
    return folder / "tables" / f"{name}.csv"


def read_manifest(folder: Path) -> dict[str, Any]:
    """`run.json`, checked, and with any keys that the schema does not have."""
    path = folder / "run.json"
    if not path.is_file():
        if has_results(folder):
            raise FsdError(f"{folder} has results but no run.json. To rebuild it, {_REBUILD}")
        raise FsdError(f"{folder} is not a result folder: it has no run.json.")
    damaged = f"{path} is damaged"
    try:
        if (version := read_json(path, Version, damaged).format_version) <= FORMAT_VERSION:
            manifest = read_json(path, Manifest, damaged)
            if lacking := {piece.run for piece in manifest.pieces} - manifest.runs.keys():
                raise FsdError(f"{damaged}: it lacks the run {min(lacking)!r}.")
            content = dict(json.loads(path.read_bytes()))
            return content | {"pieces": list(map(relabelled, content["pieces"]))}
    except FsdError as error:
        advice = f"To rebuild it, rename or delete it, and {_REBUILD}"
        raise FsdError(f"{str(error).removesuffix('.')}. {advice}") from error
    raise FsdError(
        f"{path} has format version {version}, and this fsdbench reads up to version "
        f"{FORMAT_VERSION}. Upgrade fsdbench."
    )


def has_results(folder: Path) -> bool:
    """Whether it has a raw table or a report of ours, with or without `run.json`."""
    paths = [folder / REPORT_RECORD, *(table_path(folder, name) for name in declared_tables())]
    return any(path.exists() for path in paths)


def read_json(path: Path, model: type[_Model], complaint: str) -> _Model:
    """The file's content, or an error that begins with `complaint` and names the first fault."""
    try:
        return model.model_validate(json.loads(path.read_bytes()), strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        fault = f"{key or 'its content'} is not valid. {first['msg']}"
        if first["type"] == "missing":
            fault = f"it lacks the key {key!r}"
        raise FsdError(f"{complaint}: {fault}.") from error
    except (OSError, ValueError) as error:
        raise FsdError(f"{complaint}: {error}") from error


def table_names(folder: Path) -> list[str]:
    """The raw tables that sections declare, and any others that `run.json` lists."""
    listed = (piece["experiment"] for piece in read_manifest(folder)["pieces"])
    return list(dict.fromkeys([*declared_tables(), *listed]))


def read_rows(folder: Path, experiment: str) -> list[dict[str, Any]]:
    """A raw table's rows, typed; none if there is no table. Undeclared columns stay text."""
    path = table_path(folder, experiment)
    if not path.exists():
        return []
    try:
        text = path.read_text(encoding="utf-8-sig")
        reader = csv.reader(io.StringIO(text), strict=True)
        lines = [(reader.line_num, cells) for cells in reader if any(map(str.strip, cells))]
    except (OSError, ValueError, csv.Error) as error:
        raise FsdError(f"Cannot read {path} as CSV in UTF-8: {error}") from error
    table = declared_tables().get(experiment, RawTable(experiment, {}))
    kinds, header = {**COMMON, **table.columns}, lines[0][1] if lines else []
    header = [name.strip().lower() if name.strip().lower() in kinds else name for name in header]
    if missing := [column for column in kinds if header.count(column) != 1]:
        raise FsdError(
            f"The first line of {path} must name the column {missing[0]!r} once, between commas."
        )
    if not text.endswith("\n"):
        raise FsdError(f"{path} may be cut short: its last line has no line break.")
    rows = []
    for number, cells in lines[1:]:
        where = f"{path}, line {number}"
        if len(cells) != len(header):
            raise FsdError(f"{where} has {len(cells)} cells, not {len(header)}.")
        row = dict(zip(header, cells, strict=True))
        present = kinds | {name: kind for name, kind in table.added.items() if name in row}
        typed = {name: _cell(table, row, name, kind, where) for name, kind in present.items()}
        rows.append(relabelled(row | typed))
    return rows


def unlisted_rows(
    experiment: str, rows: Iterable[Mapping[Any, Any]], pieces: Iterable[Mapping[str, Any]]
) -> str:
    """A sentence if a table has more or fewer rows than its pieces say, and else nothing."""
    found = Counter(map(piece_key, rows))
    listed = Counter({piece_key(p): p["rows"] for p in pieces if p["experiment"] == experiment})
    labels = sorted({label for *_, label, _, _ in (found - listed) + (listed - found)})
    if not labels:
        return ""
    return (
        f"{experiment}.csv does not have the rows that run.json lists for {', '.join(labels)}. "
        "Run them again."
    )


def _cell(table: RawTable, row: dict[str, str], column: str, kind: type, where: str) -> Any:
    text = row[column].strip()
    if not text and table.may_be_blank(column, row):
        return "" if kind is str else None
    try:
        value = {"true": True, "false": False}[text.lower()] if kind is bool else kind(text)
        if text and (kind is not float or math.isfinite(value)):
            return value
    except (KeyError, ValueError):
        pass
    raise FsdError(f"{where}: {column} must be {_KINDS[kind]}, not {text!r}.")
