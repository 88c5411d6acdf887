"""What the terminal shows of a report: one screen after a run, or every chapter."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from fsdbench.reports.core.chapter import Chapter, Note
from fsdbench.reports.render import text
from fsdbench.reports.render.tables import Printed, Styled

TableKey: TypeAlias = tuple[str, str, str, str]
"""One raw table of one study: the experiment, the profile, the data set and the distance."""

_MAX_NOTES = 4


@dataclass(frozen=True)
class TerminalChapter:
    chapter: Chapter
    sections: dict[str, list[Printed]]
    """By name, what each section has for the terminal, in the page's order."""

    def among(self, tables: Collection[TableKey]) -> set[str]:
        """The names of those of these tables that it has."""
        return {
            piece["experiment"]
            for study in self.chapter.studies
            for piece in study.pieces
            if (piece["experiment"], study.profile, study.dataset, study.distance) in tables
        }

    def lines(self, names: Sequence[str]) -> Iterator[Printed]:
        """The title and these sections, with the very first last, where it stays in view."""
        yield Styled(self.chapter.terminal_title, "bold")
        for name in reversed(names):
            yield from self.sections[name]


def one_screen(
    chapters: Sequence[TerminalChapter], latest: Collection[TableKey]
) -> Iterator[Printed]:
    """The first chapter that has one of the latest tables, or else the first of all."""
    if not chapters:
        return
    lead = next((shown for shown in chapters if shown.among(latest)), chapters[0])
    names, tables = list(lead.sections), lead.among(latest)
    if tables and tables.issubset(names):  # The run was of experiments that speak for themselves.
        names = [name for name in names if name in tables]
    yield from lead.lines(names[: lead.chapter.sections_per_screen])
    others = [shown.chapter for shown in chapters if shown is not lead]
    failures = [note for chapter in others for note in chapter.notes if note.kind == "failed"]
    notes = sorted([*lead.chapter.notes, *failures], key=lambda note: note.kind != "failed")
    yield from map(_line, notes[:_MAX_NOTES])
    rest = {"note": len(notes[_MAX_NOTES:]), "chapter": len(others)}
    if more := [f"{n} more {text.plural(noun, n)}" for noun, n in rest.items() if n]:
        yield f"The page has {' and '.join(more)}. `fsdbench report DIR --all` prints them."


def every_chapter(chapters: Sequence[TerminalChapter]) -> Iterator[Printed]:
    """The first chapter comes last, where the terminal leaves it in view."""
    for shown in reversed(chapters):
        yield from shown.lines(list(shown.sections))
        yield from map(_line, shown.chapter.notes)
        yield ""


def _line(note: Note) -> Styled:
    return Styled(
        f"{note.kind.capitalize()}: {note.text}", "red" if note.kind == "failed" else None
    )
