"""Jobs as Slurm arrays, through submitit: one array for each round of jobs that are ready."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fsdbench.estimators import FsdError
from fsdbench.harness.engine.jobs import Job
from fsdbench.harness.engine.provenance import hardware
from fsdbench.harness.engine.store import JobStore
from fsdbench.harness.engine.worker import Outcome, PluginSources, pack, run_packed

CLUSTER = "slurm"
"""submitit's name for the executor."""

_MAX_ARRAY_SIZE = 1000  # Slurm's default MaxArraySize.
_TOO_MANY = re.compile(r"MaxSubmit|job submit limit|Invalid job array specification")
_KEPT_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SBATCH_")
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
    def __init__(self, settings: Slurm, store: JobStore, plugins: PluginSources) -> None:
        self._settings, self._plugins = settings, plugins
        self._store = JobStore(store.folder.resolve())
        self._running: dict[str, tuple[Job, Any]] = {}
        self._files: list[Path] = []
        self._absent: set[str] = set()
        self._next_check = 0.0
        self._array_size = _MAX_ARRAY_SIZE

    def start(self, jobs: Sequence[Job]) -> Sequence[Job]:
        """An array that is too large for the cluster's limits is halved until it is taken."""
        from submitit.core.utils import FailedJobError  # An extra.

        jobs = () if self._running else jobs[: self._array_size]
        if not jobs:
            return jobs
        try:
            with _own_environment():
                self._running = self._submit(jobs)
        except FailedJobError as error:
            if len(jobs) == 1 or not _TOO_MANY.search(str(error)):
                raise FsdError(f"Slurm refused the jobs: {str(error).strip()}") from error
            self._array_size = len(jobs) // 2
            return self.start(jobs)
        return jobs

    def _submit(self, jobs: Sequence[Job]) -> dict[str, tuple[Job, Any]]:
        import submitit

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
        with executor.batch():
            return {job.key: (job, executor.submit(run, job.key)) for job in jobs}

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
        command = ["squeue", "--me", "--all", "--noheader", "--array", "--format=%i"]
        # These variables are the user's own filters, which would hide healthy jobs.
        clean = {name: v for name, v in os.environ.items() if not name.startswith("SQUEUE_")}
        queue = subprocess.run(command, capture_output=True, text=True, check=False, env=clean)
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


@contextmanager
def _own_environment() -> Iterator[None]:
    """Without the variables of a job that we may be running in, but with the user's settings."""
    import submitit

    kept = {name: value for name, value in os.environ.items() if name.startswith(_KEPT_VARIABLES)}
    with submitit.helpers.clean_env():
        os.environ.update(kept)
        yield


class _Stopped(BaseException):
    """Carries submitit's answer to a preemption or a time limit past all handlers of errors.

    A preempted job must leave no outcome, since Slurm will run it again.
    """


def _run_element(
    file: Path, store: JobStore, plugins: PluginSources, device: str, key: str
) -> Outcome:
    import submitit

    number = submitit.JobEnvironment._usr_sig()
    handler = signal.getsignal(number)

    def stop(*arguments: Any) -> None:
        try:
            if callable(handler):
                handler(*arguments)
        except (Exception, SystemExit) as error:
            raise _Stopped(error) from error

    signal.signal(number, stop)
    try:
        outcome = run_packed(key, file.read_bytes(), store, plugins)
    except _Stopped as stopped:
        raise stopped.args[0] from None
    finally:
        signal.signal(number, handler)
    return replace(outcome, hardware=hardware(device))
