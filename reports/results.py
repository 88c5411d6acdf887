"""A result folder, for scripts and notebooks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Literal

import pandas as pd
from matplotlib.figure import Figure

from fsdbench.estimators.basics.errors import FsdError, warn
from fsdbench.reports.claims.statements import check_claims
from fsdbench.reports.core.captions import captioned
from fsdbench.reports.core.chapter import Chapter, earlier_code
from fsdbench.reports.core.paired import versus
from fsdbench.reports.core.scoring import chapter_kinds, read_chapters
from fsdbench.reports.core.section import (
    Section,
    Subject,
    all_sections,
    draw,
    require_methods,
    studies_of,
)
from fsdbench.reports.core.selection import missing_results, names_in, style_for
from fsdbench.reports.folder.reading import read_manifest, read_rows, table_names
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.render import markup
from fsdbench.reports.render.best import with_best_in_bold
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

    def versus(
        self, a: str, b: str, *, dataset: str | None = None, profile: str | None = None
    ) -> pd.DataFrame:
        """The paired test on identical networks: a row for each score, with a verdict on `a`.

        Args:
            a: A method's label, such as "mine[size=40]".
            b: Its rival's.
            dataset: Where to compare them. By default the page's first that has both.
            profile: In which profile, with the same default.
        """
        studies = (study for study in self._studies() if dataset in (None, study.dataset))
        return versus((study for study in studies if profile in (None, study.profile)), a, b)

    def figure(
        self,
        name: str,
        *,
        estimators: Sequence[str] | None = None,
        names: Mapping[str, str] | None = None,
        colors: Mapping[str, str] | None = None,
        panel: str | None = None,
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
            colors: By label, a method's colour, such as "crimson" or "#DC143C".
            panel: The only panel to draw, such as "factor-bytes" of "frontier".
            columns: The width, in columns of a two-column paper: 1 or 2.
            stamp: Whether the figure says which data, profile and seeds it shows.
            dataset: Which to show. By default the page's first that has all the `estimators`.
            profile: Which profile to show, with the same default.
            distance: Which distance to show, with the same default.
        """
        style = FigureStyle(
            estimators, dict(names or {}), columns, stamp, colors=dict(colors or {}), panel=panel
        )
        wanted = {"dataset": dataset, "profile": profile, "distance": distance}
        outputs = {out.name: (s, out) for s in all_sections() for out in s.figures}
        if name not in outputs:
            raise FsdError.unknown("figure", name, self.figures)
        # A panel that is also a figure has more methods there, and needs fewer experiments.
        sources = [outputs[key] for key in (panel, name) if key in outputs]
        if name != "frontier" and panel not in (None, name):
            raise FsdError(
                f"Only frontier has panels to choose by name. Choose those of {name} by "
                "--estimators or --dataset."
            )
        for section, output in sources:
            for _, subject in self._matches(section, wanted, style.estimators):
                self._require_labels(style)
                with themed(style_for(style, section, subject)):
                    if (figure := draw(section, output, subject)) is not None:
                        _warn_of_stale_rows(section, subject)
                        return figure
        section, output = sources[0]
        raise self._missing(section, output.name, wanted, style.estimators)

    def export(
        self,
        name: str,
        format: Literal["latex", "markdown"] = "latex",
        *,
        estimators: Sequence[str] | None = None,
        names: Mapping[str, str] | None = None,
        columns: Sequence[str] | None = None,
        bold: bool = False,
        bare: bool = False,
        dataset: str | None = None,
        profile: str | None = None,
        distance: str | None = None,
    ) -> str:
        """One of the report's tables, as text for a manuscript.

        Args:
            name: As in the folder `exports`, such as "fidelity" or "table-1".
            format: "latex" or "markdown".
            estimators: The labels of the methods to show. None: all.
            names: By label, what to call a method.
            columns: The headings of those to show, in order, such as "factor". None: all.
            bold: Whether each score's best value among the rivals shown is in bold.
            bare: Just the `tabular`, with no float, caption or footnotes around it.
            dataset: Which to show. By default the page's first that has all the `estimators`.
            profile: Which profile to show, with the same default.
            distance: Which distance to show, with the same default.
        """
        style = FigureStyle(estimators, dict(names or {}))
        wanted = {"dataset": dataset, "profile": profile, "distance": distance}
        outputs = {out.name: (s, out) for s in all_sections() for out in s.tables if out.caption}
        if name not in outputs:
            raise FsdError.unknown("table", name, outputs)
        if format not in ("latex", "markdown"):
            raise FsdError.unknown("format", format, ["latex", "markdown"])
        if isinstance(columns, str) or (columns is not None and not columns):
            raise FsdError(f"columns is a list of headings, not {columns!r}.")
        section, output = outputs[name]
        for chapter, subject in self._matches(section, wanted, style.estimators):
            if (table := output.make(subject)) is None:
                continue
            self._require_labels(style)
            studies, chosen = studies_of(subject), style_for(style, section, subject).estimators
            if chosen is not None and section.method_column is not None:
                studies = [study.only("name", chosen) for study in studies]
                if name == "equal-bytes":  # It has one line for all of an estimator's sizes.
                    chosen = [one.partition("[")[0] for one in chosen]
                table = table.with_lines(chosen)
                shown = {line.name.partition(" (")[0] for line in table.lines}
                if absent := [one for one in chosen if one.partition(" (")[0] not in shown]:
                    raise FsdError(f"{name} has no row for {absent[0]}, though it was measured.")
            table = table if columns is None else table.with_columns(columns)
            if whole := captioned(table, output.caption, chapter, section, studies):
                table, caption = whole
                if bold:
                    table = with_best_in_bold(table, name)
                    caption += " The best values are in bold."
                lines = [replace(x, name=style.name_of(x.name) or x.name) for x in table.lines]
                table = replace(table, lines=lines)
                if format == "markdown":
                    return markup.markdown(table, caption, bare)
                return markup.latex(table, caption, name, bare)
        raise self._missing(section, name, wanted, style.estimators)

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

    def _require_labels(self, style: FigureStyle) -> None:
        require_methods(FigureStyle(names={**style.colors, **style.names}), self._studies())

    def _narrowed(self, section: Section, wanted: Mapping[str, str | None]) -> Iterator[Chapter]:
        """The section's chapters, with just the studies that have the wanted attributes."""
        for chapter in self._chapters(section.chapter):
            studies = [
                study
                for study in chapter.studies
                if all(value in (None, getattr(study, key)) for key, value in wanted.items())
            ]
            if studies:
                yield replace(chapter, studies=studies)

    def _matches(
        self, section: Section, wanted: Mapping[str, str | None], methods: Sequence[str] | None
    ) -> Iterator[tuple[Chapter, Subject]]:
        """The section's subjects that have all the methods."""
        for chapter in self._narrowed(section, wanted):
            for subject in section.subjects(chapter):
                if all(names_in(section, subject, _asked(section, methods)).values()):
                    yield chapter, subject

    def _missing(
        self,
        section: Section,
        name: str,
        wanted: Mapping[str, str | None],
        methods: Sequence[str] | None,
    ) -> FsdError:
        studies = [s for chapter in self._narrowed(section, wanted) for s in chapter.studies]
        if not studies and (others := [study.title for study in self._studies(section.chapter)]):
            values = ", ".join(filter(None, wanted.values()))
            return FsdError(f"{self.folder} has no results on {values}, only: {'; '.join(others)}.")
        return missing_results(self.folder, section, name, studies, _asked(section, methods))


def _asked(section: Section, methods: Sequence[str] | None) -> Sequence[str]:
    """A section whose methods are fixed ignores the choice."""
    return () if methods is None or section.method_column is None else methods


def _warn_of_stale_rows(section: Section, subject: Subject) -> None:
    """A figure has no footnotes that could say what it lacks."""
    for study in studies_of(subject):
        for sentence in earlier_code(study, section.source):
            warn(sentence)


def open_results(folder: str | PathLike[str] = "results") -> Results:
    """The results that `run_experiments` or `fsdbench run` has written.

    Args:
        folder: A result folder.
    """
    return Results(folder)
