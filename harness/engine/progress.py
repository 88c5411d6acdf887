"""Progress on standard error: a bar in a terminal, and a line per job in a log."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from fsdbench.harness.engine.worker import Outcome
from fsdbench.reports.render.text import plain_console, printable


@contextmanager
def progress_display(total: int, stored: int) -> Iterator[Callable[[str, Outcome], None]]:
    """Gives a function to call with each job's title and outcome."""
    console = plain_console(stderr=True)
    console.print(f"{total} jobs to run, {stored} already stored.")
    bar = Progress(
        BarColumn(bar_width=24),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        redirect_stdout=False,
        refresh_per_second=1,  # Redrawing shares the interpreter with the timing jobs.
        disable=not console.is_terminal or not total,
    )
    task = bar.add_task("", total=total)

    def report(title: str, outcome: Outcome) -> None:
        bar.update(task, advance=1, description=title)
        if outcome.status != "done" or not console.is_terminal:
            line = f"[{bar.tasks[0].completed:.0f}/{total}] {title}: {outcome.status}"
            details = outcome.traceback.rstrip()
            parts = [f"{line}. {outcome.message}".removesuffix(". "), *filter(None, [details])]
            console.print(printable("\n".join(parts)), soft_wrap=True)

    with bar:
        yield report
