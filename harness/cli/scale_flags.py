"""The flags that say where and for how long jobs run."""

import math
from typing import TYPE_CHECKING, Annotated

import typer

from fsdbench.estimators import FsdError

if TYPE_CHECKING:
    from fsdbench.harness.engine.slurm import Slurm

Jobs = Annotated[
    int | None,
    typer.Option(min=1, help="Processes. Default: one a core, up to 8; with --slurm, no limit."),
]
Timeout = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="Stop a job that takes longer.")
]
UseSlurm = Annotated[bool, typer.Option("--slurm", help="Send the jobs to Slurm, as arrays.")]
Partition = Annotated[str | None, typer.Option(help="Slurm's partition. Default: Slurm's default.")]
Minutes = Annotated[
    int | None, typer.Option(min=1, metavar="MINUTES", help="For each Slurm job. Default: 120.")
]
Gpus = Annotated[
    int | None, typer.Option(min=1, help="For each Slurm job. Default: 1 with --device cuda.")
]
Gigabytes = Annotated[
    int | None, typer.Option(min=1, metavar="GB", help="For each Slurm job. Default: 8.")
]


def choose_slurm(
    slurm: bool,
    jobs: int | None,
    timeout: float | None,
    device: str,
    *,
    partition: str | None,
    time: int | None,
    gpus: int | None,
    memory: int | None,
) -> "Slurm | None":
    """Also refuses flags that would have no effect."""
    if timeout is not None and not 0 < timeout < math.inf:
        raise FsdError(f"--timeout takes a positive number of seconds, not {timeout:g}.")
    flags = {"partition": partition, "time": time, "gpus": gpus, "memory": memory}
    if not slurm:
        if given := [name for name, value in flags.items() if value is not None]:
            raise FsdError(f"--{given[0]} has no effect without --slurm.")
        return None
    if timeout is not None:
        raise FsdError("With --slurm, --time limits a job, in minutes. Leave --timeout out.")
    if gpus and device == "cpu":
        raise FsdError("--gpus has no effect without --device cuda.")
    if partition is not None and not all(c.isalnum() or c in "_-.," for c in partition or " "):
        raise FsdError(f"{partition!r} cannot name a partition.")
    from fsdbench.harness.engine.slurm import Slurm

    gpus = gpus or int(device != "cpu")
    return Slurm(partition, time or Slurm.minutes, gpus, memory or Slurm.gigabytes, jobs)
