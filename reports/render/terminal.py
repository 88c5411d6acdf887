"""The leaderboard and the main tables on standard output."""

from collections.abc import Iterator
from dataclasses import replace

from rich import box
from rich.table import Table

from fsdbench.reports.build import Report
from fsdbench.reports.claims import tally
from fsdbench.reports.continual_chapter import ContinualChapter
from fsdbench.reports.continual_tables import accuracy_table
from fsdbench.reports.influence_chapter import InfluenceChapter
from fsdbench.reports.influence_tables import correlation_table
from fsdbench.reports.notes import Note
from fsdbench.reports.render.text import plain_console, printable
from fsdbench.reports.tables import TextTable


def print_report(report: Report) -> None:
    console = plain_console()

    def say(line: str = "", style: str | None = None) -> None:
        console.print(printable(line), style=style, soft_wrap=True)

    def tell(notes: list[Note]) -> None:
        for note in notes:
            say(f"{note.kind.capitalize()}: {note.text}", "red" if note.kind == "failed" else None)

    briefs = [(c.comparison.title, _in_brief(c), c.notes) for c in report.continual]
    briefs += [(c.removals.title, _influence_in_brief(c), c.notes) for c in report.influence]
    for title, tables, notes in reversed(briefs):
        say()
        say(title, "bold")
        for caption, table in tables:
            say(caption)
            for part in _fitted(table, console.width):
                console.print(_table(part, wrap_headings=False))
            for footnote in table.footnotes:
                say(footnote)
        tell(notes)
    # The main study comes last, where the terminal leaves it in view.
    for chapter in reversed(report.chapters):
        say()
        heading = "Results" if chapter.leaderboard is None else "Leaderboard"
        say(f"{heading}: {chapter.study.title}", "bold")
        if chapter.leaderboard is not None:
            console.print(_table(chapter.leaderboard))
        else:
            for section in chapter.sections.values():
                console.print(_table(section.table))
        for advice in chapter.advice:
            close = f" Not clearly ahead of {', '.join(advice.close)}." if advice.close else ""
            say(f"{advice.question}: {advice.name}", "bold")
            say(f"  {advice.reason}{close}\n  {advice.price}")
        tell(chapter.notes)
    say()
    if report.claims is not None and report.claims["measured"].any():
        say(f"Checks of the papers' claims: {tally(report.claims)}.")
    say(f"Report: {report.page.resolve()}")


def _in_brief(chapter: ContinualChapter) -> Iterator[tuple[str, TextTable]]:
    for _, scores in chapter.curves:
        yield "Two tasks in one dimension:", scores
    if accuracy := accuracy_table(chapter.comparison, brief=True):
        yield "Accuracy after the last task (%), as mean ± deviation (seeds):", accuracy
    elif "tuning" in chapter.tables:
        yield (
            "Each search's best trial, with its validation accuracy (%):",
            chapter.tables["tuning"],
        )


def _influence_in_brief(chapter: InfluenceChapter) -> Iterator[tuple[str, TextTable]]:
    if table := correlation_table(chapter.removals, brief=True):
        yield "Self-influence against the PBRF, as Pearson / Spearman / factor:", table
    for ranking in chapter.rankings:
        yield f"Finding corrupted labels in {ranking.title}:", ranking.table


def _fitted(content: TextTable, width: int) -> Iterator[TextTable]:
    """A few columns at a time, as a table that is too wide would have its numbers cut short."""

    def room(texts: list[str]) -> int:
        return 3 + max(len(line) for text in texts for line in printable(text).split("\n"))

    free = width - min(room([content.corner, *(line.name for line in content.lines)]), width // 2)
    widths = [
        room([heading, *(line.cells[index] for line in content.lines)])
        for index, heading in enumerate(content.headings)
    ]
    start = 0
    for stop in range(1, len(widths) + 1):
        if stop == len(widths) or sum(widths[start : stop + 1]) > free:
            lines = [replace(line, cells=line.cells[start:stop]) for line in content.lines]
            yield replace(content, headings=content.headings[start:stop], lines=lines)
            start = stop


def _table(content: TextTable, wrap_headings: bool = True) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column(content.corner, overflow="fold")
    for heading in map(printable, content.headings):
        shown = heading.replace(" ", "\n") if wrap_headings else heading
        table.add_column(shown, justify="right", no_wrap=True)
    for line in content.lines:
        cells = map(printable, [line.name, *line.cells])
        table.add_row(*cells, style="dim" if line.reference else None)
    return table
