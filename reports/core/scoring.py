"""From a result folder to its chapters, with every study scored."""

from collections.abc import Iterator
from pathlib import Path

from fsdbench.reports.core.chapter import Chapter
from fsdbench.reports.core.notes import Note
from fsdbench.reports.core.section import Section, all_sections
from fsdbench.reports.folder.reading import read_manifest
from fsdbench.reports.folder.schema import RawTable, declared_tables
from fsdbench.reports.folder.studies import Study, read_studies
from fsdbench.reports.papers import published


class _Undeclared(Section):
    """Stands in for the section of a table that has none, so that the table is not overlooked."""

    def __init__(self, name: str) -> None:
        self.name, self.raw_tables = name, [RawTable(name, {})]

    def subjects(self, chapter: Chapter) -> list[Study]:
        return []

    def notes(self, chapter: Chapter) -> Iterator[Note]:
        for study in chapter.having(self.name):
            rows = f"tables/{self.name}.csv has {len(study.tables[self.name])} of this study's rows"
            yield Note("note", f"{rows}, but no section of the report scores or draws them.")


def read_chapters(folder: Path) -> list[Chapter]:
    """A result folder's chapters, in the page's order. Nothing is written.

    Args:
        folder: It has a `run.json`.
    """
    manifest, sections = read_manifest(folder), all_sections()
    unknown = {piece["experiment"] for piece in manifest["pieces"]} - declared_tables().keys()
    sections += map(_Undeclared, sorted(unknown))
    chapters = []
    for kind in dict.fromkeys(section.chapter for section in sections):
        members = [section for section in sections if section.chapter is kind]
        tables = [table for section in members for table in section.raw_tables if table.reported]
        studies = read_studies(folder, manifest, tables)
        for study in studies:
            _score(study, kind, members)
        chapters += kind.gather(studies, members)
    return chapters


def _score(study: Study, kind: type[Chapter], sections: list[Section]) -> None:
    kind.name_methods(study.tables)
    settings = (kind.settings_of(study, piece) for piece in study.pieces if piece["rows"])
    phrases = {phrase for used in settings for phrase in published.reductions(study.dataset, used)}
    study.reductions.extend(sorted(phrases))
    # A section with no raw table is scored last, as it builds on the others' scores.
    for section in sorted(sections, key=lambda section: not section.raw_tables):
        if (rows := section.rows(study)) and (scores := section.score(study)) is not None:
            if "name" not in scores:
                names = rows[0][["label", "options", "name"]].drop_duplicates(["label", "options"])
                scores = scores.merge(names, how="left")
            study.scores[section.name] = scores
            study.reductions.extend(section.reductions(study))
