"""Reading a result folder: `run.json` and the raw tables, checked."""

import csv
import io
import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fsdbench.reports import ReportError
from fsdbench.reports.folder.schema import COMMON, STUDY, TABLES, may_be_blank

FORMAT_VERSION = 1

PIECE = [*STUDY, "estimator", "label", "options", "seed"]

_PIECE_FIELDS: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys([*PIECE, "experiment", "status", "message", "source", "run"], str),
    "seed": int,
    "rows": int,
    "keeps_examples": (bool, type(None)),
}
_RUN_FIELDS: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(["settings", "data", "versions", "hardware"], dict),
    "profile": str,
    "seeds": list,
    "threads": int,
    "commit": (str, type(None)),
}
_OPTIONAL_FIELDS = {"anchors": list, "notes": list, "score": str}
_ANCHOR_FIELDS = {"seed": int, "split": str, "score": (int, float), "constant_score": (int, float)}
_KINDS = {int: "a whole number", float: "a finite number", bool: "True or False", str: "text"}


def piece_key(row: Mapping[str, Any]) -> tuple[Any, ...]:
    return tuple(row[column] for column in PIECE)


def table_path(folder: Path, name: str) -> Path:
    return folder / "tables" / f"{name}.csv"


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / "run.json"
    if not path.is_file():
        raise ReportError(f"{folder} is not a result folder: it has no run.json.")
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ReportError(f"{path} is damaged: {error}") from error
    _require_fields(path, manifest, {"format_version": int})
    if manifest["format_version"] > FORMAT_VERSION:
        raise ReportError(
            f"{path} has format version {manifest['format_version']}, and this fsdbench reads "
            f"up to version {FORMAT_VERSION}. Upgrade fsdbench."
        )
    _require_fields(path, manifest, {"pieces": list, "runs": dict})
    for run in manifest["runs"].values():
        _require_fields(path, run, _RUN_FIELDS)
        _require_fields(path, run, {k: kind for k, kind in _OPTIONAL_FIELDS.items() if k in run})
        for anchor in run.get("anchors", ()):
            _require_fields(path, anchor, _ANCHOR_FIELDS)
        for note in run.get("notes", ()):
            _require_fields(path, {"notes": note}, {"notes": str})
    for piece in manifest["pieces"]:
        _require_fields(path, piece, _PIECE_FIELDS)
        if piece["run"] not in manifest["runs"]:
            raise ReportError(f"{path} is damaged: it lacks the run {piece['run']!r}.")
        if piece["status"] not in ("done", "skipped", "failed"):
            raise ReportError(f"{path} is damaged: {piece['status']!r} is not a status.")
        if piece["experiment"] not in TABLES:
            raise ReportError(
                f"{path} has the experiment {piece['experiment']!r}, which this fsdbench does "
                "not know. Upgrade fsdbench."
            )
    return manifest


def table_names(folder: Path) -> list[str]:
    """The raw tables that the report knows, and any others that `run.json` lists."""
    listed = (piece["experiment"] for piece in read_manifest(folder)["pieces"])
    return list(dict.fromkeys([*TABLES, *listed]))


def read_rows(folder: Path, experiment: str) -> list[dict[str, Any]]:
    """A raw table's rows, typed; none if there is no table. Columns added by hand stay text."""
    path = table_path(folder, experiment)
    if not path.exists():
        return []
    try:
        text = path.read_text(encoding="utf-8-sig")
        reader = csv.reader(io.StringIO(text), strict=True)
        lines = [(reader.line_num, cells) for cells in reader if any(map(str.strip, cells))]
    except (OSError, ValueError, csv.Error) as error:
        raise ReportError(f"Cannot read {path} as CSV in UTF-8: {error}") from error
    kinds, header = COMMON | TABLES[experiment], lines[0][1] if lines else []
    header = [name.strip().lower() if name.strip().lower() in kinds else name for name in header]
    if missing := [column for column in kinds if header.count(column) != 1]:
        raise ReportError(
            f"The first line of {path} must name the column {missing[0]!r} once, between commas."
        )
    if not text.endswith("\n"):
        raise ReportError(f"{path} may be cut short: its last line has no line break.")
    rows = []
    for number, cells in lines[1:]:
        where = f"{path}, line {number}"
        if len(cells) != len(header):
            raise ReportError(f"{where} has {len(cells)} cells, not {len(header)}.")
        row = dict(zip(header, cells, strict=True))
        typed = {name: _cell(experiment, row, name, kind, where) for name, kind in kinds.items()}
        rows.append(row | typed)
    return rows


def unlisted_rows(
    experiment: str, rows: Iterable[Mapping[Any, Any]], pieces: Iterable[Mapping[str, Any]]
) -> str:
    """A sentence if a table has more or fewer rows than its pieces say, and else nothing."""
    found = Counter(map(piece_key, rows))
    listed = Counter({piece_key(p): p["rows"] for p in pieces if p["experiment"] == experiment})
    labels = sorted({label for *_, label, _, _ in (found - listed) + (listed - found)})
    return bool(labels) * (
        f"{experiment}.csv does not have the rows that run.json lists for {', '.join(labels)}. "
        "Run them again."
    )


def _cell(table: str, row: dict[str, str], column: str, kind: type, where: str) -> Any:
    text = row[column].strip()
    if not text and may_be_blank(column, row, table):
        return "" if kind is str else None
    try:
        value = {"true": True, "false": False}[text.lower()] if kind is bool else kind(text)
        if text and (kind is not float or math.isfinite(value)):
            return value
    except (KeyError, ValueError):
        pass
    raise ReportError(f"{where}: {column} must be {_KINDS[kind]}, not {text!r}.")


def _require_fields(path: Path, record: object, fields: Mapping[str, Any]) -> None:
    for name, kind in fields.items():
        if not (isinstance(record, dict) and name in record and isinstance(record[name], kind)):
            raise ReportError(f"{path} is damaged: {name!r} is missing or of the wrong type.")
