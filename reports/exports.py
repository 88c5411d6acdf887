"""The report's tables as files for a manuscript, each with a caption that can stand alone."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from fsdbench.reports import markup
from fsdbench.reports.claims import HOW_JUDGED, claims_table
from fsdbench.reports.continual_chapter import ContinualChapter
from fsdbench.reports.continual_tables import is_on_the_poster
from fsdbench.reports.file_names import FileNames
from fsdbench.reports.influence_chapter import InfluenceChapter
from fsdbench.reports.notes import Note
from fsdbench.reports.page import Chapter
from fsdbench.reports.papers import display_order as lineup
from fsdbench.reports.papers.published import TABLE_8
from fsdbench.reports.reductions import as_sentence, seeds_in
from fsdbench.reports.studies import Study
from fsdbench.reports.tables import TextTable

_SPREAD = "as mean ± deviation (seeds). Values after “paper” and “poster” are quoted, not measured"
_CAPTIONS = {
    "leaderboard": "Estimators against the true FSD. Factor: the typical ratio to the truth",
    "fidelity": "Estimates against the true FSD, with 95% intervals",
    "minimization": "The lowest true FSD at which task 2 was learned, with the range over seeds",
    "cost": "Memory and time",
    "frontier": "Accuracy against memory and time, with the range over seeds. A star marks the "
    "Pareto front for bytes",
    "ablation": "The factor for each kind of input and gate, with 95% intervals",
    "figure-4": "Linearized activations against parameters, with 95% intervals. The paper's "
    "values are quoted",
    "linearization": "The error of each linearization, layer by layer",
    "table-1": f"Accuracy after the last task (%), {_SPREAD}",
    "table-1-bytes": "Measured bytes after the last task, beside the paper's formulas",
    "table-2": f"Backward transfer (points), {_SPREAD}",
    "table-8": f"Backward transfer of BGLN's ablations (points), {_SPREAD}",
    "s-fsvi-table": f"Accuracy after the last task (%), {_SPREAD}",
    "schedules": "Epochs a task, strength, distance and temperature (T)",
    "figure-1": "Root mean square errors on two tasks in one dimension",
    "table-4": "Pearson / Spearman with the PBRF (seeds), and 95% intervals. Values after “paper” "
    "are quoted, not measured",
    "table-4-factor": "The typical ratio between self-influence and the PBRF's, with 95% intervals",
    "table-4-time": "Time for each removed point",
    "figure-6": "Finding corrupted labels",
    "claims": "The papers' claims beside our measurements",
}
_CONTINUAL = {
    "accuracy": "table-1",
    "memory": "table-1-bytes",
    "transfer": "table-2",
    "poster": "s-fsvi-table",
    "settings": "schedules",
}
_INFLUENCE = {"correlation": "table-4", "factor": "table-4-factor", "time": "table-4-time"}


class _Export(NamedTuple):
    name: str
    table: TextTable
    words: str
    origin: str
    studies: Sequence[Study] = ()
    """If set, only the notes about these and about the table's own methods are repeated."""


def export_tables(
    folder: Path,
    chapters: Sequence[Chapter],
    continual: Sequence[ContinualChapter],
    influence: Sequence[InfluenceChapter],
    claims: pd.DataFrame,
) -> None:
    exports = [
        *(_noted(own, chapter.notes) for chapter in chapters for own in _of_study(chapter)),
        *(_noted(own, chapter.notes) for chapter in continual for own in _of_continual(chapter)),
        *(_noted(own, chapter.notes) for chapter in influence for own in _of_influence(chapter)),
        _Export("claims", claims_table(claims), "", HOW_JUDGED),
    ]
    names = FileNames(folder, (".md", ".tex"))
    for name, table, words, origin, _ in exports:
        caption = f"{_CAPTIONS[name]}. {origin}"
        md, tex = names.new(name, words)
        md.write_text(markup.markdown(table, caption), encoding="utf-8", newline="\n")
        tex.write_text(markup.latex(table, caption, tex.stem), encoding="utf-8", newline="\n")
    names.remove_stale(_CAPTIONS)


def _noted(export: _Export, notes: Sequence[Note]) -> _Export:
    """With the cautions and failures that the page has beside the table."""
    if export.studies:
        datasets = [study.dataset for study in export.studies]
        # A name may go on with what differs between the runs of its label.
        names = [line.name for line in export.table.lines]
        labels = [*names, *(name.partition(" (")[0] for name in names)]
        notes = [note for note in notes if note.concerns(datasets, labels)]
    texts = [f"Of this run: {note.text}" for note in notes if note.kind != "skipped"]
    return export._replace(table=replace(export.table, footnotes=[*export.table.footnotes, *texts]))


def _of_study(chapter: Chapter) -> Iterator[_Export]:
    study = chapter.study
    if chapter.leaderboard is not None:
        yield _Export("leaderboard", chapter.leaderboard, study.words, _origin([study]))
    for name, section in chapter.sections.items():
        origin = _origin([study], "fidelity" if name == "figure-4" else name)
        yield _Export(name, section.table, study.words, origin)


def _of_continual(chapter: ContinualChapter) -> Iterator[_Export]:
    comparison = chapter.comparison
    if comparison.having("continual"):
        tables = {name: chapter.tables.get(key) for key, name in _CONTINUAL.items()}
        transfer = chapter.tables["transfer"]
        if lines := [line for line in transfer.lines if line.name in TABLE_8]:
            tables["table-8"] = replace(transfer, lines=lines)
        for name, table in tables.items():
            if table is not None:
                studies = [s for s in comparison.studies if _has_a_column(s, name)]
                origin = _origin([s for s in studies if "continual" in s.tables], "continual")
                yield _Export(name, table, comparison.words, origin, studies)
    for study, (_, table) in zip(comparison.having("toy"), chapter.curves, strict=True):
        yield _Export("figure-1", table, study.words, _origin([study], "toy"), [study])


def _has_a_column(study: Study, table: str) -> bool:
    was_run = any(piece["experiment"] == "continual" for piece in study.pieces)
    is_shown = table != "s-fsvi-table" or is_on_the_poster(study.dataset)
    return is_shown and (was_run or "continual" in study.tables)


def _of_influence(chapter: InfluenceChapter) -> Iterator[_Export]:
    removals = chapter.removals
    for key, name in _INFLUENCE.items():
        if key in chapter.tables:
            origin = _origin(removals.having("influence"), "influence")
            origin = " ".join([origin, *chapter.facts["influence"]])
            yield _Export(name, chapter.tables[key], removals.words, origin)
    for study, ranking in zip(removals.having("mislabels"), chapter.rankings, strict=True):
        origin = " ".join([_origin([study], "mislabels"), *chapter.facts["mislabels"]])
        yield _Export("figure-6", ranking.table, study.words, origin)


def _origin(studies: Sequence[Study], table: str | None = None) -> str:
    """The data, the profile, the seeds and any reductions."""
    rows = [own for s in studies for name, own in s.tables.items() if table in (None, name)]
    data = ", ".join(lineup.titled(study.dataset) for study in studies)
    distances = " or ".join(sorted({study.distance for study in studies}))
    used = seeds_in(rows)
    less = as_sentence(phrase for study in studies for phrase in study.reductions)
    return f"On {data}; {studies[0].profile} profile, {distances} distance, {used}. {less}".strip()
