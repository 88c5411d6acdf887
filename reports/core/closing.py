"""What the terminal shows of a report."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from fsdbench.reports.core.chapter import Chapter
from fsdbench.reports.core.notes import Note
from fsdbench.reports.render.tables import Printed, Styled

Place: TypeAlias = tuple[str, str, str, str]
"""An experiment, a profile, a data set and a distance."""

_MAX_NOTES = 4


@dataclass(frozen=True)
class Brief:
    chapter: Chapter
    sections: list[list[Printed]]
    """What each has for the terminal, in the page's order."""

    def has_any(self, places: Collection[Place]) -> bool:
        return any(
            (piece["experiment"], study.profile, study.dataset, study.distance) in places
            for study in self.chapter.studies
            for piece in study.pieces
        )

    def shown(self, sections: Sequence[list[Printed]]) -> Iterator[Printed]:
        yield Styled(self.chapter.terminal_title, "bold")
        yield from (item for section in sections for item in section)


def one_screen(briefs: list[Brief], places: Collection[Place]) -> Iterator[Printed]:
    """The first chapter with results in one of these places, or else the first of all."""
    if not briefs:
        return
    lead = next((brief for brief in briefs if brief.has_any(places)), briefs[0])
    yield from lead.shown(lead.sections[: lead.chapter.brief_sections][::-1])
    others = [brief.chapter for brief in briefs if brief is not lead]
    failures = [note for chapter in others for note in chapter.notes if note.kind == "failed"]
    notes = sorted([*lead.chapter.notes, *failures], key=lambda note: note.kind != "failed")
    yield from map(_line, notes[:_MAX_NOTES])
    rest = {"note": len(notes[_MAX_NOTES:]), "chapter": len(others)}
    if more := [f"{count} more {what}{'s' * (count > 1)}" for what, count in rest.items() if count]:
        yield f"The page has {' and '.join(more)}. `fsdbench report DIR --all` prints them."


def everything(briefs: list[Brief]) -> Iterator[Printed]:
    """The first chapter comes last, where the terminal leaves it in view."""
    for brief in reversed(briefs):
        yield from brief.shown(brief.sections[::-1])
        yield from map(_line, brief.chapter.notes)
        yield ""


def _line(note: Note) -> Styled:
    return Styled(
        f"{note.kind.capitalize()}: {note.text}", "red" if note.kind == "failed" else None
    )
