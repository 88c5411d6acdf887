"""A whole run, for the command line and for Python alike: plan, execute, record, report."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

from loky import cpu_count

from fsdbench.datasets.builtin.downloads import without_downloads
from fsdbench.estimators import Estimator
from fsdbench.estimators.basics.files import require_writable
from fsdbench.estimators.basics.options import format_options
from fsdbench.estimators.basics.plugins import loaded_plugins
from fsdbench.harness.engine.executor import execute
from fsdbench.harness.engine.jobs import Row, digest
from fsdbench.harness.engine.provenance import provenance
from fsdbench.harness.engine.slurm import Slurm
from fsdbench.harness.engine.store import JobStore
from fsdbench.harness.engine.worker import THREADS, Outcome
from fsdbench.harness.experiments.continual.tuned import save_searches
from fsdbench.harness.options import RunOptions
from fsdbench.harness.planning.experiment import Request
from fsdbench.harness.planning.selection import Plugins, load_plugins
from fsdbench.harness.runs.dry_run import describe_jobs
from fsdbench.harness.runs.paper_outputs import canonical, output_files
from fsdbench.harness.runs.plans import Plan, make_plans
from fsdbench.harness.runs.results import (
    Piece,
    add_pieces,
    add_published,
    claim,
    published_folder,
    store_of,
)
from fsdbench.harness.runs.rivals import describe_verdicts
from fsdbench.harness.terminal import show, warn
from fsdbench.harness.training.loop import score_name
from fsdbench.reports.folder.reading import read_manifest
from fsdbench.reports.render.terminal import print_all, print_report
from fsdbench.reports.results import Results

# Each worker holds torch and a copy of the data, about a gigabyte.
_MAX_DEFAULT_PROCESSES = 8
_FOLLOWING = "The other experiments follow. The page will be updated when they are done."

Given: TypeAlias = str | Estimator | type[Estimator]


def run_experiments(
    experiments: str | Sequence[str] | None = None,
    *,
    estimators: Given | Sequence[Given] | None = None,
    out: str | PathLike[str] = "results",
    profile: str = "quick",
    seeds: str | Iterable[int] | None = None,
    jobs: int | None = None,
    **flags: Any,
) -> Results | None:
    """Run experiments and write the report. Call it again to resume.

    A job that fails costs the others nothing: it gives a warning, and is among the result's
    `notes`. With `dry_run=True` the jobs are only listed, and None is returned.

    Args:
        experiments: Such as "fidelity", or figures and tables such as "figure-3a". None: all.
        estimators: Names such as "ntk[size=50|200]", instances or classes. None: all known.
        out: The result folder to add to.
        profile: "quick", "standard" or "paper".
        seeds: A list of them, not a count. None: the profile's.
        jobs: The number of processes. None: one for each core, up to 8.
        **flags: The other flags of `fsdbench run`, with underscores, such as `against`.
    """
    flags |= {"estimators": estimators, "out": out, "profile": profile, "seeds": seeds}
    options = RunOptions.of(experiments=experiments, jobs=jobs, **flags)
    # Workers need the files that `load_plugin` has run here.
    for failure in run(replace(options, plugin=(*options.plugin, *loaded_plugins()))):
        warnings.warn(failure, stacklevel=2)
    return None if options.dry_run else Results(options.out)


def run(options: RunOptions) -> list[str]:
    """Returns a message for each kind of failure. Bad input raises before any job has run."""
    names = list(map(canonical, options.experiments))
    plans, plugins, slurm = _prepare(names, options)
    if options.dry_run:
        return plugins.failures
    with claim(options.out) as store:
        if options.published:
            _start_from_published(options)
        added = _run_plans(plans, options, plugins, store, slurm)
        show_report(options.out, next(filter(None, added), []))
    show(*output_files(names, options.out))
    if options.against:
        print_all(describe_verdicts(plans, options, plugins.loaded))
    return _failures(added) + plugins.failures


def _start_from_published(options: RunOptions) -> None:
    add_published(options.out)
    profiles = {piece["profile"] for piece in read_manifest(published_folder())["pieces"]}
    if options.profile not in profiles:
        warn(
            f"The published results are of the {' and '.join(sorted(profiles))} profile. Those of "
            f"the {options.profile} profile get chapters of their own beside them."
        )


def tune(options: RunOptions) -> list[str]:
    """Runs each method's search, and adds its best values to the tuned file. Otherwise as `run`."""
    plans, plugins, slurm = _prepare(["tuning"], options)
    if options.dry_run:
        return plugins.failures
    require_writable(options.tuned_file)
    with claim(options.out) as store:
        added, cautions = _run_plans(plans, options, plugins, store, slurm), []
        for plan, pieces in zip(plans, added, strict=True):
            found = [(piece.method, piece.rows) for piece in pieces if piece.method and piece.rows]
            cautions += save_searches(plan.request, found, options.tuned_file)
        show_report(options.out, next(filter(None, added), []))
    warn(*cautions)
    show(f"Tuned values: {options.tuned_file.resolve()}")
    return _failures(added) + plugins.failures


def show_report(folder: Path, latest: Sequence[Piece]) -> None:
    """Write the page, and print the part of it that has these pieces."""
    from fsdbench.reports.build import build_report  # Slow to import, and a dry run needs none.

    tables = {
        (one.experiment, one.columns["profile"], one.columns["dataset"], one.columns["distance"])
        for one in latest
    }
    print_report(build_report(folder, latest=sorted(tables)))


def _prepare(names: Sequence[str], options: RunOptions) -> tuple[list[Plan], Plugins, Slurm | None]:
    """Loads and checks all that is needed. In a dry run, it lists the jobs."""
    slurm, plugins = _cluster(options), load_plugins(options.plugin)
    warn(*plugins.messages)
    with without_downloads() if options.dry_run else nullcontext():
        plans = make_plans(names, options, plugins.loaded)
    if options.dry_run:
        show(*describe_jobs(plans, store_of(options.out), "cpu" if slurm else options.device))
    return plans, plugins, slurm


def _cluster(options: RunOptions) -> Slurm | None:
    if not options.slurm:
        return None
    minutes, gigabytes = options.time or Slurm.minutes, options.memory or Slurm.gigabytes
    gpus = options.gpus or int(options.device != "cpu")
    return Slurm(options.partition, minutes, gpus, gigabytes, options.jobs)


def _failures(added: list[list[Piece]]) -> list[str]:
    statuses = [piece.outcome.status for pieces in added for piece in pieces]
    failed = statuses.count("failed")
    return [f"{failed} of {len(statuses)} measurements failed."] if failed else []


def _run_plans(
    plans: Sequence[Plan],
    options: RunOptions,
    plugins: Plugins,
    store: JobStore,
    slurm: Slurm | None,
) -> list[list[Piece]]:
    """All the plans' jobs share one queue, and each plan's rows are added once it is complete.

    If the first plan is the main comparison, it is run and shown before the others start.
    """
    # Described first, since the checkout may be edited during a long run.
    records = [_describe(plan) for plan in plans]
    added: dict[int, list[Piece]] = {}

    def add_complete(outcomes: dict[str, Outcome]) -> None:
        for index, plan in enumerate(plans):
            if index not in added and all(job.key in outcomes for job in plan.jobs):
                record = records[index] | {"anchors": list(_anchors(plan.request, store))}
                added[index] = pieces = list(_pieces(plan, outcomes, store))
                if slurm is not None:
                    record["hardware"] = _nodes(pieces, options.device)
                add_pieces(options.out, pieces, digest(record)[:12], record, plan.request.renamed)
                is_new = not all(piece.outcome.was_stored for piece in pieces)
                if not index and main and is_new and any(job.key not in outcomes for job in jobs):
                    show_report(options.out, pieces)
                    warn(_FOLLOWING)

    jobs = [job for plan in plans for job in plan.jobs]
    main = plans[0].jobs if plans[0].runs_first and slurm is None else []
    execute(
        jobs,
        store,
        options.jobs or min(cpu_count(), _MAX_DEFAULT_PROCESSES),
        plugins.loaded,
        timeout=options.timeout,
        slurm=slurm,
        so_far=add_complete,
        first=main,
    )
    return [added[index] for index in range(len(plans))]


def _pieces(plan: Plan, outcomes: dict[str, Outcome], store: JobStore) -> Iterator[Piece]:
    for (table, seed, _), entry in plan.entries.items():
        method, outcome = entry.method, outcomes[entry.job.key]
        columns = plan.columns(entry, seed)
        source = method.source(columns["distance"], method.learning.get("distance"))
        origin = {"source": source, "keeps_examples": method.keeps_examples}
        rows = store.read(entry.job).rows if outcome.status == "done" else []
        rows = [row for row in rows if row.pop("table", table) == table]
        replaces = [format_options(other.options) for other in entry.replaces]
        yield Piece(table, columns, origin, outcome, rows, method, replaces)


def _nodes(pieces: list[Piece], device: str) -> dict[str, str]:
    """What a cluster's jobs reported of their machines. Those from the store report nothing."""
    nodes = [piece.outcome.hardware for piece in pieces if piece.outcome.hardware]
    return {
        name: "; ".join(sorted({str(node[name]) for node in nodes})) or "not recorded"
        for name in ("processor", "cpu", "cores", "system")
    } | {"device": f"{device}, under Slurm"}


def _anchors(request: Request, store: JobStore) -> Iterator[Row]:
    """How well each seed's anchor does task 1."""
    for anchor in map(request.anchor, request.seeds):
        if store.has(anchor):
            yield {"seed": anchor.seed, **store.read(anchor).rows[0]}


def _describe(plan: Plan) -> dict[str, object]:
    request, data = plan.request, plan.request.data
    return {
        "profile": request.profile.name,
        "settings": plan.settings,
        "seeds": list(request.seeds),
        "data": {"name": data.name, "network": data.network, "fingerprint": data.fingerprint},
        "score": score_name(data),
        "notes": list(data.notes),
        "plugins": list(dict.fromkeys(map(str, request.options.plugin))),
        **provenance(request.device, THREADS),
    }
