"""The tables of learning task after task, gathered across data sets and scored."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from fsdbench.reports import ReportError
from fsdbench.reports.continual_scores import SETTING, continual_scores, tuning_scores
from fsdbench.reports.folder.reading import PIECE, table_path
from fsdbench.reports.papers.display_order import dataset_rank
from fsdbench.reports.studies import Study, read_options, unscored_studies
from fsdbench.reports.toy_scores import toy_scores

SCORERS = {"continual": continual_scores, "tuning": tuning_scores, "toy": toy_scores}

# The columns that tell a piece's rows apart.
_ROW_KEYS = {
    "continual": [],
    "continual_matrix": ["learned", "task"],
    "tuning": ["trial"],
    "toy": ["kind", "task", "x"],
    "uncertainty": ["kind", "task", "x", "y"],
}
_DRAWN_KINDS = {"toy": "function", "uncertainty": "prediction"}


@dataclass(frozen=True)
class Comparison:
    """All such results for one profile and distance: a study for each data set.

    In every table `name` tells the methods of a data set apart. It is the label, followed in
    brackets by whatever differs between the runs of that label.
    """

    profile: str
    distance: str
    studies: list[Study]

    @property
    def title(self) -> str:
        return f"Continual learning, {self.profile} profile, {self.distance} distance"

    @property
    def words(self) -> str:
        return f"{self.profile}-{self.distance}"

    def having(self, table: str) -> list[Study]:
        return [study for study in self.studies if table in study.tables]


def read_comparisons(folder: Path, manifest: dict[str, Any]) -> list[Comparison]:
    """The fullest profile comes first, and within it each method's own distance."""
    gathered = defaultdict(list)
    for study in unscored_studies(folder, manifest, _ROW_KEYS):
        gathered[study.profile, study.distance].append(_scored(folder, study))
    comparisons = [
        Comparison(*key, sorted(studies, key=lambda study: dataset_rank(study.dataset)))
        for key, studies in gathered.items()
    ]
    profiles = [comparison.profile for comparison in comparisons]
    return sorted(comparisons, key=lambda c: (profiles.index(c.profile), c.distance != "tuned"))


def _scored(folder: Path, study: Study) -> Study:
    tables = {}
    for name, table in study.tables.items():
        if name in _DRAWN_KINDS and (odd := set(table["kind"]) - {"data", _DRAWN_KINDS[name]}):
            raise ReportError(
                f"{table_path(folder, name)}: kind must be data or {_DRAWN_KINDS[name]}, "
                f"not {min(odd)!r}."
            )
        tables[name] = _named(table, SETTING if name == "continual" else [])
    if "continual_matrix" in tables:
        tables["continual_matrix"] = _with_runs(tables["continual_matrix"], tables.get("continual"))
    scores = {name: score(tables[name]) for name, score in SCORERS.items() if name in tables}
    shortened = "continual" in scores and scores["continual"]["shortened"].any()
    less = ["fewer epochs a task for some methods"] if shortened else []
    return replace(study, tables=tables, scores=scores, reductions=less)


def _named(table: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    keys = ["label", "options", *columns]
    distinct, names = table[keys].drop_duplicates(), {}
    for label, own in distinct.groupby("label"):
        settings = {
            index: read_options(row["options"]) | {c: _written(row[c]) for c in columns}
            for index, row in own.iterrows()
        }
        for index, setting in settings.items():
            differing = [
                f"{key}={value or 'none'}"
                for key, value in setting.items()
                if any(other.get(key) != value for other in settings.values())
            ]
            names[index] = f"{label} ({', '.join(differing)})" if differing else label
    distinct["name"] = pd.Series(names)
    # Options that a column of the same name hides must still keep their rows apart.
    alike = distinct["name"].duplicated(keep=False) & (distinct["options"] != "")
    distinct.loc[alike, "name"] += " (" + distinct["options"][alike] + ")"
    return table.drop(columns="name", errors="ignore").merge(distinct, on=keys, how="left")


def _written(value: str | float) -> str:
    if isinstance(value, str):
        return value
    return "" if pd.isna(value) else repr(float(value)).removesuffix(".0")


def _with_runs(matrix: pd.DataFrame, runs: pd.DataFrame | None) -> pd.DataFrame:
    """Each row with its run's name and count of tasks, and whether any seed of it diverged."""
    if runs is None:
        return matrix.assign(tasks=float("nan"), any_diverged=False)
    own = runs.assign(any_diverged=runs.groupby("name")["diverged"].transform("any"))
    own = matrix[PIECE].merge(own, on=PIECE, how="left")
    return matrix.assign(
        name=own["name"].fillna(matrix["name"]),
        tasks=own["tasks"],
        any_diverged=own["any_diverged"].eq(True),
    )
