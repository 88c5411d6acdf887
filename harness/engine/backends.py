"""What the executor needs from a place where jobs run, and the simplest such place."""

from collections.abc import Sequence
from typing import Protocol

from fsdbench.harness.engine.jobs import Job
from fsdbench.harness.engine.store import JobStore
from fsdbench.harness.engine.worker import Outcome, run_job


class Backend(Protocol):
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
