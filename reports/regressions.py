"""What `fsdbench compare` holds against what, in two result folders or two benchmark files."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from fsdbench.reports import ReportError, verdicts
from fsdbench.reports.folder.reading import read_manifest, read_rows, unlisted_rows
from fsdbench.reports.folder.schema import STUDY
from fsdbench.reports.statistics import Values, log_errors
from fsdbench.reports.verdicts import Verdict

_Key: TypeAlias = tuple[str, ...]
"""The study, the label and the options."""

_COUNTS = ("nbytes", "working_nbytes", "value_flops", "gradient_flops")
# The true value's column, and the columns that tell a piece's rows apart.
_PAIRS = {
    "fidelity": ("true_fsd", ["seed", "task", "lr", "steps"]),
    "influence": ("true_influence", ["seed", "damping", "point"]),
}
_COMPARED = ("fidelity", "cost", "timings", "continual", "continual_matrix", "influence")
# Stands for the infinite error of an estimate that diverged or is not positive.
_WORST_ERROR = 50


def compare_paths(old: Path, new: Path, slowdown: float) -> tuple[list[Verdict], list[str]]:
    """A verdict on each figure that both have, and remarks on what could not be compared."""
    for path in (old, new):
        if not path.exists():
            raise ReportError(f"There is no {path}.")
    if old.is_dir() != new.is_dir():
        raise ReportError("Give two result folders, or two files that `make bench` wrote.")
    found, remarks = (_folders if old.is_dir() else _benchmarks)(old, new, slowdown)
    if not found:
        raise ReportError(
            " ".join([f"{old} and {new} have nothing in common to compare.", *remarks])
        )
    return found, remarks


def _benchmarks(old: Path, new: Path, slowdown: float) -> tuple[list[Verdict], list[str]]:
    before, after = _read_benchmarks(old), _read_benchmarks(new)
    found = [verdicts.of_times(n, before[n], after[n], slowdown) for n in before if n in after]
    lacking = [name for name in before if name not in after]
    return found, [f"{new} lacks {', '.join(lacking)}."] if lacking else []


def _read_benchmarks(path: Path) -> dict[str, Values]:
    try:
        rounds = {
            own["name"]: np.array([own["stats"]["data"], own["extra_info"]["reference"]], float)
            for own in json.loads(path.read_bytes())["benchmarks"]
        }
        if not all(
            own.size and (own > 0).all() and np.isfinite(own).all() for own in rounds.values()
        ):
            raise ValueError("a time is not a positive number")
    except KeyError as error:
        raise ReportError(f"{path} is not from `make bench`: it lacks the key {error}.") from error
    except (TypeError, ValueError) as error:
        raise ReportError(f"{path} is not a whole file from `make bench`: {error}") from error
    return {name: seconds / reference for name, (seconds, reference) in rounds.items()}


def _folders(old: Path, new: Path, slowdown: float) -> tuple[list[Verdict], list[str]]:
    manifests = read_manifest(old), read_manifest(new)
    found, remarks = list(_lost_pieces(*manifests)), list(_unlike_runs(*manifests))
    for table in _COMPARED:
        before, after = _methods(old, manifests[0], table), _methods(new, manifests[1], table)
        lacking = []
        for key, rows in before.items():
            own = []
            if (match := _match(key, before, after)) is not None:
                own = list(_judge(table, _title(key), rows, after[match], slowdown))
            found += own
            lacking += [] if own else [_title(key)]
        if lacking:
            remarks.append(
                f"In {table}, {new} has no rows that match those of {'; '.join(lacking)}."
            )
    tables = [{piece["experiment"] for piece in own["pieces"]} for own in manifests]
    if "cost" in tables[0] and "timings" not in tables[0]:
        remarks.append(f"{old} has no timings.csv, so times are not compared. Run cost again.")
    if others := sorted((tables[0] & tables[1]) - set(_COMPARED)):
        remarks.append(f"Only failures are compared in {', '.join(others)}.")
    return found, remarks


def _methods(folder: Path, manifest: dict[str, Any], table: str) -> dict[_Key, pd.DataFrame]:
    found = read_rows(folder, table)
    if fault := unlisted_rows(table, found, manifest["pieces"]):  # Lost rows would hide a change.
        raise ReportError(f"In {folder}, {fault}")
    rows = defaultdict(list)
    for row in found:
        rows[tuple(row[column] for column in (*STUDY, "label", "options"))].append(row)
    return {key: pd.DataFrame(own) for key, own in rows.items()}


def _match(key: _Key, before: dict[_Key, Any], after: dict[_Key, Any]) -> _Key | None:
    """A label's options change with its defaults, which is a change to be judged like any other."""
    if key in after:
        return key
    old, new = ([other for other in own if other[:-1] == key[:-1]] for own in (before, after))
    return new[0] if len(old) == len(new) == 1 else None


def _title(key: _Key) -> str:
    profile, dataset, distance, label = key[:4]
    return f"{label} ({dataset}, {profile}, {distance})"


def _judge(
    table: str, title: str, old: pd.DataFrame, new: pd.DataFrame, slowdown: float
) -> Iterator[Verdict]:
    if table == "timings":
        for work in sorted(set(old["work"]) & set(new["work"])):
            before, after = (
                (own["seconds"] / own["reference_seconds"])[own["work"] == work].to_numpy()
                for own in (old, new)
            )
            yield verdicts.of_times(f"{title}: the {work}", before, after, slowdown)
        return
    if table in _PAIRS:
        true, keys = _PAIRS[table]
        old, new = (own[own[true].astype(float) > 0] for own in (old, new))
    elif table == "continual_matrix":
        keys = ["seed", "learned", "task"]
        old = old[old["learned"] == old["learned"].max()].dropna(subset="accuracy")
    else:
        keys = ["seed"]
    both = old.merge(new, on=keys, suffixes=("", " new"))
    if both.empty:
        return

    def pair(column: str) -> Values:
        return np.asarray(both[[column, f"{column} new"]].to_numpy(float).T)

    if table == "cost":
        yield from (verdicts.of_counts(f"{title}: {c}", *pair(c).mean(1)) for c in _COUNTS)
    elif table == "continual":
        yield verdicts.of_counts(f"{title}: the count of diverged seeds", *pair("diverged").sum(1))
    elif table == "continual_matrix":
        yield verdicts.of_accuracies(f"{title}: the accuracy", *pair("accuracy"))
    else:
        if table == "influence":
            yield verdicts.of_counts(
                f"{title}: the count of diverged points", *pair("diverged").sum(1)
            )
        with np.errstate(all="ignore"):
            errors = log_errors(pair(true), pair("estimate"))
        errors = np.nan_to_num(errors, nan=_WORST_ERROR).clip(-_WORST_ERROR, _WORST_ERROR)
        yield verdicts.of_errors(f"{title}: the factor in {table}", *np.abs(errors))
        # Noise on an estimate that is far too low leaves its factor as it was.
        scatter = np.abs(errors - np.median(errors, axis=1, keepdims=True))
        yield verdicts.of_errors(f"{title}: the scatter about its ratio in {table}", *scatter)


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
    for own, piece in lost.items():
        words = f"{_title(own)}: {piece['experiment']} now ends as {piece['status']}."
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
