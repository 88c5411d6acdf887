"""What `fsdbench compare` compares, in two result folders or two benchmark files."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import numpy as np
import pandas as pd
from pydantic import AliasPath, BaseModel, Field

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.reports.core import verdicts
from fsdbench.reports.core.section import Section, all_sections
from fsdbench.reports.core.statistics import Values
from fsdbench.reports.core.verdicts import Change, NoMatchError, Verdict
from fsdbench.reports.folder.reading import read_json, read_manifest, read_rows, unlisted_rows
from fsdbench.reports.folder.schema import STUDY

_Key: TypeAlias = tuple[str, ...]
"""The study, the label and the options."""
_Times: TypeAlias = Annotated[
    list[Annotated[float, Field(gt=0, allow_inf_nan=False)]], Field(min_length=1)
]


class _Benchmark(BaseModel):
    """One entry of pytest-benchmark's JSON."""

    name: str
    seconds: _Times = Field(validation_alias=AliasPath("stats", "data"))
    reference: _Times = Field(validation_alias=AliasPath("extra_info", "reference"))


class _Benchmarks(BaseModel):
    benchmarks: list[_Benchmark]


def compare_paths(old: Path, new: Path, slowdown: float) -> tuple[list[Verdict], list[str]]:
    """A verdict on each metric that both have, and remarks on what could not be compared.

    Args:
        old: A result folder, or a file that `make bench` wrote.
        new: Another of the same kind.
        slowdown: The least ratio of times that counts as a regression.
    """
    for path in (old, new):
        if not path.exists():
            raise FsdError(f"There is no {path}.")
    if old.is_dir() != new.is_dir():
        raise FsdError("Give two result folders, or two files that `make bench` wrote.")
    found, remarks = (_folders if old.is_dir() else _benchmarks)(old, new, slowdown)
    if not found:
        raise FsdError(" ".join([f"{old} and {new} have nothing in common to compare.", *remarks]))
    return found, remarks


def _benchmarks(old: Path, new: Path, slowdown: float) -> tuple[list[Verdict], list[str]]:
    before, after = _read_benchmarks(old), _read_benchmarks(new)
    found = [verdicts.of_times(n, before[n], after[n], slowdown) for n in before if n in after]
    lacking = [name for name in before if name not in after]
    return found, [f"{new} lacks {', '.join(lacking)}."] if lacking else []


def _read_benchmarks(path: Path) -> dict[str, Values]:
    found = read_json(path, _Benchmarks, f"{path} is not a whole file from `make bench`")
    if uneven := [one.name for one in found.benchmarks if len(one.seconds) != len(one.reference)]:
        raise FsdError(f"{path} lacks a reference time for some rounds of {uneven[0]}.")
    return {one.name: np.divide(one.seconds, one.reference) for one in found.benchmarks}


def _folders(old: Path, new: Path, slowdown: float) -> tuple[list[Verdict], list[str]]:
    manifests = read_manifest(old), read_manifest(new)
    found, remarks = list(_lost_pieces(*manifests)), list(_unlike_runs(*manifests))
    comparers = {s.name: s.compare for s in all_sections() if type(s).compare != Section.compare}
    for table, judge in comparers.items():
        before, after = _methods(old, manifests[0], table), _methods(new, manifests[1], table)
        lacking = []
        for key, rows in before.items():
            judged = []
            if (match := _match(key, before, after)) is not None:
                with suppress(NoMatchError):
                    judged = list(judge(Change(_title(key), rows, after[match], slowdown)))
            found += judged
            lacking += [] if judged else [_title(key)]
        if lacking:
            remarks.append(
                f"In {table}, {new} has no rows that match those of {'; '.join(lacking)}."
            )
    tables = [{piece["experiment"] for piece in manifest["pieces"]} for manifest in manifests]
    if "cost" in tables[0] and "timings" not in tables[0]:
        remarks.append(f"{old} has no timings.csv, so times are not compared. Run cost again.")
    if others := sorted((tables[0] & tables[1]) - comparers.keys()):
        remarks.append(f"Only failures are compared in {', '.join(others)}.")
    return found, remarks


def _methods(folder: Path, manifest: dict[str, Any], table: str) -> dict[_Key, pd.DataFrame]:
    found = read_rows(folder, table)
    if fault := unlisted_rows(table, found, manifest["pieces"]):  # Lost rows would hide a change.
        raise FsdError(f"In {folder}, {fault}")
    rows = defaultdict(list)
    for row in found:
        rows[tuple(row[column] for column in (*STUDY, "label", "options"))].append(row)
    return {key: pd.DataFrame(records) for key, records in rows.items()}


def _match(key: _Key, before: dict[_Key, Any], after: dict[_Key, Any]) -> _Key | None:
    """A label's options change with its defaults, which is a change to be judged like any other."""
    if key in after:
        return key
    old, new = ([other for other in side if other[:-1] == key[:-1]] for side in (before, after))
    return new[0] if len(old) == len(new) == 1 else None


def _title(key: _Key) -> str:
    profile, dataset, distance, label = key[:4]
    return f"{label} ({dataset}, {profile}, {distance})"


def _lost_pieces(old: dict[str, Any], new: dict[str, Any]) -> Iterator[Verdict]:
    def key(piece: dict[str, Any]) -> _Key:
        return tuple(piece[column] for column in (*STUDY, "label", "experiment"))

    done = {key(piece) for piece in old["pieces"] if piece["status"] == "done"}
    known = {(key(p), p["seed"], p["options"]) for p in old["pieces"] if p["status"] != "done"}
    lost = {
        key(piece): piece
        for piece in new["pieces"]
        if piece["status"] != "done"
        and key(piece) in done
        and (key(piece), piece["seed"], piece["options"]) not in known
    }
    for name, piece in lost.items():
        words = f"{_title(name)}: {piece['experiment']} now ends as {piece['status']}."
        yield Verdict("regressed", f"{words} {piece['message']}")


def _unlike_runs(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    def setups(manifest: dict[str, Any]) -> dict[tuple[str, ...], set[str]]:
        found: dict[tuple[str, ...], set[str]] = defaultdict(set)
        for piece in manifest["pieces"]:
            run, table = manifest["runs"][piece["run"]], piece["experiment"]
            setup = [run["data"], run["settings"].get("anchor"), run["settings"].get(table)]
            setup.append(run["hardware"].get("processor") if table == "timings" else None)
            found[table, piece["dataset"], piece["profile"]].add(json.dumps(setup, sort_keys=True))
        return found

    before, after = setups(old), setups(new)
    for table, dataset, profile in (
        key for key in before if after.get(key, before[key]) != before[key]
    ):
        what = "data, settings or processors" if table == "timings" else "data or settings"
        yield f"The two runs of {table} ({dataset}, {profile}) differ in their {what}."
