"""Worker processes on this machine, each of which can crash or be stopped without the others.

A pool of loky's or of `concurrent.futures` ends all its workers when one dies, and one of pebble's
breaks when an idle worker is killed. So each worker here is a loky pool of one process.
"""

import gc
import math
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import contextmanager

from loky import ProcessPoolExecutor, process_executor

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.errors import describe
from fsdbench.harness.engine.jobs import Job
from fsdbench.harness.engine.store import JobStore
from fsdbench.harness.engine.worker import THREADS, Outcome, PluginSources, pack, run_packed

_ENVIRONMENT = {f"{library}_NUM_THREADS": str(THREADS) for library in ("OMP", "MKL", "OPENBLAS")}


class WorkerPool:
    def __init__(
        self, processes: int, store: JobStore, plugins: PluginSources, timeout: float | None
    ) -> None:
        self._processes, self._store, self._plugins = processes, store, plugins
        self._timeout = math.inf if timeout is None else timeout
        self._idle: list[ProcessPoolExecutor] = []
        self._running: dict[Future[Outcome], tuple[str, ProcessPoolExecutor, float]] = {}
        """Each job's key, worker and deadline, the earliest first."""

    def start(self, jobs: Sequence[Job]) -> Sequence[Job]:
        jobs = jobs[: 1 if jobs and jobs[0].alone else self._processes - len(self._running)]
        for job in jobs:
            self._submit(job)
        return jobs

    def wait(self) -> list[tuple[str, Outcome]]:
        oldest, (_, _, deadline) = next(iter(self._running.items()))
        left = min(max(deadline - time.monotonic(), 0), 3600)
        done = wait(self._running, left, FIRST_COMPLETED).done
        ended = [self._end(future, future.exception()) for future in done]
        if oldest not in done and time.monotonic() >= deadline:
            late = FsdError(f"It was stopped at the --timeout of {self._timeout:g} seconds.")
            ended.append(self._end(oldest, late))
        return ended

    def close(self) -> None:
        for worker in [*self._idle, *(worker for _, worker, _ in self._running.values())]:
            worker.shutdown(kill_workers=True)

    def _submit(self, job: Job) -> None:
        self._start_workers()
        arguments = job.key, pack([job]), self._store, self._plugins
        try:
            future = self._idle[-1].submit(run_packed, *arguments)
        except BrokenExecutor:  # It was killed while it had nothing to do.
            self._idle.pop().shutdown(kill_workers=True)
            self._submit(job)
        else:
            self._running[future] = job.key, self._idle.pop(), time.monotonic() + self._timeout

    def _end(self, future: Future[Outcome], error: BaseException | None) -> tuple[str, Outcome]:
        key, worker, _ = self._running.pop(future)
        if error is None:
            self._idle.append(worker)
            return key, future.result()
        worker.shutdown(kill_workers=True)
        if isinstance(error, BrokenExecutor):
            return key, Outcome("failed", "Its process crashed or ran out of memory.")
        return key, Outcome("failed", describe(error))

    def _start_workers(self) -> None:
        """They are waited for, so that their imports disturb no timing and no timeout."""
        started = []
        while len(self._idle) + len(self._running) < self._processes:
            # Without the garbage collector, importing torch takes a third less time.
            self._idle.append(ProcessPoolExecutor(1, initializer=gc.disable, env=_ENVIRONMENT))
            with _interrupts_blocked():
                started.append(self._idle[-1].submit(_initialize, os.getpid()))
        for future in started:
            if error := future.exception():
                raise FsdError(f"A worker process could not start: {describe(error)}")


@contextmanager
def _interrupts_blocked() -> Iterator[None]:
    """A process started meanwhile never sees Ctrl-C, which is for the main process to act on."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _initialize(parent: int) -> None:
    """Runs in a new worker, which then ends by itself if the main process is killed."""
    gc.freeze()  # What the imports have made lasts, and need never be walked.
    gc.enable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # With psutil, loky takes a growth of 300 MB for a leak, and replaces the worker unasked.
    process_executor._USE_PSUTIL = False

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    if os.name == "posix":
        threading.Thread(target=watch, daemon=True).start()
