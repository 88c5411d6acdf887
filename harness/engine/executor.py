"""Running the jobs that the store lacks, each as soon as those that it needs are done."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from graphlib import TopologicalSorter
from pathlib import Path

from fsdbench.harness.engine.backends import Backend, InProcess
from fsdbench.harness.engine.jobs import Job
from fsdbench.harness.engine.plugins import snapshot
from fsdbench.harness.engine.pool import Pool
from fsdbench.harness.engine.progress import progress_display
from fsdbench.harness.engine.slurm import Slurm, SlurmArrays
from fsdbench.harness.engine.store import JobStore
from fsdbench.harness.engine.worker import Outcome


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
        backend = SlurmArrays(slurm, store, snapshot(plugins))
    elif processes == 1 and timeout is None:
        backend = InProcess(store)
    else:
        backend = Pool(min(processes, len(missing)), store, snapshot(plugins), timeout)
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
