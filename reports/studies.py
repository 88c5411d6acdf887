"""A result folder split into studies, each with its raw tables and scores."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from fsdbench.reports import ReportError
from fsdbench.reports.cost_scores import cost_scores
from fsdbench.reports.folder.reading import PIECE, read_rows, table_path
from fsdbench.reports.folder.schema import STUDY, TABLES
from fsdbench.reports.frontier_scores import ablation_scores, frontier_scores
from fsdbench.reports.linearization_scores import linearization_scores
from fsdbench.reports.reductions import reductions
from fsdbench.reports.sections.fidelity import fidelity_scores
from fsdbench.reports.sections.minimization import minimization_scores

_SCORERS: dict[str, tuple[Callable[[pd.DataFrame], pd.DataFrame], list[str]]] = {
    # How to score each table, and the columns that tell a piece's rows apart.
    "fidelity": (fidelity_scores, ["task", "lr", "steps"]),
    "minimization": (minimization_scores, ["strength", "steps"]),
    "cost": (cost_scores, []),
    "frontier": (frontier_scores, []),
    "ablation": (ablation_scores, ["task", "lr", "steps"]),
    "linearization": (linearization_scores, ["step", "position"]),
}
_PROFILES = ["paper", "standard", "quick"]


@dataclass(frozen=True)
class Study:
    """All results for one profile, data set and distance.

    Each table and each table of scores has a column `name`, which tells the methods apart.
    """

    profile: str
    dataset: str
    distance: str
    tables: dict[str, pd.DataFrame]
    scores: dict[str, pd.DataFrame]
    pieces: list[dict[str, Any]]
    """Their records in `run.json`."""
    score: str = "accuracy"
    """What the tables' `accuracy` columns hold."""
    reductions: Sequence[str] = ()
    """Phrases that say where its settings fall short of the papers'."""

    @property
    def title(self) -> str:
        return f"{self.dataset}, {self.profile} profile, {self.distance} distance"

    @property
    def words(self) -> str:
        return f"{self.dataset}-{self.profile}-{self.distance}"


def read_studies(folder: Path, manifest: dict[str, Any]) -> list[Study]:
    """The fullest profile comes first."""
    studies = []
    for study in unscored_studies(folder, manifest, {n: keys for n, (_, keys) in _SCORERS.items()}):
        scores = {name: _SCORERS[name][0](table) for name, table in study.tables.items()}
        name_methods([*study.tables.values(), *scores.values()])
        studies.append(replace(study, scores=scores))
    return studies


def unscored_studies(
    folder: Path, manifest: dict[str, Any], row_keys: Mapping[str, list[str]]
) -> list[Study]:
    """Of the tables in `row_keys`, which gives the columns that tell a piece's rows apart."""
    rows: dict[tuple[str, ...], dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    pieces = defaultdict(list)
    for experiment in row_keys:
        for row in read_rows(folder, experiment):
            rows[_study_key(row)][experiment].append(row)
    for piece in manifest["pieces"]:
        if piece["experiment"] in row_keys:
            pieces[_study_key(piece)].append(piece)
    studies = []
    for key in rows.keys() | pieces.keys():
        tables = {
            name: _frame(folder, name, own, row_keys[name]) for name, own in rows[key].items()
        }
        runs = (manifest["runs"][piece["run"]] for piece in pieces[key])
        score = next((run["score"] for run in runs if "score" in run), "accuracy")
        less = reductions(key[1], pieces[key], manifest["runs"])
        studies.append(Study(key[0], key[1], key[2], tables, {}, pieces[key], score, less))
    return sorted(studies, key=_precedence)


def read_options(text: str) -> dict[str, str]:
    return dict(item.partition("=")[::2] for item in text.split(",") if item)


def _study_key(record: dict[str, Any]) -> tuple[str, ...]:
    return tuple(record[column] for column in STUDY)


def _precedence(study: Study) -> tuple[object, ...]:
    rank = _PROFILES.index(study.profile) if study.profile in _PROFILES else len(_PROFILES)
    return not study.tables, rank, study.distance, study.dataset, study.profile


def _frame(
    folder: Path, experiment: str, rows: list[dict[str, Any]], keys: list[str]
) -> pd.DataFrame:
    numbers = [name for name, kind in TABLES[experiment].items() if kind in (int, float)]
    table = pd.DataFrame(rows).astype(dict.fromkeys(numbers, float))
    repeated = table[table.duplicated([*PIECE, *keys])]
    if "kind" in keys:  # Training points may coincide.
        repeated = repeated[repeated["kind"] != "data"]
    if len(repeated):
        raise ReportError(
            f"{table_path(folder, experiment)} has a row of {repeated['label'].iloc[0]} twice."
        )
    return table


def name_methods(tables: list[pd.DataFrame]) -> None:
    """A method's name is its label, unless one label was run with different options.

    That happens when a plugin's defaults are edited between runs. The options that differ then
    join the name. `samples` may differ from table to table, as each experiment sets its own.
    """
    values: dict[tuple[str, str, int], set[str | None]] = defaultdict(set)
    variants = [
        (index, label, read_options(options))
        for index, table in enumerate(tables)
        for label, options in set(zip(table["label"], table["options"], strict=True))
    ]
    keys = {(label, key) for _, label, options in variants for key in options}
    for index, label, options in variants:
        for key in (key for owner, key in keys if owner == label):
            values[label, key, index if key == "samples" else -1].add(options.get(key))
    differing = {(label, key) for (label, key, _), seen in values.items() if len(seen) > 1}

    def name(label: str, options: str) -> str:
        shown = [f"{k}={v}" for k, v in read_options(options).items() if (label, k) in differing]
        return f"{label} ({', '.join(shown)})" if shown else label

    for table in tables:
        table["name"] = list(map(name, table["label"], table["options"]))
