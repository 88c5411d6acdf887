"""Jobs as Slurm arrays, through submitit: one array for each round of jobs that are ready."""

import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fsdbench.estimators import FsdError
from fsdbench.harness.engine.jobs import Job
from fsdbench.harness.engine.plugins import Snapshot
from fsdbench.harness.engine.provenance import hardware
from fsdbench.harness.engine.store import JobStore
from fsdbench.harness.engine.worker import Outcome, pack, run_packed

CLUSTER = "slurm"
"""submitit's name for the executor."""

_MAX_ARRAY_SIZE = 1000  # Slurm's default MaxArraySize.
_POLL_SECONDS = 1
_QUEUE_SECONDS = 30  # Slurm asks not to be polled often.
# Slurm warns a job this long before its time is up, and submitit then ends it.
_WARNING_SECONDS = 5


@dataclass(frozen=True)
class Slurm:
    """What each job asks for."""

    partition: str | None = None
    minutes: int = 120
    gpus: int = 0
    gigabytes: int = 8
    at_once: int | None = None
    """The most jobs of an array that run together."""

    def __post_init__(self) -> None:
        if find_spec("submitit") is None:
            raise FsdError("--slurm needs submitit. Install it with: pip install '.[slurm]'")
        if CLUSTER == "slurm" and shutil.which("sbatch") is None:
            raise FsdError("--slurm needs Slurm's sbatch, which is not on the PATH.")


class SlurmArrays:
    def __init__(self, settings: Slurm, store: JobStore, plugins: Snapshot) -> None:
        self._settings, self._plugins = settings, plugins
        self._store = JobStore(store.folder.resolve())
        self._running: dict[str, tuple[Job, Any]] = {}
        self._files: list[Path] = []
        self._absent: set[str] = set()
        self._next_check = 0.0

    def start(self, jobs: Sequence[Job]) -> Sequence[Job]:
        jobs = () if self._running else jobs[:_MAX_ARRAY_SIZE]
        if not jobs:
            return jobs
        import submitit  # An extra.

        if "%" in str(self._store.folder):  # submitit would read it as a pattern.
            raise FsdError(f"Slurm cannot log to a path with a % in it: {self._store.folder}")
        (root := self._store.folder / "slurm").mkdir(exist_ok=True)
        folder, settings = Path(tempfile.mkdtemp(prefix="array-", dir=root)), self._settings
        self._files.append(file := folder / "jobs.pickle")
        file.write_bytes(pack(jobs))
        executor = submitit.AutoExecutor(folder, cluster=CLUSTER, slurm_max_num_timeout=0)
        optional = {"slurm_partition": settings.partition, "gpus_per_node": settings.gpus}
        executor.update_parameters(
            name="fsdbench",
            timeout_min=settings.minutes,
            mem_gb=settings.gigabytes,
            cpus_per_task=1,
            slurm_signal_delay_s=_WARNING_SECONDS,
            slurm_array_parallelism=1 if jobs[0].alone else settings.at_once or len(jobs),
            **{name: value for name, value in optional.items() if value},
        )
        device = "cuda" if settings.gpus else "cpu"
        run = partial(_run_element, file, self._store, self._plugins, device)
        try:
            with executor.batch():
                submitted = {job.key: (job, executor.submit(run, job.key)) for job in jobs}
        except submitit.core.utils.FailedJobError as error:
            raise FsdError(f"Slurm refused the jobs: {str(error).strip()}") from error
        self._running = submitted
        return jobs

    def wait(self) -> list[tuple[str, Outcome]]:
        ended = [key for key, (_, submitted) in self._running.items() if _has_ended(submitted)]
        if not (ended := ended or self._vanished()):
            time.sleep(_POLL_SECONDS)
        return [(key, self._outcome(*self._running.pop(key))) for key in ended]

    def close(self) -> None:
        for _, submitted in self._running.values():
            submitted.cancel(check=False)
        for file in self._files:
            file.unlink(missing_ok=True)

    def _vanished(self) -> list[str]:
        """Jobs that were not in the queue at the last two checks, and have left no result."""
        if CLUSTER != "slurm" or time.monotonic() < self._next_check:
            return []
        self._next_check = time.monotonic() + _QUEUE_SECONDS
        command = ["squeue", "--me", "--noheader", "--array", "--format=%i"]
        queue = subprocess.run(command, capture_output=True, text=True, check=False)
        if queue.returncode:
            return []
        before, queued = self._absent, set(queue.stdout.split())
        self._absent = {key for key, (_, job) in self._running.items() if job.job_id not in queued}
        return sorted(before & self._absent)

    def _outcome(self, job: Job, submitted: Any) -> Outcome:
        from submitit.core.utils import FailedJobError, UncompletedJobError

        with suppress(FailedJobError, UncompletedJobError):
            if _has_ended(submitted):
                outcome: Outcome = submitted.result()
                return outcome
        if self._store.has(job):
            return Outcome("done")
        return Outcome(
            "failed",
            f"Slurm's job {submitted.job_id} crashed, or ran out of time or memory. "
            f"Its log is {submitted.paths.stderr.name}, under .cache/slurm.",
        )


def _has_ended(submitted: Any) -> bool:
    """Under Slurm, `done` would ask `sacct`, which fails on a cluster that keeps no accounts."""
    return bool(submitted.paths.result_pickle.exists() if CLUSTER == "slurm" else submitted.done())


def _run_element(file: Path, store: JobStore, plugins: Snapshot, device: str, key: str) -> Outcome:
    return replace(run_packed(key, file.read_bytes(), store, plugins), hardware=hardware(device))
