"""Worker processes on this machine, each of which can crash or be stopped without the others.

A pool of joblib's ends all its workers when one dies. So each worker here is a pool of its own.
"""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import contextmanager
from typing import NamedTuple

from joblib.externals.loky import ProcessPoolExecutor, process_executor
from joblib.externals.loky.backend.reduction import dumps

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.errors import describe
from fsdbench.harness.engine.jobs import Job
from fsdbench.harness.engine.plugins import Snapshot
from fsdbench.harness.engine.store import JobStore
from fsdbench.harness.engine.worker import THREADS, Outcome, run_packed

_ENVIRONMENT = {f"{library}_NUM_THREADS": str(THREADS) for library in ("OMP", "MKL", "OPENBLAS")}


class _Running(NamedTuple):
    key: str
    worker: ProcessPoolExecutor
    deadline: float


class Pool:
    def __init__(
        self, processes: int, store: JobStore, plugins: Snapshot, timeout: float | None
    ) -> None:
        self._processes, self._store, self._plugins = processes, store, plugins
        self._timeout = math.inf if timeout is None else timeout
        self._workers: list[ProcessPoolExecutor] = []
        self._running: dict[Future[tuple[str, Outcome]], _Running] = {}

    def start(self, jobs: Sequence[Job]) -> Sequence[Job]:
        jobs = jobs[: 1 if jobs and jobs[0].alone else self._processes - len(self._running)]
        for job in jobs:
            arguments = job.key, bytes(dumps(job)), self._store, self._plugins
            try:
                future = (worker := self._idle_worker()).submit(run_packed, *arguments)
            except BrokenExecutor:  # It was killed while it had nothing to do.
                self._dismiss(worker)
                future = (worker := self._idle_worker()).submit(run_packed, *arguments)
            self._running[future] = _Running(job.key, worker, time.monotonic() + self._timeout)
        return jobs

    def wait(self) -> list[tuple[str, Outcome]]:
        left = min(own.deadline for own in self._running.values()) - time.monotonic()
        wait(self._running, min(max(left, 0), 3600), FIRST_COMPLETED)
        ended = []
        for future, (key, worker, deadline) in list(self._running.items()):
            is_done = future.done()  # Read once, as it can change between two readings.
            if is_done and future.exception() is None:
                ended.append(future.result())
            elif is_done or time.monotonic() >= deadline:
                ended.append((key, Outcome("failed", self._fault(future))))
                self._dismiss(worker)
            else:
                continue
            del self._running[future]
        return ended

    def close(self) -> None:
        for worker in list(self._workers):
            self._dismiss(worker)

    def _fault(self, future: Future[tuple[str, Outcome]]) -> str:
        error = future.exception() if future.done() else None
        if error is None:
            return f"It was stopped at the --timeout of {self._timeout:g} seconds."
        if isinstance(error, BrokenExecutor):
            return "Its process crashed or ran out of memory."
        return describe(error)

    def _idle_worker(self) -> ProcessPoolExecutor:
        """New ones are waited for, so that their imports disturb no timing and no timeout."""
        started = []
        while len(self._workers) < self._processes:
            self._workers.append(ProcessPoolExecutor(1, env=_ENVIRONMENT))
            with _interrupts_held():
                started.append(self._workers[-1].submit(_settle_in, os.getpid()))
        for future in started:
            if error := future.exception():
                raise FsdError(f"A worker process could not start: {describe(error)}")
        busy = [own.worker for own in self._running.values()]
        return next(worker for worker in self._workers if worker not in busy)

    def _dismiss(self, worker: ProcessPoolExecutor) -> None:
        self._workers.remove(worker)
        worker.shutdown(kill_workers=True)


@contextmanager
def _interrupts_held() -> Iterator[None]:
    """A process started meanwhile never sees Ctrl-C, which is for the main process to act on."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _settle_in(parent: int) -> None:
    """Runs in a new worker, which then ends by itself if the main process is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # With psutil, loky takes a growth of 300 MB for a leak, and replaces the worker unasked.
    process_executor._USE_PSUTIL = False

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    if os.name == "posix":
        threading.Thread(target=watch, daemon=True).start()
