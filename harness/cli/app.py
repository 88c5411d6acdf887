"""The `fsdbench` command. Heavy modules are imported by the commands that need them."""

import inspect
import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fsdbench.estimators import FsdError
from fsdbench.harness.cli import scale_flags
from fsdbench.harness.cli.data_flags import MaxLength, TrustRemoteCode, with_reading_flags
from fsdbench.harness.cli.drift import drift
from fsdbench.harness.cli.measure import measure
from fsdbench.harness.cli.regressions import baseline, compare
from fsdbench.harness.cli.reporting import figure, report
from fsdbench.reports.errors import ReportError
from fsdbench.reports.render.text import printable

if TYPE_CHECKING:
    from fsdbench.datasets.readers.reading import ReadOptions

app = typer.Typer(
    help="Compare estimators of function space distance (FSD) with the truth.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

PluginFiles = Annotated[
    list[Path] | None,
    typer.Option(
        "--plugin",
        metavar="FILE",
        help="Registers methods, distances, data sets or networks. Repeatable.",
    ),
]

_TUNING = ["tuning"]
_INTERRUPTED = 130  # As shells have it for Ctrl-C.


@app.command()
@with_reading_flags
def run(
    experiments: Annotated[
        list[str] | None,
        typer.Argument(
            help="Experiments such as fidelity, or figures and tables of the papers such as "
            "figure-3a. `fsdbench list` shows them. Default: all."
        ),
    ] = None,
    profile: Annotated[str, typer.Option(help="quick, standard or paper.")] = "quick",
    out: Annotated[Path, typer.Option(help="The result folder to add to.")] = Path("results"),
    data_dir: Annotated[
        Path | None, typer.Option(help="Where real data lies. Default: ~/.cache/fsdbench.")
    ] = None,
    dataset: Annotated[str | None, typer.Option(help="Data in place of the profile's.")] = None,
    estimators: Annotated[
        str | None, typer.Option(help="Such as 'bgln-s[samples=64],ntk'. Default: all.")
    ] = None,
    seeds: Annotated[str | None, typer.Option(help="A list such as 20,21, not a count.")] = None,
    distance: Annotated[
        str | None,
        typer.Option(
            help="Default: euclidean; kl for text and Hugging Face classifiers; tuned in continual."
        ),
    ] = None,
    jobs: scale_flags.Jobs = None,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
    plugin: PluginFiles = None,
    network: Annotated[
        str | None, typer.Option(help="A registered network in place of the data set's.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.py:FACTORY", help="Your network. Or a pretrained model's folder or name."
        ),
    ] = None,
    max_length: MaxLength = None,
    mask_key: Annotated[
        str | None, typer.Option(metavar="none", help="Count a chat's prompts too.")
    ] = None,
    trust_remote_code: TrustRemoteCode = False,
    float64: Annotated[bool, typer.Option("--float64", help="Run it in double precision.")] = False,
    anchor: Annotated[
        str | None, typer.Option(metavar="CKPT", help="Weights for task 1. Default: train them.")
    ] = None,
    key: Annotated[
        str | None, typer.Option(help="Where the weights are in the checkpoint. Or CKPT:KEY.")
    ] = None,
    unpickle: Annotated[
        bool, typer.Option("--unpickle", help="Let the checkpoint run code. If you trust it.")
    ] = False,
    data: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Your task 1: arrays, a table, images or text."),
    ] = None,
    later: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Task 2, and so on. Repeatable. Default: derived."),
    ] = None,
    loss: Annotated[
        str | None, typer.Option(help="cross-entropy, binary or squared. Default: by the shapes.")
    ] = None,
    tuned: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Tuned strengths. Default: tuned.toml in --out."),
    ] = None,
    timeout: scale_flags.Timeout = None,
    slurm: scale_flags.UseSlurm = False,
    partition: scale_flags.Partition = None,
    time: scale_flags.Minutes = None,
    gpus: scale_flags.Gpus = None,
    memory: scale_flags.Gigabytes = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the jobs and their cost, and run none.")
    ] = False,
    missing: Annotated[
        bool, typer.Option("--missing", help="Run only the pieces that --out lacks.")
    ] = False,
    *,
    reading: "ReadOptions",
) -> None:
    """Run experiments and write the report. Run it again to resume."""
    from fsdbench.harness.planning.profiles import load_profile

    load_profile(profile)  # A wrong name is refused before the slow imports.

    from fsdbench.harness.planning.problem import Choice
    from fsdbench.harness.runs.flags import Flags
    from fsdbench.harness.runs.launch import TUNING, launch

    choice = Choice(
        dataset=dataset,
        data_dir=data_dir,
        data=data,
        later=tuple(later or ()),
        reading=reading,
        loss=loss,
        network=network,
        model=model,
        float64=float64,
        anchor=anchor,
        key=key,
        unpickle=unpickle,
        max_length=max_length,
        mask_key=mask_key,
        trust_remote_code=trust_remote_code,
    )
    flags = Flags(
        profile=profile,
        out=out,
        estimators=estimators,
        seeds=seeds,
        distance=distance,
        jobs=jobs,
        device=device,
        plugin=plugin or (),
        tuned=tuned,
        timeout=timeout,
        slurm=slurm,
        partition=partition,
        time=time,
        gpus=gpus,
        memory=memory,
        dry_run=dry_run,
        missing=missing,
    )
    try:
        failures = launch(TUNING if experiments is _TUNING else experiments or (), choice, flags)
    except KeyboardInterrupt:
        _warn("Stopped. Finished jobs are kept, and the same command goes on from here.")
        raise typer.Exit(_INTERRUPTED) from None
    if failures:
        _warn(*failures)
        raise typer.Exit(1)


def tune(**flags: Any) -> None:
    """Search each method's strength and distance for continual, on validation data."""
    run(experiments=_TUNING, **flags)


# The flags of `run`. Tuning has a fixed seed, though, and needs every search for its file.
_FLAGS = inspect.signature(run).parameters
tune.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [flag for name, flag in _FLAGS.items() if name not in ("experiments", "seeds", "missing")]
)
app.command()(tune)
app.command()(measure)
app.command()(drift)
app.command()(compare)
app.command()(baseline)
app.command()(report)
app.command()(figure)


@app.command("list")
def list_all(plugin: PluginFiles = None) -> None:
    """Show the estimators, distances, learners, experiments, data sets, networks and profiles."""
    from fsdbench.harness.cli.listing import print_listing
    from fsdbench.harness.planning.selection import load_plugins

    plugins = load_plugins(plugin or ())
    print_listing()
    _warn(*plugins.warnings, *plugins.failures)
    if plugins.failures:
        raise typer.Exit(1)


@app.command()
def check(
    names: Annotated[
        list[str] | None, typer.Argument(help="Estimators, with any options. Default: all.")
    ] = None,
    plugin: PluginFiles = None,
) -> None:
    """Check that estimators keep the interface's promises."""
    from fsdbench.estimators import create
    from fsdbench.estimators.checks import conformance
    from fsdbench.harness.planning.selection import choose_methods, load_plugins

    plugins = load_plugins(plugin or ())
    _warn(*plugins.warnings, *plugins.failures)
    failed = bool(plugins.failures)
    for method in choose_methods(",".join(names) if names else None, plugins):
        findings = conformance.check(create(method.name, **method.options))
        statuses = [finding.status for finding in findings]
        failed |= "failed" in statuses
        verdict = "FAILED" if "failed" in statuses else "ok"
        print(f"{method.label}: {verdict}, {statuses.count('passed')} checks passed")
        for finding in findings:
            if finding.status != "passed":
                line = f"  {finding.status}: {finding.check} ({finding.distance}). "
                print(printable(line + finding.message))
    if failed:
        raise typer.Exit(1)


def _warn(*messages: str) -> None:
    for message in messages:
        print(printable(message), file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 when done, 1 when a job or a check failed, and 2 on a wrong call or input."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For terminals without UTF-8.
    try:
        app(arguments, prog_name="fsdbench")
    except (FsdError, ReportError, OSError) as error:
        _warn(f"Error: {error}")
        sys.exit(2)
