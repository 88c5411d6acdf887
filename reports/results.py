"""A result folder, for scripts and notebooks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.reports.claims.statements import check_claims
from fsdbench.reports.core.chapter import Chapter
from fsdbench.reports.core.scoring import chapter_kinds, read_chapters
from fsdbench.reports.core.section import (
    Section,
    Subject,
    all_sections,
    draw,
    require_methods,
    studies_of,
)
from fsdbench.reports.folder.reading import read_manifest, read_rows, table_names
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.render.page import render_beside
from fsdbench.reports.render.theme import FigureStyle, themed
from fsdbench.reports.sections.leaderboard import leaderboard_table


class Results:
    """A result folder's tables and figures. In a notebook, it shows its leaderboards.

    It reads and scores the raw tables itself, as far as they are needed, and writes nothing.

    Args:
        folder: It has a `run.json`.
    """

    def __init__(self, folder: str | PathLike[str]) -> None:
        self.folder = Path(folder)
        read_manifest(self.folder)
        self._read: dict[type[Chapter], list[Chapter]] = {}

    @property
    def tables(self) -> list[str]:
        """The names that `table` takes."""
        raw = (name for name in table_names(self.folder) if read_rows(self.folder, name))
        scored = (section.scores_name for section in all_sections() if self._scores(section))
        return sorted({*raw, *scored, "claims"})

    @property
    def figures(self) -> list[str]:
        """The names that `figure` takes."""
        present = {name for study in self._studies() for name in study.tables}
        shown = (s for c in self._chapters() for s in c.sections if s.figures and s.subjects(c))
        return sorted({out.name for s in shown if s.source in present for out in s.figures})

    @property
    def notes(self) -> list[str]:
        """Failures, skipped methods and cautions. Read them before you cite a number."""
        return [f"{n.kind.capitalize()}: {n.text}" for c in self._chapters() for n in c.notes]

    def table(self, name: str) -> pd.DataFrame:
        """Raw measurements or scores, on all data sets.

        Args:
            name: As in the folder `tables`, such as "fidelity" or "fidelity_scores".
        """
        if name == "claims":
            return check_claims(list(self._studies()))
        for section in all_sections():
            if section.scores_name == name and (scores := self._scores(section)):
                return pd.concat(scores, ignore_index=True)
        if name in table_names(self.folder) and (rows := read_rows(self.folder, name)):
            return pd.DataFrame(rows)
        raise FsdError(f"{self.folder} has no table {name!r}, only {', '.join(self.tables)}.")

    def figure(
        self,
        name: str,
        *,
        estimators: Sequence[str] | None = None,
        names: Mapping[str, str] | None = None,
        columns: int = 2,
        stamp: bool = True,
        dataset: str | None = None,
        profile: str | None = None,
        distance: str | None = None,
    ) -> Figure:
        """One of the report's figures, drawn anew. Its `savefig` writes PDF, SVG or PNG.

        Args:
            name: As in the folder `figures`, such as "figure-3a".
            estimators: The labels of the methods to show. None: all.
            names: By label, what to call a method.
            columns: The width, in columns of a two-column paper: 1 or 2.
            stamp: Whether the figure says which data, profile and seeds it shows.
            dataset: Which to show. By default the page's first that has all the `estimators`.
            profile: Which profile to show, with the same default.
            distance: Which distance to show, with the same default.
        """
        style = FigureStyle(estimators, dict(names or {}), columns, stamp)
        require_methods(style, self._studies())
        wanted = {"dataset": dataset, "profile": profile, "distance": distance}
        outputs = [(s, out) for s in all_sections() for out in s.figures if out.name == name]
        for section, output in outputs:
            for subject in self._subjects(section, wanted):
                if _has_methods(section, subject, estimators or ()):
                    with themed(style):
                        if (figure := draw(section, output, subject)) is not None:
                            return figure
        if name not in self.figures:
            raise FsdError(f"{self.folder} has no {name!r}, only {', '.join(self.figures)}.")
        asked = {
            key: value for key, value in (wanted | {"estimators": estimators}).items() if value
        }
        lacking = f"with {asked}" if asked else "with all the methods that it shows by default"
        raise FsdError(f"{self.folder} has no results for {name} {lacking}.")

    def __repr__(self) -> str:
        return f"Results({str(self.folder)!r})"

    def _repr_html_(self) -> str:
        ranked = [
            (chapter, leaderboard_table(study))
            for chapter in self._chapters()
            for study in chapter.studies
            if "leaderboard" in study.scores
        ]
        return render_beside(Results, "results", results=self, ranked=ranked)

    def _chapters(self, only: type[Chapter] | None = None) -> Iterator[Chapter]:
        """Each kind of chapter is read when it is first reached."""
        for kind in chapter_kinds():
            if only in (None, kind):
                if kind not in self._read:
                    self._read[kind] = read_chapters(self.folder, kind)
                yield from self._read[kind]

    def _studies(self, only: type[Chapter] | None = None) -> Iterator[Study]:
        return (study for chapter in self._chapters(only) for study in chapter.studies)

    def _scores(self, section: Section) -> list[pd.DataFrame]:
        return section.scores_in(self._studies(section.chapter))

    def _subjects(self, section: Section, wanted: Mapping[str, str | None]) -> Iterator[Subject]:
        """The section's subjects, among the studies that have the wanted attributes."""
        for chapter in self._chapters(section.chapter):
            studies = [
                study
                for study in chapter.studies
                if all(value in (None, getattr(study, key)) for key, value in wanted.items())
            ]
            if studies:
                yield from section.subjects(replace(chapter, studies=studies))


def _has_methods(section: Section, subject: Subject, methods: Sequence[str]) -> bool:
    if section.method_column is None:
        return True
    tables = [table for study in studies_of(subject) for table in section.rows(study)]
    present = {name for t in tables for key in (section.method_column, "name") for name in t[key]}
    return present.issuperset(methods)


def open_results(folder: str | PathLike[str] = "results") -> Results:
    """The results that `run_experiments` or `fsdbench run` has written.

    Args:
        folder: A result folder.
    """
    return Results(folder)
