"""Finished jobs' results on disk, each in a file named by its key."""

import time
from dataclasses import dataclass
from pathlib import Path

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.archive import read_archive, write_archive
from fsdbench.estimators.basics.files import SCRATCH_PATTERN, replacing
from fsdbench.harness.engine.jobs import Checkpoint, Job, Result

SECONDS_PER_BYTE = 1e-7
"""The work that a checkpoint must save to be written: about ten times what writing takes."""


@dataclass(frozen=True)
class JobStore:
    folder: Path

    def open(self) -> None:
        """Create the folder, hidden from git, and clear what a killed run left half written."""
        if not (ignore := self.folder / ".gitignore").exists():
            with replacing(ignore) as scratch:
                scratch.write_text("*\n")
        for scratch in self.folder.glob(SCRATCH_PATTERN):
            scratch.unlink(missing_ok=True)

    def has(self, job: Job) -> bool:
        """Whether a result is stored. A damaged one counts as missing, and is made again."""
        try:
            self.read(job)
        except FsdError:
            return False
        return True

    def read(self, job: Job) -> Result:
        tensors, header = read_archive(self._path(job))
        return Result(header["rows"], tensors)

    def write(self, job: Job, result: Result) -> None:
        write_archive(self._path(job), result.tensors, {"kind": "job", "rows": result.rows})
        self.checkpoint(job).clear()

    def refusal(self, job: Job) -> str | None:
        """Why an earlier run skipped it. The same settings and code would be refused again."""
        try:
            return str(read_archive(self._path(job, "skipped"))[1]["reason"])
        except FsdError:
            return None

    def write_refusal(self, job: Job, reason: str) -> None:
        write_archive(self._path(job, "skipped"), {}, {"kind": "job", "reason": reason})

    def checkpoint(self, job: Job) -> Checkpoint:
        return _StoredCheckpoint(self._path(job, "unfinished"))

    def _path(self, job: Job, suffix: str = "safetensors") -> Path:
        return self.folder / f"{job.key}.{suffix}"


class _StoredCheckpoint(Checkpoint):
    def __init__(self, path: Path) -> None:
        self._path, self._written = path, time.monotonic()

    def read(self) -> Result:
        try:
            tensors, header = read_archive(self._path)
        except FsdError:  # There is none, or a damaged one.
            return Result()
        return Result(header["rows"], tensors)

    def write(self, progress: Result) -> None:
        nbytes = sum(tensor.nbytes for tensor in progress.tensors.values())
        if time.monotonic() - self._written >= nbytes * SECONDS_PER_BYTE:
            write_archive(self._path, progress.tensors, {"kind": "job", "rows": progress.rows})
            self._written = time.monotonic()

    def part(self, name: str) -> Checkpoint:
        return _StoredCheckpoint(self._path.with_suffix(f".{name}.unfinished"))

    def clear(self) -> None:
        for path in (self._path, *self._path.parent.glob(f"{self._path.stem}.*.unfinished")):
            path.unlink(missing_ok=True)
