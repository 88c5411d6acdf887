"""Running the jobs that the store lacks, in the order of their needs, on several cores."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack
from graphlib import TopologicalSorter
from pathlib import Path

from joblib import Parallel, delayed
from joblib.externals.loky import get_reusable_executor
from joblib.externals.loky.backend.reduction import dumps

from fsdbench.harness.jobs import Job
from fsdbench.harness.plugins import snapshot
from fsdbench.harness.progress import progress_display
from fsdbench.harness.store import JobStore
from fsdbench.harness.worker import Outcome, run_job, run_packed


def execute(
    wanted: Sequence[Job], store: JobStore, processes: int, plugins: Sequence[Path] = ()
) -> dict[str, Outcome]:
    """The outcome of each wanted job, by key. A failure stops only the jobs that need it.

    Workers load the `plugins` before they unpack a job, which may refer to their code.
    """
    outcomes: dict[str, Outcome] = {}
    missing: dict[str, Job] = {}

    def visit(jobs: Iterable[Job]) -> None:
        for job in jobs:
            if job.key in outcomes or job.key in missing:
                continue
            if store.has(job):
                outcomes[job.key] = Outcome("done")
            else:
                missing[job.key] = job
                visit(job.needs())

    visit(wanted)
    with progress_display(len(missing), stored=len(outcomes)) as report, ExitStack() as cleanup:
        if processes > 1 and missing:
            cleanup.callback(_stop_workers)

        def finish(key: str, outcome: Outcome) -> None:
            outcomes[key] = outcome
            report(missing[key].title, outcome)

        for wave in _waves(missing):
            ready = []
            for job in wave:
                lacking = [need for need in job.needs() if outcomes[need.key].status != "done"]
                if lacking:
                    cause = outcomes[lacking[0].key]
                    message = f"It needs {lacking[0].title}: {cause.message}"
                    finish(job.key, Outcome(cause.status, message))
                else:
                    ready.append(job)
            for key, outcome in _run_wave(ready, store, processes, plugins):
                finish(key, outcome)
    return outcomes


def _waves(jobs: dict[str, Job]) -> Iterator[list[Job]]:
    """Groups of jobs that may run side by side. Timings come last, each in a group of its own."""
    sorter = TopologicalSorter(
        {key: [need.key for need in job.needs() if need.key in jobs] for key, job in jobs.items()}
    )
    sorter.prepare()
    timings: list[Job] = []
    while sorter.is_active():
        ready = [jobs[key] for key in sorter.get_ready()]
        timings += [job for job in ready if job.alone]
        wave = [job for job in ready if not job.alone] or [timings.pop(0)]
        yield wave
        sorter.done(*(job.key for job in wave))


def _run_wave(
    jobs: list[Job], store: JobStore, processes: int, plugins: Sequence[Path]
) -> Iterator[tuple[str, Outcome]]:
    """One process means this one, where a debugger works but a crash ends the run."""
    if processes == 1:
        yield from (run_job(job, store) for job in jobs)
        return
    unfinished = {job.key: job for job in jobs}
    try:
        for key, outcome in _in_workers(jobs, store, processes, plugins):
            del unfinished[key]
            yield key, outcome
    except BrokenExecutor:
        # A dead worker takes its whole pool along. Trying the rest singly finds the culprit.
        for key, job in unfinished.items():
            try:
                yield from _in_workers([job], store, processes, plugins)
            except BrokenExecutor:
                yield key, Outcome("failed", "Its process crashed or ran out of memory.")


def _stop_workers() -> None:
    """joblib would keep them for the next run, along with the plugins that they have loaded."""
    get_reusable_executor(reuse=True).shutdown(kill_workers=True)


def _in_workers(
    jobs: list[Job], store: JobStore, processes: int, plugins: Sequence[Path]
) -> Iterable[tuple[str, Outcome]]:
    # No memory-mapped arguments: a killed run would leave their files behind.
    pool = Parallel(processes, return_as="generator_unordered", batch_size=1, max_nbytes=None)
    sources = snapshot(plugins)
    results: Iterable[tuple[str, Outcome]] = pool(
        delayed(run_packed)(job.key, bytes(dumps(job)), store, sources) for job in jobs
    )
    return results
