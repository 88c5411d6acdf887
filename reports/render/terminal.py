"""A report's main tables on standard output."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from rich import box
from rich.table import Table

from fsdbench.reports.render.tables import Printed, Styled, TextTable
from fsdbench.reports.render.text import plain_console, printable


@dataclass(frozen=True)
class Report:
    page: Path
    summary: list[Printed]
    """One screen: the leading chapter's main table, and what went wrong."""
    details: list[Printed] = field(default_factory=list)
    """The main tables and the notes of every chapter."""


def print_report(report: Report, everything: bool = False) -> None:
    """Print the main tables, the notes and the page's path.

    Args:
        report: What `build_report` returned.
        everything: Those of every chapter, which take more than a screen.
    """
    shown = report.details if everything else report.summary
    print_all([*shown, f"Report: {report.page.resolve()}"])


def print_all(items: Iterable[Printed]) -> None:
    console = plain_console()
    for item in items:
        if isinstance(item, TextTable):
            for part in _fitted(item, console.width):
                console.print(_table(part))
            print_all(item.footnotes)
        else:
            line, style = Styled(item) if isinstance(item, str) else item
            console.print(printable(line), style=style, soft_wrap=True)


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


def _table(content: TextTable) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    table.add_column(content.corner, overflow="fold")
    for heading in map(printable, content.headings):
        table.add_column(heading, justify="right", no_wrap=True)
    for line in content.lines:
        cells = map(printable, [line.name, *line.cells])
        table.add_row(*cells, style="dim" if line.reference else None)
    return table
