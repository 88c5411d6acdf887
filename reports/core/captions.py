"""What a table needs to stand alone: a caption, and the page's cautions as footnotes."""

from dataclasses import replace

import pandas as pd

from fsdbench.reports.core.chapter import Chapter, Note
from fsdbench.reports.core.section import Section
from fsdbench.reports.folder.studies import Study, describe_reductions, describe_seeds
from fsdbench.reports.papers.published import titled
from fsdbench.reports.render.tables import TextTable


def captioned(
    table: TextTable, caption: str, chapter: Chapter, section: Section, studies: list[Study]
) -> tuple[TextTable, str] | None:
    """The table with its footnotes, and its whole caption. None if nothing in it was measured."""
    studies = [s for s in studies if s.dataset in table.datasets or not table.datasets]
    if not (measured := [study for study in studies if section.rows(study)]):
        return None
    rows = [frame for study in measured for frame in section.rows(study)]
    sentences = [f"{caption}.", _origin(measured, rows), *chapter.facts(section.source)]
    return _with_notes(table, chapter.notes, studies), " ".join(sentences)


def _with_notes(table: TextTable, notes: list[Note], studies: list[Study]) -> TextTable:
    """With the page's cautions and failures that are about its data sets and methods."""
    datasets = [study.dataset for study in studies]
    # A name may go on with what differs between the runs of its label.
    labels = [label for line in table.lines for label in (line.name, line.name.partition(" (")[0])]
    footnotes = [
        f"Of this run: {note.text}"
        for note in notes
        if note.kind in ("failed", "caution") and note.concerns(datasets, labels)
    ]
    return replace(table, footnotes=[*table.footnotes, *footnotes])


def _origin(studies: list[Study], tables: list[pd.DataFrame]) -> str:
    """A caption's sentences on the data, seeds and reduced settings that a table is from."""
    data = ", ".join(titled(study.dataset) for study in studies)
    distances = " or ".join(sorted({study.distance for study in studies}))
    setup = f"{studies[0].profile} profile, {distances} distance, {describe_seeds(tables)}"
    return f"On {data}; {setup}. {describe_reductions(studies)}".strip()
