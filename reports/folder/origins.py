"""Which rows were measured on the same networks, and which times on the same machine.

A seed does not settle a network: another processor rounds differently, and training amplifies that.
"""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fsdbench.reports.folder.studies import Study

_SAME_TRUTH = 1e-4
_RECORD_KEYS = ["label", "options", "seed"]


class Origin(NamedTuple):
    """Where one method's rows of one table and seed come from."""

    piece: Mapping[str, Any]
    checksum: str
    """Of the anchor. Earlier releases recorded none."""
    setup: str
    """The data, the anchor's training, the libraries and the machine."""
    truths: list[float]
    """Those of the pairs, in `fidelity`."""

    def shares_networks(self, other: "Origin") -> bool:
        if self.truths and other.truths:
            return len(self.truths) == len(other.truths) and bool(
                np.allclose(self.truths, other.truths, rtol=_SAME_TRUTH, atol=0)
            )
        if self.checksum and other.checksum:
            return self.checksum == other.checksum
        is_alike = self.piece.get("published") == other.piece.get("published")
        return is_alike and self.setup == other.setup


def origins(study: Study, table: str) -> dict[tuple[str, int], Origin]:
    """By the method's name and the seed."""
    pieces = {tuple(p[key] for key in _RECORD_KEYS): p for p in study.pieces_of(table)}
    rows, found = study.tables[table], {}
    for (name, *key), places in rows.groupby(["name", *_RECORD_KEYS]).indices.items():
        if (piece := pieces.get(tuple(key))) is not None:
            run = study.runs[piece["run"]]
            sums = [a.get("checksum", "") for a in run.get("anchors", ()) if a["seed"] == key[-1]]
            setup = [run["data"], run["settings"].get("anchor"), run["versions"].get("torch")]
            setup += [run["hardware"].get(part) for part in ("processor", "device")]
            truths = np.unique(rows["true_fsd"].to_numpy()[places]) if table == "fidelity" else ()
            origin = Origin(piece, "".join(sums), json.dumps(setup, sort_keys=True), list(truths))
            found[name, int(key[-1])] = origin
    return found


def on_other_networks(study: Study) -> dict[str, list[str]]:
    """By table, the methods with rows from other networks than this folder's own runs have."""
    known = {table: origins(study, table) for table in study.tables}
    own = defaultdict(list)
    for origin in (origin for found in known.values() for origin in found.values()):
        if not origin.piece.get("published"):
            own[origin.piece["seed"]].append(origin)
    others: dict[str, dict[str, None]] = defaultdict(dict)
    for table, found in known.items():
        for (name, seed), origin in found.items():
            ours = max(
                own.get(seed, ()), key=lambda o: (bool(o.checksum), bool(o.truths)), default=None
            )
            if ours is None:
                is_other = bool(own)
            elif origin.truths or ours.checksum or origin.piece.get("published"):
                is_other = not origin.shares_networks(ours)
            else:  # Nothing was recorded that could tell.
                is_other = False
            if is_other:
                others[table][name] = None
    return {table: list(names) for table, names in others.items()}


def timed_elsewhere(study: Study, table: str) -> pd.Series:
    """Which rows of a table of times are from another machine than that of its own runs."""
    rows = study.tables[table]
    machines = {
        (name, seed): (
            not origin.piece.get("published"),
            bool(origin.checksum),
            str(study.runs[origin.piece["run"]]["hardware"].get("cpu")),
        )
        for (name, seed), origin in origins(study, table).items()
    }
    each = [
        (*machines.get((name, seed), (True, False, "")), processor)
        for name, seed, processor in rows[["name", "seed", "processor"]].itertuples(index=False)
    ]
    ours = max(each, key=lambda machine: (machine[:2], each.count(machine)))
    return pd.Series([machine != ours for machine in each], rows.index)


def timed_tables(study: Study) -> list[str]:
    return [n for n, rows in study.tables.items() if {"processor", "reference_seconds"} <= {*rows}]


def carry_times(study: Study) -> None:
    """Turn each time from another machine into as many passes of the network on this one."""
    for table in timed_tables(study):
        rows, elsewhere = study.tables[table], timed_elsewhere(study, table)
        scale = rows["reference_seconds"][~elsewhere].median() / rows["reference_seconds"]
        for column in (column for column in rows if column.endswith("_seconds")):
            rows[column] = rows[column].where(~elsewhere, rows[column] * scale)
