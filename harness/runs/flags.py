"""The flags of `fsdbench run`, apart from those that choose the problem."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from loky import cpu_count

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.options import Count
from fsdbench.harness.engine.slurm import Slurm

# Each worker holds torch and a copy of the data, about a gigabyte.
_MAX_DEFAULT_PROCESSES = 8


@dataclass(frozen=True)
class Flags:
    """`fsdbench run --help` explains each."""

    profile: str = "quick"
    out: Path = Path("results")
    estimators: str | None = None
    seeds: str | None = None
    distance: str | None = None
    jobs: Count | None = None
    device: str = "cpu"
    plugin: Sequence[Path] = ()
    tuned: Path | None = None
    timeout: float | None = None
    slurm: bool = False
    partition: str | None = None
    time: Count | None = None
    gpus: Count | None = None
    memory: Count | None = None
    dry_run: bool = False
    missing: bool = False

    @property
    def processes(self) -> int:
        return self.jobs or min(cpu_count(), _MAX_DEFAULT_PROCESSES)

    @property
    def tuned_file(self) -> Path:
        return self.tuned or self.out / "tuned.toml"

    def cluster(self) -> Slurm | None:
        """Also refuses flags that would have no effect."""
        if self.timeout is not None and not 0 < self.timeout < math.inf:
            raise FsdError(f"--timeout takes a positive number of seconds, not {self.timeout:g}.")
        if not self.slurm:
            for name in ("partition", "time", "gpus", "memory"):
                if getattr(self, name) is not None:
                    raise FsdError(f"--{name} has no effect without --slurm.")
            return None
        if self.timeout is not None:
            raise FsdError("With --slurm, --time limits a job, in minutes. Leave --timeout out.")
        if self.gpus and self.device == "cpu":
            raise FsdError("--gpus has no effect without --device cuda.")
        partition = self.partition
        if partition is not None and not all(c.isalnum() or c in "_-.," for c in partition or " "):
            raise FsdError(f"{partition!r} cannot name a partition.")
        minutes, gigabytes = self.time or Slurm.minutes, self.memory or Slurm.gigabytes
        gpus = self.gpus or int(self.device != "cpu")
        return Slurm(partition, minutes, gpus, gigabytes, self.jobs)
