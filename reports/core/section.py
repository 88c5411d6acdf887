"""The interface of a section, which is one experiment's part of the report."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import pandas as pd
from matplotlib.figure import Figure

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.reports.core.chapter import Chapter, Note, StudyChapter, with_places
from fsdbench.reports.core.statistics import Values
from fsdbench.reports.core.verdicts import Change, Verdict
from fsdbench.reports.folder.schema import SECTIONS, RawTable, section_classes
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.render.tables import Printed
from fsdbench.reports.render.theme import FigureStyle, current_style

Subject: TypeAlias = Study | Chapter
"""What a table or a figure is made from."""


class Output(NamedTuple):
    """A table or a figure of a section.

    Args:
        name: Of its files, and its key in the section's template.
        make: From the section's subject to a `TextTable` or a `Figure`, or to None for nothing.
        caption: With no full stop. A table that has one goes to `exports/`.
    """

    name: str
    make: Callable[[Any], Any]
    caption: str = ""


class Observed(NamedTuple):
    """One method's score on one seed, for a paired test.

    Args:
        fits: The score of each fit.
        over_runs: Their mean on resampled training runs, the same ones for every method. None if
            one seed does not show how much the score varies.
        runs: How many those are drawn from.
    """

    fits: Values
    over_runs: Values | None = None
    runs: int = 0


class Section:
    """A subclass in `reports/sections` that sets a `name` joins the report.

    The page shows its title, figures and tables. For another layout, put `NAME.jinja` beside
    its module: that gets `section`, `chapter`, `subject`, `tables` and `figures`.

    Attributes:
        name: The key of its scores in a study, and usually the name of its raw table.
        title: Its heading, if it has no template.
        raw_tables: The tables that it declares.
        tables: The tables that it shows.
        figures: The figures that it shows.
        chapter: The kind of chapter that it is in.
        across_datasets: Whether its subject is the whole chapter, and not each study in it.
        position: Sections are shown in this order. Those before 0 come above the notes.
        unfolded: Whether the page shows its first part without a click.
        method_column: The column that `--estimators` chooses its figures' methods by. None if
            they are fixed.
        paired: The scores that `observed` gives for a paired test.
        draws_source_only: Whether its figures read no table but `source`, and so are not drawn
            again when another changes.
    """

    name: str
    title = ""
    raw_tables: Sequence[RawTable] = ()
    tables: Sequence[Output] = ()
    figures: Sequence[Output] = ()
    chapter: type[Chapter] = StudyChapter
    across_datasets = False
    position = 1000
    unfolded = False
    method_column: str | None = "label"
    paired: Sequence[str] = ()
    draws_source_only = False

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            SECTIONS.add(cls.name, cls)

    @property
    def source(self) -> str:
        """The raw table that it is made from."""
        return self.name

    @property
    def scores_name(self) -> str:
        """The name of the file in `tables/` that gets its scores."""
        return f"{self.name}_scores"

    def rows(self, study: Study) -> list[pd.DataFrame]:
        """The raw tables of a study that it is made from. Without any, it is not scored."""
        return [study.tables[self.source]] if self.source in study.tables else []

    def score(self, study: Study) -> pd.DataFrame | None:
        """Its scores in a study, with the `GROUP` columns. None if it has none.

        It may look up other sections' scores in `study.scores`, by name.
        """
        return None

    def scores_in(self, studies: Iterable[Study]) -> list[pd.DataFrame]:
        """Its scores in each of these studies that has any."""
        return [study.scores[self.name] for study in studies if self.name in study.scores]

    def reductions(self, study: Study) -> list[str]:
        """Phrases for where its scores show that a study falls short of the papers' settings."""
        return []

    def subjects(self, chapter: Chapter) -> Sequence[Subject]:
        """It is shown once for each of these."""
        return [chapter] if self.across_datasets else chapter.having(self.source)

    def flags(self, study: Study) -> dict[str, pd.Series]:
        """Cautions, each with a mask of the rows of its scores that the caution is about."""
        return {}

    def notes(self, chapter: Chapter) -> Iterator[Note]:
        """By default, a note for each flag that is raised, on all data sets together."""
        flagged: dict[str, dict[str, list[str]]] = defaultdict(dict)
        for study in (study for study in chapter.studies if self.name in study.scores):
            for remark, rows in self.flags(study).items():
                flagged[remark][study.dataset] = list(study.scores[self.name]["label"][rows])
        for remark, labels in flagged.items():
            if about := frozenset((data, label) for data in labels for label in labels[data]):
                yield Note("caution", f"{remark}: {with_places(labels)}.", about)

    def for_terminal(self, subject: Any) -> Iterable[Printed]:
        """What the terminal shows of a subject. If no section has any, it shows all tables."""
        return ()

    def observed(self, rows: pd.DataFrame) -> dict[str, Observed]:
        """The `paired` scores of one method's rows of one seed, of its raw table."""
        return {}

    def compare(self, change: Change) -> Iterable[Verdict]:
        """For `fsdbench compare`: verdicts on a change in one method's rows of its raw table."""
        return ()


def all_sections() -> list[Section]:
    """In the page's order."""
    return [kind() for kind in section_classes()]


def studies_of(subject: Subject) -> list[Study]:
    return [subject] if isinstance(subject, Study) else subject.studies


def draw(section: Section, output: Output, subject: Subject) -> Figure | None:
    """One figure, with the methods of the current style. None if it has none of them."""
    chosen = current_style().estimators
    if chosen is not None and section.method_column is not None:
        studies = [study.only(section.method_column, chosen) for study in studies_of(subject)]
        if not any(section.rows(study) for study in studies):
            return None
        subject = studies[0] if isinstance(subject, Study) else replace(subject, studies=studies)
    figure: Figure | None = output.make(subject)
    return figure


def require_methods(style: FigureStyle, studies: Iterable[Study]) -> None:
    """A misspelt label would otherwise leave its method out, or under its old name.

    It takes no more studies than it needs, since each may have to be read first.
    """
    lacking, known, first = [*(style.estimators or ()), *style.names], set[str](), None
    for study in studies:
        first = first or study
        for table in study.tables.values():
            known.update(table["label"], table["estimator"])
            names = known.union(table["name"])
            if not (lacking := [name for name in lacking if name not in names]):
                return
    if lacking:
        table = next(iter(first.tables), "fidelity") if first else ""
        remedy = f" To get some, run {first.command(table, lacking[:1])}." if first else ""
        raise FsdError(
            f"There are no results of {lacking[0]!r}, only of {', '.join(sorted(known))}.{remedy}"
        )
