"""A comparison's part of the report: its tables, figures and notes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fsdbench.reports import continual_figures, continual_tables, toy_figures
from fsdbench.reports.comparisons import Comparison
from fsdbench.reports.continual_notes import comparison_notes
from fsdbench.reports.figure_files import FigureFiles
from fsdbench.reports.notes import Note
from fsdbench.reports.subject import data_notes
from fsdbench.reports.tables import TextTable

FIGURES = ("figure-1", "figure-2", "figure-5", "accuracy-bytes", "uncertainty")

_TABLES = {
    "accuracy": continual_tables.accuracy_table,
    "memory": continual_tables.memory_table,
    "transfer": continual_tables.transfer_table,
    "poster": continual_tables.poster_table,
    "settings": continual_tables.settings_table,
    "tuning": continual_tables.tuning_table,
}


@dataclass(frozen=True)
class ContinualChapter:
    comparison: Comparison
    notes: list[Note]
    facts: list[str]
    tables: dict[str, TextTable]
    figures: dict[str, Path]
    """Those of the experiment `continual`."""
    curves: list[tuple[Path, TextTable]]
    """Figure 1 with its scores, for each data set that has it."""
    planes: list[Path]
    """The pictures of uncertainty."""


def continual_chapter(
    comparison: Comparison, runs: dict[str, Any], files: FigureFiles
) -> ContinualChapter:
    figures = {}
    if continual_figures.scored_studies(comparison):
        draw = continual_figures.accuracy_bytes_figure
        figures["accuracy-bytes"] = files.draw("accuracy-bytes", draw, comparison)
    if shown := continual_figures.showcase(comparison):
        figures["figure-2"] = files.draw("figure-2", continual_figures.figure_2, shown)
        figures["figure-5"] = files.draw("figure-5", continual_figures.figure_5, shown)
    curves = [
        (files.draw("figure-1", toy_figures.figure_1, study), continual_tables.toy_table(study))
        for study in comparison.having("toy")
    ]
    planes = [
        files.draw("uncertainty", toy_figures.uncertainty_figure, study)
        for study in comparison.having("uncertainty")
        if len(toy_figures.predictions(study))
    ]
    facts = [
        f"{study.dataset}: {' '.join(own)}"
        for study in comparison.studies
        if (own := data_notes(study, runs))
    ]
    tables = {name: table for name, make in _TABLES.items() if (table := make(comparison))}
    notes = comparison_notes(comparison, runs)
    return ContinualChapter(comparison, notes, facts, tables, figures, curves, planes)
