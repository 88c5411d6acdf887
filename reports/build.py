"""From a result folder's raw tables to its scores, figures and page."""

from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from fsdbench.reports import influence_chapter as influence_parts
from fsdbench.reports.advice import advise
from fsdbench.reports.claims import check_claims
from fsdbench.reports.comparisons import SCORERS, read_comparisons
from fsdbench.reports.continual_chapter import FIGURES, ContinualChapter, continual_chapter
from fsdbench.reports.exports import export_tables
from fsdbench.reports.figure_files import FigureFiles
from fsdbench.reports.figures import cost_figure, figure_3a, figure_3b
from fsdbench.reports.folder.reading import read_manifest, table_path
from fsdbench.reports.folder.schema import MEASURED, STUDY
from fsdbench.reports.frontier_figures import ablation_figure, frontier_figure
from fsdbench.reports.influence_chapter import InfluenceChapter, influence_chapter
from fsdbench.reports.leaderboard import has_leaderboard, leaderboard
from fsdbench.reports.linearization_figures import figure_4, figure_4_scores, linearization_figure
from fsdbench.reports.notes import notes_for
from fsdbench.reports.page import Chapter, Section, render_page
from fsdbench.reports.removals import SCORED, read_removals
from fsdbench.reports.studies import Study, read_studies
from fsdbench.reports.subject import facts_for
from fsdbench.reports.tables import leaderboard_table, score_table

_FIGURES = {
    "fidelity": ("figure-3a", figure_3a),
    "minimization": ("figure-3b", figure_3b),
    "cost": ("cost", cost_figure),
    "frontier": ("frontier", frontier_figure),
    "ablation": ("ablation", ablation_figure),
    "figure-4": ("figure-4", figure_4),
    "linearization": ("linearization", linearization_figure),
}


@dataclass(frozen=True)
class Report:
    chapters: list[Chapter]
    page: Path
    continual: list[ContinualChapter] = field(default_factory=list)
    influence: list[InfluenceChapter] = field(default_factory=list)
    claims: pd.DataFrame | None = None


def build_report(folder: Path) -> Report:
    """Write everything that follows from the raw tables. Those and `run.json` are only read."""
    manifest = read_manifest(folder)
    studies = read_studies(folder, manifest)
    comparisons = read_comparisons(folder, manifest)
    removals = read_removals(folder, manifest)
    every = [*studies, *(study for one in comparisons for study in one.studies)]
    every += [study for one in removals for study in one.studies]
    boards = {study.title: leaderboard(study) for study in studies if has_leaderboard(study)}
    for experiment in (*MEASURED, *SCORERS, *SCORED):
        scores = [study.scores[experiment] for study in every if experiment in study.scores]
        _write_table(table_path(folder, f"{experiment}_scores"), scores)
    _write_table(
        table_path(folder, "leaderboard"),
        [_with_study(boards[study.title], study) for study in studies if study.title in boards],
    )
    chapters, files = [], FigureFiles(folder / "figures")
    for study in studies:
        board, sections = boards.get(study.title), {}
        for name in _FIGURES:
            own = figure_4_scores(study) if name == "figure-4" else study.scores.get(name)
            if own is not None and (name != "fidelity" or board is not None):
                figure = files.draw(*_FIGURES[name], study)
                sections[name] = Section(score_table(name, own), figure, own)
        chapters.append(
            Chapter(
                study,
                [] if board is None else advise(board),
                None if board is None else leaderboard_table(study, board),
                notes_for(study, manifest["runs"]),
                sections,
                facts_for(study, manifest["runs"]),
            )
        )
    continual = [continual_chapter(one, manifest["runs"], files) for one in comparisons]
    influence = [influence_chapter(one, manifest["runs"], files) for one in removals]
    files.remove_stale([*(s for s, _ in _FIGURES.values()), *FIGURES, *influence_parts.FIGURES])
    claims = check_claims(every)
    _write_table(table_path(folder, "claims"), [claims])
    export_tables(folder / "exports", chapters, continual, influence, claims)
    page, html = (
        folder / "index.html",
        render_page(chapters, manifest, continual, influence, claims),
    )
    page.write_text(html, encoding="utf-8", errors="backslashreplace")
    return Report(chapters, page, continual, influence, claims)


def _write_table(path: Path, parts: list[pd.DataFrame]) -> None:
    if parts:
        path.parent.mkdir(exist_ok=True)
        pd.concat(parts).to_csv(path, index=False, lineterminator="\n", float_format="%.10g")
    else:
        path.unlink(missing_ok=True)


def _with_study(board: pd.DataFrame, study: Study) -> pd.DataFrame:
    return board.assign(**{name: getattr(study, name) for name in STUDY})[[*STUDY, *board.columns]]
