"""The tables of influence and mislabels, gathered across data sets and scored."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from fsdbench.reports.influence_scores import influence_scores, mislabel_scores
from fsdbench.reports.papers import display_order as lineup
from fsdbench.reports.studies import Study, name_methods, unscored_studies

SCORED = ("influence", "mislabels")

CONTROLS = ("pbrf", "none", "loss", "random")
"""The noise ceiling and the floors. They come last in a table."""

_ROW_KEYS = {"influence": ["damping", "point"], "mislabels": ["rank"], "mislabel_checks": ["point"]}


@dataclass(frozen=True)
class Removals:
    """All such results for one profile: a study for each data set."""

    profile: str
    studies: list[Study]

    @property
    def title(self) -> str:
        return f"Influence, {self.profile} profile"

    @property
    def words(self) -> str:
        return self.profile

    def having(self, table: str) -> list[Study]:
        return [study for study in self.studies if table in study.tables]


def read_removals(folder: Path, manifest: dict[str, Any]) -> list[Removals]:
    """The fullest profile comes first."""
    gathered = defaultdict(list)
    for study in unscored_studies(folder, manifest, _ROW_KEYS):
        tables, scores = study.tables, {}
        name_methods(list(tables.values()))
        if "influence" in tables:
            scores["influence"] = influence_scores(tables["influence"])
        if "mislabels" in tables:
            scores["mislabels"] = mislabel_scores(
                tables["mislabels"], tables.get("mislabel_checks")
            )
        gathered[study.profile].append(replace(study, scores=scores))
    return [Removals(profile, studies) for profile, studies in gathered.items()]


def at_main_damping(rows: pd.DataFrame) -> pd.DataFrame:
    """Without the sweep. A variant is never a headline, so its least damping stands for it."""
    least = rows["damping"] == rows.groupby("name")["damping"].transform("min")
    return rows[rows["headline"] | (least & (rows["label"] != rows["estimator"]))]


def method_rank(estimator: str, label: str) -> tuple[object, ...]:
    control = CONTROLS.index(estimator) if estimator in CONTROLS else -1
    return control, estimator != "cg", lineup.method_rank(estimator, label)


def in_order(rows: pd.DataFrame) -> pd.DataFrame:
    ranks = list(map(method_rank, rows["estimator"], rows["label"]))
    return rows.iloc[sorted(range(len(rows)), key=ranks.__getitem__)]
