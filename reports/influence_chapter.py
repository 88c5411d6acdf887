"""One profile's part of the report on influence: its tables, figures and notes."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fsdbench.reports import influence_figures, influence_tables
from fsdbench.reports.continual_notes import unfinished
from fsdbench.reports.figure_files import FigureFiles
from fsdbench.reports.notes import Note, altered_tables, mixed_origins
from fsdbench.reports.papers import display_order as lineup
from fsdbench.reports.removals import Removals
from fsdbench.reports.studies import Study
from fsdbench.reports.subject import data_notes
from fsdbench.reports.tables import TextTable

FIGURES = ("influence", "damping", "figure-6")

_TABLES = {
    "correlation": influence_tables.correlation_table,
    "factor": influence_tables.factor_table,
    "time": influence_tables.time_table,
    "damping": influence_tables.damping_table,
}
_SOLVED = 1e-3
"""The relative residual above which conjugate gradients did not converge."""


@dataclass(frozen=True)
class Ranking:
    title: str
    figure: Path
    table: TextTable
    best_area: float


@dataclass(frozen=True)
class InfluenceChapter:
    removals: Removals
    notes: list[Note]
    facts: dict[str, list[str]]
    """By experiment: its settings, and what was recorded of its data."""
    tables: dict[str, TextTable]
    figures: dict[str, Path]
    rankings: list[Ranking]


def influence_chapter(
    removals: Removals, runs: dict[str, Any], files: FigureFiles
) -> InfluenceChapter:
    tables = {name: table for name, make in _TABLES.items() if (table := make(removals))}
    figures = {}
    if "correlation" in tables:
        figures["influence"] = files.draw("influence", influence_figures.scatter_figure, removals)
    if "damping" in tables:
        figures["damping"] = files.draw("damping", influence_figures.damping_figure, removals)
    rankings = [
        Ranking(
            lineup.titled(study.dataset),
            files.draw("figure-6", influence_figures.figure_6, study),
            influence_tables.mislabel_table(study),
            study.scores["mislabels"]["best_area"].max(),
        )
        for study in removals.having("mislabels")
    ]
    cautions = [
        Note("caution", f"On {study.dataset}: {caution}")
        for study in removals.studies
        for caution in (*altered_tables(study), *mixed_origins(study, runs), *_solves(study))
    ]
    notes = [*unfinished(removals.studies), *cautions]
    facts = {name: _facts(removals.having(name), name, runs) for name in ("influence", "mislabels")}
    return InfluenceChapter(removals, notes, facts, tables, figures, rankings)


def _solves(study: Study) -> Iterator[str]:
    if (scores := study.scores.get("influence")) is None:
        return
    for flagged, remark in (
        (scores["points_diverged"] > 0, "Some solves diverged, and enter no score"),
        (scores["residual"] > _SOLVED, "Conjugate gradients did not converge"),
    ):
        if flagged.any():
            yield f"{remark}: {', '.join(dict.fromkeys(scores['name'][flagged]))}."
    if scores["truths_diverged"].any():
        yield "The PBRF itself diverged for some points, which enter no method's scores."


def _facts(studies: list[Study], experiment: str, runs: dict[str, Any]) -> list[str]:
    """Each sentence once, with its data sets unless it holds for all."""
    places: dict[str, dict[str, None]] = defaultdict(dict)
    for study in studies:
        own = [runs[p["run"]] for p in study.pieces if p["experiment"] == experiment and p["rows"]]
        settings = [_described(run["settings"].get(experiment)) for run in own]
        for fact in filter(None, [*settings, *data_notes(study, runs)]):
            places[fact][study.dataset] = None
    return [
        fact if len(where) == len(studies) else f"{', '.join(where)}: {fact}"
        for fact, where in places.items()
    ]


def _described(settings: Any) -> str:
    try:
        base, response = settings["base"], settings["response"]
        return (
            f"Base networks get {base['epochs']} epochs of SGD, unless their weights were given. "
            f"The response gets {response['epochs']} more, at the rate {response['lr']} with "
            f"batches of {response['batch_size']} and the damping {response['damping']}."
        )
    except (KeyError, TypeError):  # The provenance shows whatever the run did record.
        return ""
