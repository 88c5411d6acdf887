"""The searches for each method's strength and schedule."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from fsdbench.reports.core.chapter import Chapter
from fsdbench.reports.core.grid import Column, columns_of, grid_table
from fsdbench.reports.core.section import Output, Section
from fsdbench.reports.folder.schema import GROUP, RawTable
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.render.tables import Printed, ScoreRow, TextTable
from fsdbench.reports.sections.continual.chapter import (
    PENALTY_COLUMNS,
    SCHEDULE_COLUMNS,
    ContinualChapter,
    setting_lines,
    unlike_settings,
)

_COLUMNS = {"trial": int, **PENALTY_COLUMNS, "screening": bool, "diverged": bool, "accuracy": float}
_MAX_SHORTFALL = 1.5
_ADDED = {"tasks": int, "epochs": int, **SCHEDULE_COLUMNS}


def tuning_scores(table: pd.DataFrame) -> pd.DataFrame:
    """A row per search, with its best trial: the earliest of the most accurate."""
    keys, rows = [*GROUP, "seed", "name"], []
    for key, trials in table.groupby(keys):
        finished = trials[~trials["diverged"]].sort_values("trial")
        shown = ["trial", *PENALTY_COLUMNS, "accuracy", *_ADDED]
        row = dict(zip(keys, key, strict=True))
        row |= {"trials": len(trials), "trials_diverged": len(trials) - len(finished)}
        if finished.empty:
            row |= dict.fromkeys(shown, math.nan) | {"penalty_distance": ""}
            row |= {"at_edge": False, "authors": False}
        else:
            if not finished["screening"].all():  # Those trials are too short to compare.
                finished = finished[~finished["screening"]]
            best = finished.loc[finished["accuracy"].idxmax()]
            was_given = re.search(r"[\[,]strength=", row["label"])
            row |= best[shown].to_dict() | {"at_edge": not was_given and _at_edge(best, trials)}
        rows.append(row)
    return pd.DataFrame(rows).rename(columns={"tasks": "trial_tasks"})


def _at_edge(best: pd.Series, trials: pd.DataFrame) -> bool:
    """A trial that diverged counts: it shows that the search went far enough."""
    alike = trials.groupby(["penalty_distance", "temperature"], dropna=False).ngroup()
    strengths = trials["strength"][alike == alike[best.name]]
    return best["strength"] in (strengths.min(), strengths.max()) and pd.notna(best["strength"])


def _shortfalls(study: Study) -> pd.Series:
    """By how much each search's best trial beat the later test on the same tasks, or NaN."""
    searches, runs = study.scores["tuning"], study.scores.get("continual")
    if runs is None:
        return pd.Series(math.nan, searches.index)
    keys = ["label", "options", "tasks"]
    # Searches that do not record their tasks had all of them, unless the profile limited them.
    budgets = (run["settings"].get("tuning", {}).get("tuning") or {} for run in study.runs.values())
    limit = min(budget.get("tasks", math.inf) for budget in budgets)
    tasks = searches["trial_tasks"].fillna(min(limit, runs["tasks"].max()))
    least = runs.groupby(keys)["accuracy"].min().rename("tested")
    return searches["accuracy"] - searches.assign(tasks=tasks).join(least, on=keys)["tested"]


def _cell(row: ScoreRow) -> list[str]:
    diverged = f", {row['trials_diverged']} diverged" if row["trials_diverged"] else ""
    best = "diverged" if math.isnan(row["accuracy"]) else f"{row['accuracy']:.2f}"
    epochs = "" if math.isnan(row["epochs"]) else f"epochs: {row['epochs']:g}"
    return [best, *setting_lines(row), epochs, f"{row['trials']} tried{diverged}"]


def tuning_table(chapter: Chapter) -> TextTable | None:
    return grid_table(columns_of(chapter, "tuning"), _cell)


def _not_yet_run(chapter: Chapter) -> Iterator[Column]:
    """The searches of methods that have no continual run on the same data set."""
    ran = {(c.dataset, row["label"]) for c in columns_of(chapter, "continual") for row in c.rows}
    for column in columns_of(chapter, "tuning"):
        rows = [row for row in column.rows if (column.dataset, row["label"]) not in ran]
        pieces = [piece for piece in column.pieces if (column.dataset, piece["label"]) not in ran]
        if rows or pieces:
            yield replace(column, rows=rows, pieces=pieces)


class Tuning(Section):
    name, chapter, position = "tuning", ContinualChapter, 140
    across_datasets = True
    raw_tables = (
        RawTable(
            name,
            _COLUMNS,
            ["trial"],
            list(PENALTY_COLUMNS),
            blank_if_diverged=["accuracy"],
            added=_ADDED,
        ),
    )
    tables = (Output(name, tuning_table),)

    def score(self, study: Study) -> pd.DataFrame:
        return tuning_scores(study.tables[self.name])

    def flags(self, study: Study) -> dict[str, pd.Series]:
        """A search at its edge goes unmentioned where the method's run says the same."""
        scores, runs = study.scores["tuning"], study.scores.get("continual")
        mentioned = scores["label"].isin([] if runs is None else runs["label"][runs["at_edge"]])
        return unlike_settings(study, self.name) | {
            "The search's best strength lies at its edge": scores["at_edge"] & ~mentioned,
            "Every trial of the search diverged": scores["accuracy"].isna(),
            f"The test accuracy is over {_MAX_SHORTFALL} points below the best validation trial": (
                _shortfalls(study) > _MAX_SHORTFALL
            ),
        }

    def for_terminal(self, subject: Chapter) -> Iterator[Printed]:
        if table := grid_table(list(_not_yet_run(subject)), _cell):
            yield from ("Each search's best trial, with its validation accuracy (%):", table)
