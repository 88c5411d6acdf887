"""Finished jobs' results on disk, each in a file named by its key."""

from dataclasses import dataclass
from pathlib import Path

from fsdbench.estimators import FsdError
from fsdbench.estimators.archive import read_archive, write_archive
from fsdbench.harness.jobs import Job, Result


@dataclass(frozen=True)
class JobStore:
    folder: Path

    def open(self) -> None:
        """Create the folder, hidden from git, and clear what a killed run left half written."""
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / ".gitignore").write_text("*\n")
        for scratch in self.folder.glob(".*.partial"):
            scratch.unlink(missing_ok=True)

    def has(self, job: Job) -> bool:
        """Whether a sound result is stored. A damaged one counts as missing, and is made again."""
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

    def _path(self, job: Job) -> Path:
        return self.folder / f"{job.key}.safetensors"
