"""From a result folder's raw tables to its scores, figures and page."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fsdbench.reports.advice import advise
from fsdbench.reports.figures import cost_figure, figure_3a, figure_3b
from fsdbench.reports.folder import read_manifest, table_path
from fsdbench.reports.frontier_figures import ablation_figure, frontier_figure
from fsdbench.reports.leaderboard import has_leaderboard, leaderboard
from fsdbench.reports.linearization_figures import figure_4, figure_4_scores, linearization_figure
from fsdbench.reports.notes import notes_for
from fsdbench.reports.page import Chapter, Section, render_page
from fsdbench.reports.schema import MEASURED, STUDY
from fsdbench.reports.studies import Study, read_studies
from fsdbench.reports.subject import facts_for
from fsdbench.reports.tables import leaderboard_table, score_table
from fsdbench.reports.theme import themed

_FIGURES = {
    "fidelity": ("figure-3a", figure_3a),
    "minimization": ("figure-3b", figure_3b),
    "cost": ("cost", cost_figure),
    "frontier": ("frontier", frontier_figure),
    "ablation": ("ablation", ablation_figure),
    "figure-4": ("figure-4", figure_4),
    "linearization": ("linearization", linearization_figure),
}
_OUR_FIGURES = re.compile(rf"({'|'.join(s for s, _ in _FIGURES.values())})(--.+)?\.(png|pdf)")


@dataclass(frozen=True)
class Report:
    chapters: list[Chapter]
    page: Path


def build_report(folder: Path) -> Report:
    """Write everything that follows from the raw tables. Those and `run.json` are only read."""
    manifest = read_manifest(folder)
    studies = read_studies(folder, manifest)
    boards = {study.title: leaderboard(study) for study in studies if has_leaderboard(study)}
    for experiment in MEASURED:
        scores = [study.scores[experiment] for study in studies if experiment in study.scores]
        _write_table(table_path(folder, f"{experiment}_scores"), scores)
    _write_table(
        table_path(folder, "leaderboard"),
        [_with_study(boards[study.title], study) for study in studies if study.title in boards],
    )
    chapters: list[Chapter] = []
    for study in studies:
        board, sections = boards.get(study.title), {}
        for name in _FIGURES:
            own = figure_4_scores(study) if name == "figure-4" else study.scores.get(name)
            if own is not None and (name != "fidelity" or board is not None):
                taken = any(name in chapter.sections for chapter in chapters)
                figure = _draw(study, name, folder / "figures", _suffix(study) if taken else "")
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
    drawn = {section.figure.stem for chapter in chapters for section in chapter.sections.values()}
    for path in (folder / "figures").glob("*"):
        if _OUR_FIGURES.fullmatch(path.name) and path.stem not in drawn:
            path.unlink()
    page = folder / "index.html"
    page.write_text(render_page(chapters, manifest), encoding="utf-8", errors="backslashreplace")
    return Report(chapters, page)


def _write_table(path: Path, parts: list[pd.DataFrame]) -> None:
    if parts:
        pd.concat(parts).to_csv(path, index=False, lineterminator="\n", float_format="%.10g")
    else:
        path.unlink(missing_ok=True)


def _with_study(board: pd.DataFrame, study: Study) -> pd.DataFrame:
    return board.assign(**{name: getattr(study, name) for name in STUDY})[[*STUDY, *board.columns]]


def _suffix(study: Study) -> str:
    """For the file name of a figure that an earlier study has too."""
    words = f"{study.dataset}-{study.profile}-{study.distance}"
    plain = re.fullmatch(r"[a-z0-9-]{1,100}", words)
    return f"--{words if plain else hashlib.sha256(words.encode()).hexdigest()[:12]}"


def _draw(study: Study, experiment: str, folder: Path, suffix: str) -> Path:
    stem, draw = _FIGURES[experiment]
    path = folder / f"{stem}{suffix}.png"
    folder.mkdir(exist_ok=True)
    with themed():
        figure = draw(study)
        figure.savefig(path)
        figure.set_layout_engine("none")  # The layout is done, and is most of the work.
        # Without a date, the same tables give the same file.
        figure.savefig(path.with_suffix(".pdf"), metadata={"CreationDate": None})
    return path
