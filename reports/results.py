"""A result folder, for scripts and notebooks."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.reports.claims.checks import check_claims
from fsdbench.reports.core.chapter import Chapter
from fsdbench.reports.core.scoring import read_chapters
from fsdbench.reports.core.subjects import draw, require_methods, studies_of
from fsdbench.reports.folder.reading import read_manifest, read_rows, table_names
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.render.page import render_beside
from fsdbench.reports.render.style import FigureStyle
from fsdbench.reports.render.theme import themed
from fsdbench.reports.sections.leaderboard import leaderboard_table


class Results:
    """A result folder's tables and figures. In a notebook, it shows its leaderboards.

    It scores the raw tables itself, when it is first used, and writes nothing.

    Args:
        folder: It has a `run.json`.
    """

    def __init__(self, folder: str | PathLike[str]) -> None:
        self.folder = Path(folder)
        read_manifest(self.folder)

    @property
    def tables(self) -> list[str]:
        """The names that `table` takes."""
        raw = (name for name in table_names(self.folder) if read_rows(self.folder, name))
        return sorted({*raw, *self._scores, "claims"})

    @property
    def figures(self) -> list[str]:
        """The names that `figure` takes."""
        shown = (s for c in self._chapters for s in c.sections if s.subjects(c))
        return sorted({out.name for s in shown if self._has_rows(s.source) for out in s.figures})

    @property
    def notes(self) -> list[str]:
        """Failures, skipped methods and cautions. Read them before you cite a number."""
        return [f"{n.kind.capitalize()}: {n.text}" for c in self._chapters for n in c.notes]

    def table(self, name: str) -> pd.DataFrame:
        """Raw measurements or scores, on all data sets.

        Args:
            name: As in the folder `tables`, such as "fidelity" or "fidelity_scores".
        """
        if name == "claims":
            return check_claims(self._studies)
        if name in self._scores:
            return pd.concat(self._scores[name], ignore_index=True)
        if name not in self.tables:
            raise FsdError(f"{self.folder} has no table {name!r}, only {', '.join(self.tables)}.")
        return pd.DataFrame(read_rows(self.folder, name))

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
            profile: The same for the profile.
            distance: The same for the distance.
        """
        style = FigureStyle(estimators, dict(names or {}), columns, stamp)
        require_methods(style, self._studies)
        if name not in self.figures:
            raise FsdError(f"{self.folder} has no {name!r}, only {', '.join(self.figures)}.")
        wanted = {"dataset": dataset, "profile": profile, "distance": distance}
        kept = [
            study
            for study in self._studies
            if all(value in (None, getattr(study, key)) for key, value in wanted.items())
        ]
        for whole in self._chapters:
            studies = [study for study in whole.studies if any(study is one for one in kept)]
            chapter = type(whole)(studies, whole.sections)
            for section in chapter.sections if studies else ():
                for output in (output for output in section.figures if output.name == name):
                    for subject in section.subjects(chapter):
                        rows = [t for study in studies_of(subject) for t in section.rows(study)]
                        if _has_all(rows, section.method_column, estimators or ()):
                            with themed(style):
                                if (figure := draw(section, output, subject)) is not None:
                                    return figure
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
            for chapter in self._chapters
            for study in chapter.studies
            if "leaderboard" in study.scores
        ]
        return render_beside(Results, "results", results=self, ranked=ranked)

    @cached_property
    def _chapters(self) -> list[Chapter]:
        return read_chapters(self.folder)

    @property
    def _studies(self) -> list[Study]:
        return [study for chapter in self._chapters for study in chapter.studies]

    @property
    def _scores(self) -> dict[str, list[pd.DataFrame]]:
        return {
            section.scores_name: scores
            for chapter in self._chapters
            for section in chapter.sections
            if (
                scores := [
                    s.scores[section.name] for s in self._studies if section.name in s.scores
                ]
            )
        }

    def _has_rows(self, table: str) -> bool:
        return any(table in study.tables for study in self._studies)


def _has_all(tables: list[pd.DataFrame], column: str | None, methods: Sequence[str]) -> bool:
    keys = () if column is None else (column, "name")
    return not keys or set(methods) <= {name for t in tables for key in keys for name in t[key]}


def open_results(folder: str | PathLike[str] = "results") -> Results:
    """The results that `run_experiments` or `fsdbench run` has written.

    Args:
        folder: A result folder.
    """
    return Results(folder)
