"""From a result folder to its chapters, whose studies score themselves on demand."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from fsdbench.reports.core.chapter import Chapter, Note
from fsdbench.reports.core.section import Section, all_sections
from fsdbench.reports.folder.origins import carry_times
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


def read_chapters(folder: Path, only: type[Chapter] | None = None) -> list[Chapter]:
    """A result folder's chapters, or `only` those of one kind, in the page's order."""
    manifest, sections = read_manifest(folder), all_sections()
    unknown = {piece["experiment"] for piece in manifest["pieces"]} - declared_tables().keys()
    sections += map(_Undeclared, sorted(unknown))
    chapters = []
    for kind in chapter_kinds():
        if only in (None, kind):
            members = [section for section in sections if section.chapter is kind]
            tables = [table for one in members for table in one.raw_tables if table.reported]
            studies = read_studies(folder, manifest, tables, kind.split_by)
            chapters += kind.gather([_prepared(one, kind, members) for one in studies], members)
    return chapters


def chapter_kinds() -> list[type[Chapter]]:
    return list(dict.fromkeys(section.chapter for section in all_sections()))


def _prepared(study: Study, kind: type[Chapter], sections: list[Section]) -> Study:
    """With its methods' names, its scorers and its reductions."""
    kind.name_methods(study.tables)
    carry_times(study)
    sections = [section for section in sections if section.rows(study)]
    study = replace(study, scorers={one.name: partial(_named_scores, one) for one in sections})
    settings = (kind.settings_of(study, piece) for piece in study.pieces if piece["rows"])
    phrases = {phrase for used in settings for phrase in published.reductions(study.dataset, used)}
    study.reductions.extend(sorted(phrases))
    for section in sections:
        study.reductions.extend(section.reductions(study))
    return study


def _named_scores(section: Section, study: Study) -> pd.DataFrame | None:
    scores = section.score(study)
    if scores is None or "name" in scores:
        return scores
    rows = section.rows(study)[0]
    names = rows[["label", "options", "name"]].drop_duplicates(["label", "options"])
    return scores.merge(names, how="left")
