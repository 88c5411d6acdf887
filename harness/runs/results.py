"""Adding a run's pieces to a result folder, and keeping those of earlier runs.

A piece is one experiment's rows for one profile, data set, distance, method and seed.
"""

import csv
import io
import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeAlias

from filelock import FileLock, Timeout

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.files import replace_together
from fsdbench.harness.engine.jobs import Row
from fsdbench.harness.engine.store import JobStore
from fsdbench.harness.engine.worker import Outcome
from fsdbench.harness.planning.methods import Method
from fsdbench.reports.folder.reading import (
    FORMAT_VERSION,
    PIECE,
    has_results,
    piece_key,
    read_manifest,
    read_rows,
    table_names,
    table_path,
)
from fsdbench.reports.folder.schema import STUDY, code_of, declared_tables, is_outdated

PieceName: TypeAlias = tuple[str, tuple[Any, ...]]
"""The experiment, and the `piece_key`."""


@dataclass(frozen=True)
class Piece:
    experiment: str
    columns: Row
    """What every row of the piece begins with."""
    origin: dict[str, Any]
    """Settings and provenance, for `run.json`."""
    outcome: Outcome
    rows: list[Row]
    method: Method | None = None
    replaces: Sequence[str] = ()
    """Other `options` under which the same result may stand."""


def store_of(folder: Path) -> JobStore:
    return JobStore(folder / ".cache")


def held_pieces(folder: Path, published: bool = True) -> frozenset[PieceName]:
    """Those that are done or skipped, have all their rows, and are not known to be outdated."""
    if not (folder / "run.json").exists():
        return frozenset()
    manifest, tables = read_manifest(folder), table_names(folder)
    rows = Counter((name, piece_key(row)) for name in tables for row in read_rows(folder, name))
    return frozenset(
        name
        for piece in manifest["pieces"]
        if piece["rows"] == rows[name := (piece["experiment"], piece_key(piece))]
        if piece["status"] != "failed" and not is_outdated(piece, manifest)
        if published or not piece.get("published")
    )


def published_folder() -> Path:
    """The published `run.json` and raw tables: in an installed copy, or else in the checkout."""
    root = Path(__file__).resolve().parents[2]
    for folder in (root / "published", root / "docs" / "results"):
        if (folder / "run.json").is_file():
            return folder
    raise FsdError("This copy of fsdbench lacks the published results. Install it again.")


def add_published(folder: Path) -> None:
    """Add the published pieces of each table, study and label that the folder has none of."""

    def cell(piece: Mapping[str, Any]) -> tuple[str, ...]:
        return tuple(piece[column] for column in ("experiment", *STUDY, "label"))

    manifest, theirs = read_manifest(folder), read_manifest(source := published_folder())
    held = set(map(cell, manifest["pieces"]))
    added = [piece | {"published": True} for piece in theirs["pieces"] if cell(piece) not in held]
    tables = []
    for table in sorted({piece["experiment"] for piece in added}):
        keys = {piece_key(piece) for piece in added if piece["experiment"] == table}
        rows = [row for row in read_rows(folder, table) if piece_key(row) not in keys]
        rows += (row for row in read_rows(source, table) if piece_key(row) in keys)
        tables.append((table_path(folder, table), _as_csv(sorted(rows, key=piece_key))))
    manifest["pieces"] += added
    manifest["runs"] |= {piece["run"]: theirs["runs"][piece["run"]] for piece in added}
    replace_together([*tables, (folder / "run.json", _as_json(manifest))])


@dataclass(frozen=True)
class FormerNames:
    """Keeps joining results and tuned values that were stored under a former name.

    The first release named a plugin, and the results for a user's network or data, by a hash that
    every comment changed. Such a name can be computed again as long as the user's files are as
    they were. `run.json` then records it, so that it is still known once they have gained a
    comment. The same goes for the names of networks from before these covered what the code builds.
    """

    renamed: dict[str, str]
    """Today's name for each former one that is in use."""
    in_results: Collection[str]
    """The data set names and sources that the result folder has."""
    tuned_text: str = ""
    """The file of tuned values."""

    @classmethod
    def read(cls, folder: Path, tuned: Path) -> Self:
        manifest = read_manifest(folder) if (folder / "run.json").exists() else {"pieces": []}
        tuned_text = tuned.read_text("utf-8", "replace") if tuned.is_file() else ""
        return cls(dict(manifest.get("former_names", {})), _names_in(manifest), tuned_text)

    def recognize(self, name: str, *formers: str) -> None:
        """A former name may fit several of today's. It stays with the first of them."""
        for former in (former for former in formers if former and former != name):
            self.renamed.update({old: name for old, new in self.renamed.items() if new == former})
            if former in self.in_results or former in self.tuned_text:
                self.renamed.setdefault(former, name)

    def in_folder(self, name: str) -> str:
        """What the result folder calls the thing that has this name today."""
        today = self.renamed.get(name, name)
        names = [today, *(old for old, new in self.renamed.items() if new == today)]
        return next((known for known in names if known in self.in_results), name)


def _names_in(manifest: dict[str, Any]) -> set[str]:
    return {piece[key] for piece in manifest["pieces"] for key in ("dataset", "source")}


@contextmanager
def claim(folder: Path) -> Iterator[JobStore]:
    """Hold the folder for one run. What would stop the results from being added stops it now."""
    store, manifest = store_of(folder), folder / "run.json"
    try:
        if not manifest.exists() and not has_results(folder):
            _require_unused(folder)
        store.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(store.folder / "lock", timeout=0).acquire()
    except Timeout:
        raise FsdError(f"Another run is writing to {folder}. Wait, or change --out.") from None
    except OSError as error:
        raise FsdError(f"Cannot write results to {folder}: {error.strerror}.") from error
    with lock:
        for experiment in table_names(folder) if manifest.exists() else declared_tables():
            read_rows(folder, experiment)
        store.open()
        if not manifest.exists():
            empty = {"format_version": FORMAT_VERSION, "pieces": [], "runs": {}}
            replace_together([(manifest, _as_json(empty))])
        yield store


def _require_unused(folder: Path) -> None:
    names = ["index.html", "tables", "figures", "exports"]
    if (lock := folder / ".cache/lock").exists() and lock.stat().st_size:  # Locking empties it.
        names.append(".cache/lock")
    for name in names:
        if (folder / name).exists():
            raise FsdError(
                f"{folder} has {name} but no run.json, so it is not a result folder. "
                "Choose another --out."
            )


def add_pieces(
    folder: Path,
    pieces: Sequence[Piece],
    run_id: str,
    run: dict[str, Any],
    renamed: Mapping[str, str] | None = None,
) -> None:
    """Replace these pieces' rows. One that failed keeps its earlier rows, and is marked."""
    manifest = read_manifest(folder)
    names = FormerNames(dict(renamed or {}), _names_in(manifest))
    records = {(record["experiment"], piece_key(record)): record for record in manifest["pieces"]}
    tables, latest = [], defaultdict(set)
    for experiment in sorted({piece.experiment for piece in pieces}):
        rows = defaultdict(list)
        for row in read_rows(folder, experiment):
            rows[piece_key(row)].append(row)
        for piece in (piece for piece in pieces if piece.experiment == experiment):
            key = piece_key(piece.columns)
            record = {"experiment": experiment, **{name: piece.columns[name] for name in PIECE}}
            origin = piece.origin | {"source": names.in_folder(piece.origin["source"])}
            record |= {**origin, "run": run_id, "rows": len(piece.rows)}
            if piece.outcome.status == "failed":
                record = records.get((experiment, key), record)
            else:
                old = records.get((experiment, key))
                same_code = old and all(old.get(name) == value for name, value in origin.items())
                same_code = same_code and old and not old.get("published")
                latest[record["estimator"]].add(code_of(origin["source"]))
                if old and same_code and piece.outcome.was_stored and _same_rows(piece, rows[key]):
                    record["run"] = old["run"]  # It names the machine that did the work.
                outdated = {piece_key(piece.columns | {"options": o}) for o in piece.replaces}
                for name in outdated - {key}:
                    records.pop((experiment, name), None)
                    rows.pop(name, None)
                rows[key] = [{**piece.columns, **row} for row in piece.rows]
            outcome = {"status": piece.outcome.status, "message": piece.outcome.message}
            records[experiment, key] = record | outcome
        in_order = [row for key in sorted(rows) for row in rows[key]]
        tables.append((table_path(folder, experiment), _as_csv(in_order)))
    runs = manifest["runs"] | {run_id: run}
    manifest["pieces"] = [records[key] for key in sorted(records)]
    manifest["runs"] = {key: runs[key] for key in sorted({r["run"] for r in records.values()})}
    latest_code = manifest.get("latest_code", {}) | {k: sorted(v) for k, v in latest.items()}
    manifest["latest_code"] = dict(sorted(latest_code.items()))
    if names.renamed:
        manifest["former_names"] = manifest.get("former_names", {}) | names.renamed
    replace_together([*tables, (folder / "run.json", _as_json(manifest))])


def _same_rows(piece: Piece, rows: list[Row]) -> bool:
    pairs = zip(piece.rows, rows, strict=False)
    same = all(old.get(name) == value for new, old in pairs for name, value in new.items())
    return same and len(rows) == len(piece.rows)


def _as_csv(rows: list[Row]) -> bytes | None:
    if not rows:
        return None
    columns = list(dict.fromkeys(column for row in rows for column in row))
    writer = csv.DictWriter(text := io.StringIO(), columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def _as_json(manifest: dict[str, Any]) -> bytes:
    return (json.dumps(manifest, indent=1) + "\n").encode()
