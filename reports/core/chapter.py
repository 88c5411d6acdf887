"""The page's chapters: the studies that are shown together, and the notes on them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import pandas as pd

from fsdbench.reports.core.notes import Note, altered_tables, mixed_origins, unfinished
from fsdbench.reports.folder.schema import STUDY
from fsdbench.reports.folder.studies import Study, add_names
from fsdbench.reports.render import text
from fsdbench.reports.render.captions import reduced

if TYPE_CHECKING:
    from fsdbench.reports.core.section import Section

# An anchor should close at least this share of the gap between a constant guess and 100%.
_MIN_GAIN = 0.1


@dataclass(frozen=True)
class Chapter:
    """One profile's results, with a study for each data set.

    `chapter.jinja` beside a subclass has its introduction.
    """

    kind: ClassVar[str]
    """In the page's links."""
    split_by: ClassVar[Sequence[str]] = ("profile",)
    """Studies that differ in any of these get separate chapters."""
    shared_settings: ClassVar[Sequence[str]] = ()
    """The groups of settings that all its experiments depend on."""
    credit: ClassVar[str] = ""
    """HTML that names any other publication that it quotes."""
    brief_sections: ClassVar[int] = 1
    """How many of its sections' briefs fit one screen."""

    studies: list[Study]
    sections: Sequence["Section"]

    @classmethod
    def gather(cls, studies: list[Study], sections: Sequence["Section"]) -> list[Self]:
        groups = defaultdict(list)
        for study in studies:
            groups[tuple(getattr(study, name) for name in cls.split_by)].append(study)
        return [cls(group, sections) for group in groups.values()]

    @classmethod
    def settings_of(cls, study: Study, piece: dict[str, Any]) -> dict[str, Any]:
        """Those of the piece's run that its rows depend on."""
        settings = study.runs[piece["run"]]["settings"]
        return {name: settings.get(name) for name in (*cls.shared_settings, piece["experiment"])}

    @staticmethod
    def name_methods(tables: dict[str, pd.DataFrame]) -> None:
        """Give a study's tables the column `name`."""
        add_names(list(tables.values()))

    @property
    def title(self) -> str:
        return f"{self.kind.capitalize()}, {self.studies[0].profile} profile"

    @property
    def terminal_title(self) -> str:
        return self.title

    @property
    def slug(self) -> str:
        """What tells it from others, in a file name."""
        return "-".join(getattr(self.studies[0], name) for name in self.split_by)

    def having(self, table: str) -> list[Study]:
        return [study for study in self.studies if table in study.tables]

    def facts(self, table: str) -> list[str]:
        """Sentences for the captions of what is made from a raw table."""
        return []

    @cached_property
    def notes(self) -> list[Note]:
        """Failures and skips, then the cautions that any study may need, then the sections'."""
        return [
            *unfinished(self.studies, self.place_of),
            *(self.caution(study, line) for study in self.studies for line in self.cautions(study)),
            *(note for section in self.sections for note in section.notes(self)),
        ]

    def place_of(self, piece: dict[str, Any]) -> str:
        """What a note on a failure says of where it happened."""
        return str(piece["dataset"])

    def cautions(self, study: Study) -> Iterator[str]:
        yield from altered_tables(study)
        yield from mixed_origins(study, self.settings_of)

    def caution(self, study: Study, line: str, label: str | None = None) -> Note:
        """A note about one study, or about one of its methods."""
        return Note("caution", f"On {study.dataset}: {line}", frozenset({(study.dataset, label)}))


class StudyChapter(Chapter):
    """The usual chapter: one study, of estimators that summarize an anchor's task."""

    kind = "study"
    split_by = STUDY
    shared_settings = ("anchor",)
    brief_sections = 2

    @property
    def title(self) -> str:
        return self.studies[0].title

    @property
    def terminal_title(self) -> str:
        heading = "Leaderboard" if "leaderboard" in self.studies[0].scores else "Results"
        return f"{heading}: {self.title}"

    @property
    def introduction(self) -> str:
        (study,) = self.studies
        facts = study.data_notes
        if anchors := study.anchors:
            mean = text.percent(sum(anchor["score"] for anchor in anchors) / len(anchors))
            split = anchors[0]["split"]
            facts.append(f"The anchor's {study.score} on task 1 is {mean} ({split} set).")
        return " ".join([*facts, reduced([study])]).strip()

    def place_of(self, piece: dict[str, Any]) -> str:
        return str(piece["experiment"])

    def cautions(self, study: Study) -> Iterator[str]:
        yield from super().cautions(study)
        for anchor in study.anchors:
            score, constant = anchor["score"], anchor["constant_score"]
            if _gain(score, constant, study.score) < _MIN_GAIN:
                yield (
                    f"The anchor of seed {anchor['seed']} has hardly learned task 1: its "
                    f"{study.score} is {text.percent(score)}, and a constant's is "
                    f"{text.percent(constant)}."
                )
        for experiment, table in study.tables.items():
            counts = table.groupby("name")["seed"].nunique()
            if short := list(counts.index[counts < table["seed"].nunique()]):
                yield f"In {experiment}, {', '.join(short)} lack seeds that other methods have."

    def caution(self, study: Study, line: str, label: str | None = None) -> Note:
        return Note("caution", line)


def _gain(score: float, constant: float, kind: str) -> float:
    """The share of the way from a constant guess to 100%. A likelihood's is taken in the loss."""
    if constant >= 100:
        return float(score >= constant)
    if kind == "likelihood":
        return 1 - math.log(score / 100) / math.log(constant / 100) if score > 0 else -math.inf
    return (score - constant) / (100 - constant)
