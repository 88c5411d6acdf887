"""The `fsdbench` command. Heavy modules are imported by the commands that need them."""

import inspect
import io
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.files import require_writable
from fsdbench.harness.cli import scale_flags
from fsdbench.harness.cli.data_flags import MaxLength, TrustRemoteCode, with_reading_flags
from fsdbench.harness.cli.drift import drift
from fsdbench.harness.cli.measure import measure
from fsdbench.harness.cli.regressions import baseline, compare
from fsdbench.reports import ReportError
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

# Each worker holds torch and a copy of the data, about a gigabyte.
_MAX_DEFAULT_PROCESSES = 8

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
        typer.Option(help="Default: euclidean; kl for text; tuned in continual."),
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

    chosen = load_profile(profile)
    tuning = experiments is _TUNING

    from joblib import cpu_count

    from fsdbench.datasets.builtin.downloads import without_downloads
    from fsdbench.estimators.distances import Distance
    from fsdbench.harness.cli import selection
    from fsdbench.harness.experiments.continual.tuning import save
    from fsdbench.harness.planning.problem import Choice
    from fsdbench.harness.runs import paper_outputs
    from fsdbench.harness.runs.requests import default_experiments, plan_requests
    from fsdbench.harness.runs.results import claim, held_pieces, names_in_use, store_of
    from fsdbench.harness.runs.run import run_plans

    asked = _TUNING if tuning else list(map(paper_outputs.canonical, experiments or ()))
    cluster = scale_flags.choose_slurm(
        slurm, jobs, timeout, device, partition=partition, time=time, gpus=gpus, memory=memory
    )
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
        trust_remote_code=trust_remote_code,
    )
    plugins = selection.load_plugins(plugin or ())
    _warn(*plugins.warnings, *plugins.failures)
    values = tuned or out / "tuned.toml"
    given = {"estimators": estimators, "seeds": seeds, "distance": distance}
    parts = paper_outputs.parts_of(asked or default_experiments(chosen, choice, _warn))
    has_values = values.exists() or (tuned is not None and not tuning)
    held = held_pieces(out) if missing else frozenset()
    if held:
        _warn(f"The pieces in {out} count as done, whatever code or settings made them.")
    with without_downloads() if dry_run else nullcontext():
        plans = plan_requests(
            parts,
            chosen,
            choice,
            methods=selection.choose_methods(estimators, plugins, learners=True),
            seeds=chosen.seeds if seeds is None else selection.parse_seeds(seeds),
            distance=Distance("euclidean" if distance is None else distance).name,
            device=selection.parse_device(device, elsewhere=slurm),
            plugins=plugins.loaded,
            say=_warn,
            named=[name for name, value in given.items() if value is not None],
            tuned=values if has_values else None,
            names=names_in_use(out, values),
            held=held,
        )
    if dry_run:
        from fsdbench.harness.runs.dry_run import describe_jobs

        for line in describe_jobs(
            plans, store_of(out), "cpu" if slurm else plans[0].request.device
        ):
            print(printable(line))
        _warn(*plugins.failures)
        raise typer.Exit(1 if plugins.failures else 0)
    if tuning:
        require_writable(values)
    processes = jobs or min(cpu_count(), _MAX_DEFAULT_PROCESSES)
    with claim(out) as store:
        try:
            each = run_plans(plans, out, store, processes, timeout, cluster)
        except KeyboardInterrupt:
            _warn("Stopped. Finished jobs are kept, and the same command goes on from here.")
            raise typer.Exit(_INTERRUPTED) from None
        pieces = [piece for added in each for piece in added]
        warnings: list[str] = []
        for plan, added in zip(plans, each, strict=True) if tuning else ():
            searches = [
                (piece.method, piece.rows) for piece in added if piece.method and piece.rows
            ]
            warnings += save(plan.request, searches, values)
        report(out)
    for line in paper_outputs.output_files(asked, out):
        print(printable(line))
    if tuning:
        _warn(*warnings)
        print(printable(f"Tuned values: {values.resolve()}"))
    failed = sum(piece.outcome.status == "failed" for piece in pieces)
    if failed:
        _warn(f"{failed} of {len(pieces)} measurements failed.")
    if failed or plugins.failures:
        _warn(*plugins.failures)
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


@app.command()
def report(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Draw scores, figures and the page again from a result folder's tables."""
    from fsdbench.reports.build import build_report
    from fsdbench.reports.render.terminal import print_report

    print_report(build_report(folder))


@app.command("list")
def list_all(plugin: PluginFiles = None) -> None:
    """Show the estimators, distances, learners, experiments, data sets, networks and profiles."""
    from fsdbench.harness.cli.listing import print_listing
    from fsdbench.harness.cli.selection import load_plugins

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
    from fsdbench.estimators.core import conformance
    from fsdbench.harness.cli.selection import choose_methods, load_plugins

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
