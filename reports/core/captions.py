"""What a table needs to stand alone: a caption, and the page's cautions as footnotes."""

from dataclasses import replace

import pandas as pd

from fsdbench.reports.core.chapter import Chapter, Note, StudyChapter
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
    return _with_notes(table, _notes_for(section, chapter), studies), " ".join(sentences)


def _notes_for(section: Section, chapter: Chapter) -> list[Note]:
    """A study's experiments stand alone, so that a table needs no cautions of the others."""
    if not isinstance(chapter, StudyChapter):
        return chapter.notes
    (study,) = chapter.studies
    used = {name for name, t in study.tables.items() if any(t is x for x in section.rows(study))}
    if "frontier" in used:  # The cautions on all timings are those of the cost experiment.
        used.add("cost")
    others = [
        note
        for one in chapter.sections
        if one.source in study.tables.keys() - used
        for note in one.notes(chapter)
    ]
    return [note for note in chapter.notes if note not in others]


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
