"""The flags that say where and for how long jobs run."""

from typing import Annotated

import typer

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
