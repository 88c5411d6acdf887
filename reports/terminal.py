"""The leaderboard on standard output."""

from rich import box
from rich.table import Table

from fsdbench.reports.build import Report
from fsdbench.reports.tables import TextTable
from fsdbench.reports.text import plain_console, printable


def print_report(report: Report) -> None:
    console = plain_console()

    def say(line: str = "", style: str | None = None) -> None:
        console.print(printable(line), style=style, soft_wrap=True)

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
        for note in chapter.notes:
            say(f"{note.kind.capitalize()}: {note.text}", "red" if note.kind == "failed" else None)
    say()
    say(f"Report: {report.page.resolve()}")


def _table(content: TextTable) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column(content.corner, overflow="fold")
    for heading in content.headings:
        table.add_column(heading.replace(" ", "\n"), justify="right", no_wrap=True)
    for line in content.lines:
        table.add_row(printable(line.name), *line.cells, style="dim" if line.reference else None)
    return table
