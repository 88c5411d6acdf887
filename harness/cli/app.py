"""The `fsdbench` command. Heavy modules are imported by the commands that need them."""

import io
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from fsdbench.estimators import FsdError
from fsdbench.harness.cli.commands import heavy_imports, with_flags
from fsdbench.harness.cli.measure import drift, measure, merge
from fsdbench.harness.cli.regressions import baseline, compare
from fsdbench.harness.cli.reporting import figure, report, table
from fsdbench.harness.options import RunOptions
from fsdbench.harness.planning.profiles import load_profile
from fsdbench.harness.terminal import show, warn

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

_INTERRUPTED = 130  # As shells have it for Ctrl-C.


@app.command()
@with_flags(RunOptions)
def run(options: RunOptions) -> None:
    """Run experiments and write the report. Run it again to resume."""
    load_profile(options.profile)  # A wrong name is refused before the slow imports.
    with heavy_imports():
        from fsdbench.harness.runs.run import run

    _carry_out(run, options)


# Tuning has a fixed seed, and needs every search for its file.
@app.command()
@with_flags(RunOptions, without=("experiments", "seeds", "missing", "against", "fits", "published"))
def tune(options: RunOptions) -> None:
    """Search each method's strength and distance for continual, on validation data."""
    with heavy_imports():
        from fsdbench.harness.runs.run import tune

    _carry_out(tune, options)


def _carry_out(work: Callable[[RunOptions], list[str]], options: RunOptions) -> None:
    try:
        failures = work(options)
    except KeyboardInterrupt:
        warn("Stopped. Finished jobs are kept, and the same command goes on from here.")
        raise typer.Exit(_INTERRUPTED) from None
    if failures:
        warn(*failures)
        raise typer.Exit(1)


app.command()(measure)
app.command()(drift)
app.command()(merge)
app.command()(compare)
app.command()(baseline)
app.command()(report)
app.command()(figure)
app.command()(table)


@app.command("list")
def list_all(plugin: PluginFiles = None) -> None:
    """Show the estimators, distances, learners, experiments, data sets, networks and profiles."""
    with heavy_imports():
        from fsdbench.harness.cli.listing import print_listing
        from fsdbench.harness.planning.selection import load_plugins

    plugins = load_plugins(plugin or ())
    print_listing()
    warn(*plugins.messages)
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
    with heavy_imports():
        from fsdbench.estimators import create
        from fsdbench.estimators.checks import conformance
        from fsdbench.harness.planning.selection import choose_methods, load_plugins

    plugins = load_plugins(plugin or ())
    warn(*plugins.messages)
    failed = bool(plugins.failures)
    for method in choose_methods(names or None, plugins.loaded):
        findings = conformance.check(create(method.name, **method.options))
        statuses = [finding.status for finding in findings]
        failed |= "failed" in statuses
        verdict = "FAILED" if "failed" in statuses else "ok"
        print(f"{method.label}: {verdict}, {statuses.count('passed')} checks passed")
        for finding in findings:
            if finding.status != "passed":
                show(f"  {finding.status}: {finding.check} ({finding.distance}). {finding.message}")
    if failed:
        raise typer.Exit(1)


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 when done, 1 when a job or a check failed, and 2 on any error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For terminals without UTF-8.
    try:
        app(arguments, prog_name="fsdbench")
    except (FsdError, OSError) as error:
        warn(f"Error: {error}")
        sys.exit(2)
    except Exception:  # Python's own 1 would read as a check that failed.
        warn(traceback.format_exc().rstrip())
        sys.exit(2)
