"""The chapter on continual learning, and what its sections share."""

import math
from collections.abc import Sequence
from typing import Any, Self

import pandas as pd

from fsdbench.reports.core.chapter import Chapter
from fsdbench.reports.core.section import Section
from fsdbench.reports.folder.reading import PIECE
from fsdbench.reports.folder.studies import Study, add_names
from fsdbench.reports.papers.published import dataset_rank
from fsdbench.reports.render import text
from fsdbench.reports.render.tables import ScoreRow

PENALTY_COLUMNS = {"strength": float, "penalty_distance": str, "temperature": float}
SCHEDULE_COLUMNS = {"lr": float, "authors": bool}
SETTING_COLUMNS = ["scenario", "network", "tasks", "epochs", *PENALTY_COLUMNS, *SCHEDULE_COLUMNS]
"""Runs that differ in any of these are never averaged together, whatever their options say."""


class ContinualChapter(Chapter):
    kind = "continual"
    split_by = ("profile", "distance")
    credit = (
        "The poster is that for "
        "<cite>Continual Learning via Sequential Function-Space Variational Inference</cite>."
    )

    @classmethod
    def gather(cls, studies: list[Study], sections: Sequence[Section]) -> list[Self]:
        """The fullest profile comes first, and within it the tuned distance."""
        profiles = [study.profile for study in studies]
        ordered = sorted(studies, key=lambda s: (s.distance, dataset_rank(s.dataset)))
        ordered.sort(key=lambda s: (profiles.index(s.profile), s.distance != "tuned"))
        return super().gather(ordered, sections)

    @staticmethod
    def name_methods(tables: dict[str, pd.DataFrame]) -> None:
        """A name is the label, with whatever differs between that label's runs in one table."""
        for name, table in tables.items():
            add_names([table], SETTING_COLUMNS if name == "continual" else [])
        if (matrix := tables.get("continual_matrix")) is not None:
            tables["continual_matrix"] = _with_runs(matrix, tables.get("continual"))

    @property
    def title(self) -> str:
        first = self.studies[0]
        return f"Continual learning, {first.profile} profile, {first.distance} distance"

    def place_of(self, piece: dict[str, Any]) -> str:
        dataset = str(piece["dataset"])
        return f"tuning on {dataset}" if piece["experiment"] == "tuning" else dataset


def unlike_settings(study: Study, table: str) -> dict[str, pd.Series]:
    scores = study.scores[table]
    return {f"In {table}, unlike settings are shown apart": scores["name"] != scores["label"]}


def mean_and_deviation(seeds: pd.DataFrame) -> dict[str, float]:
    """Each column's mean and sample deviation, which one seed lacks. Blank if any seed is."""
    found = {}
    for column, values in seeds.items():
        found[f"{column}"] = values.mean(skipna=False)
        found[f"{column}_std"] = values.std(ddof=1, skipna=False)
    return found


def with_deviation(row: ScoreRow, score: str, places: int) -> str:
    values = (row[score], row[f"{score}_std"])
    return " ± ".join(f"{v:z.{places}f}" for v in values if not math.isnan(v)) or text.BLANK


def setting_lines(row: ScoreRow) -> list[str]:
    """A cell's lines on the strength, distance and rate that a run or a trial used."""
    strength, temperature = (
        "" if math.isnan(row[key]) else f"{symbol} {row[key]:.4g}"
        for symbol, key in (("strength", "strength"), ("T", "temperature"))
    )
    distance = ", ".join(filter(None, [row["penalty_distance"], temperature]))
    rate = "" if math.isnan(row["lr"]) else f"rate {row['lr']:.3g}"
    if row["at_edge"]:
        strength += " (edge)"
    return [strength, distance, rate, "otherwise as its authors" if row["authors"] else ""]


def _with_runs(matrix: pd.DataFrame, runs: pd.DataFrame | None) -> pd.DataFrame:
    """Each row with its run's name and count of tasks, and whether any seed of it diverged."""
    if runs is None:
        return matrix.assign(tasks=float("nan"), any_diverged=False)
    rows = runs.assign(any_diverged=runs.groupby("name")["diverged"].transform("any"))
    rows = matrix[PIECE].merge(rows, on=PIECE, how="left")
    return matrix.assign(
        name=rows["name"].fillna(matrix["name"]),
        tasks=rows["tasks"],
        any_diverged=rows["any_diverged"].eq(True),
    )
