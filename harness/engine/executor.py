"""Running the jobs that the store lacks, each as soon as those that it needs are done."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Protocol

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from fsdbench.harness.engine.jobs import Job
from fsdbench.harness.engine.pool import WorkerPool
from fsdbench.harness.engine.slurm import Slurm, SlurmArrays
from fsdbench.harness.engine.store import JobStore
from fsdbench.harness.engine.worker import Outcome, plugin_sources, run_job
from fsdbench.reports.render.text import plain_console, printable


class Backend(Protocol):
    """A place where jobs run: this process, a pool of workers, or a cluster."""

    def start(self, jobs: Sequence[Job]) -> Sequence[Job]:
        """Take as many of the first as there is room for. All are timings, or none is.

        No two timings may run at once.
        """

    def wait(self) -> list[tuple[str, Outcome]]:
        """The keys and outcomes of the next jobs to end. It may give none."""

    def close(self) -> None:
        """Stop whatever still runs."""


class InProcess:
    def __init__(self, store: JobStore) -> None:
        self._store = store
        self._next: Sequence[Job] = ()

    def start(self, jobs: Sequence[Job]) -> Sequence[Job]:
        self._next = jobs[:1]
        return self._next

    def wait(self) -> list[tuple[str, Outcome]]:
        return [(job.key, run_job(job, self._store)) for job in self._next]

    def close(self) -> None:
        pass


def execute(
    wanted: Sequence[Job],
    store: JobStore,
    processes: int,
    plugins: Sequence[Path] = (),
    *,
    timeout: float | None = None,
    slurm: Slurm | None = None,
    so_far: Callable[[dict[str, Outcome]], None] = lambda outcomes: None,
    first: Sequence[Job] = (),
) -> dict[str, Outcome]:
    """The outcome of each wanted job, by key. A failure stops only the jobs that need it.

    Args:
        wanted: The jobs. Those that they need are run too.
        store: Where results are looked up and written.
        processes: The number of workers. 1 with no `timeout` means this process, where a debugger
            works but a crash ends the run.
        plugins: Files that workers load first, since a job may refer to their code.
        timeout: The seconds that one job may take.
        slurm: Run the jobs on a cluster instead.
        so_far: Called with all outcomes whenever there are new ones.
        first: Those of the jobs that are finished, timings included, before any other starts.
    """
    outcomes: dict[str, Outcome] = {}
    missing: dict[str, Job] = {}

    def visit(jobs: Iterable[Job]) -> None:
        for job in jobs:
            if job.key in outcomes or job.key in missing:
                continue
            if store.has(job):
                outcomes[job.key] = Outcome("done", was_stored=True)
            elif (reason := store.refusal(job)) is not None:
                outcomes[job.key] = Outcome("skipped", reason, was_stored=True)
            else:
                missing[job.key] = job
                visit(job.needs())

    visit(first)
    urgent = set(missing)
    visit(wanted)
    skipped = {key: outcome for key, outcome in outcomes.items() if outcome.status != "done"}
    backend: Backend
    if slurm is not None:
        backend = SlurmArrays(slurm, store, plugin_sources(plugins))
    elif processes == 1 and timeout is None:
        backend = InProcess(store)
    else:
        backend = WorkerPool(min(processes, len(missing)), store, plugin_sources(plugins), timeout)
    with progress_display(len(missing), stored=len(outcomes)) as report, closing(backend):
        so_far(outcomes)
        for key, outcome in _in_order(missing, urgent, skipped, backend):
            outcomes[key] = outcome
            report(missing[key].title, outcome)
            so_far(outcomes)
    return outcomes


def _in_order(
    jobs: dict[str, Job], urgent: set[str], faults: dict[str, Outcome], backend: Backend
) -> Iterator[tuple[str, Outcome]]:
    """Timings wait until nothing else can run, and nothing starts beside them."""
    needs = {key: [need for need in job.needs() if need.key in jobs] for key, job in jobs.items()}
    sorter = TopologicalSorter({key: [need.key for need in needs[key]] for key in jobs})
    sorter.prepare()
    places = {key: place for place, key in enumerate(jobs)}
    ready: list[str] = []
    running: set[str] = set()
    while sorter.is_active():
        finished = []
        for key in sorter.get_ready():
            if lacking := [need for need in jobs[key].needs() if need.key in faults]:
                # A failure comes first, since a skip would take the place of earlier rows.
                lacking.sort(key=lambda need: faults[need.key].status != "failed")
                cause = faults[lacking[0].key]
                message = f"It needs {lacking[0].title}: {cause.message}"
                finished.append((key, Outcome(cause.status, message)))
            else:
                ready.append(key)
        ready.sort(key=places.__getitem__)
        if not finished:
            due = [key for key in ready if key in urgent or not urgent]
            chosen = [key for key in due if not jobs[key].alone]
            if any(jobs[key].alone for key in running):
                chosen = []
            elif not chosen and not running:
                chosen = due
            started = {job.key for job in backend.start([jobs[key] for key in chosen])}
            running |= started
            ready = [key for key in ready if key not in started]
            finished = backend.wait()
        for key, outcome in finished:
            running.discard(key)
            urgent = urgent - {key}
            sorter.done(key)
            if outcome.status != "done":
                faults[key] = outcome
            yield key, outcome


@contextmanager
def progress_display(total: int, stored: int) -> Iterator[Callable[[str, Outcome], None]]:
    """Shows progress on standard error: a bar in a terminal, and a line per job in a log.

    It gives a function to call with each job's title and outcome.
    """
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
