"""A whole run, for the command line and for Python alike: plan, execute, report."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext

from fsdbench.datasets.builtin.downloads import without_downloads
from fsdbench.estimators.basics.files import require_writable
from fsdbench.estimators.distances import Distance
from fsdbench.harness.experiments.continual.tuned import save
from fsdbench.harness.planning import selection
from fsdbench.harness.planning.problem import Choice
from fsdbench.harness.planning.profiles import Profile, load_profile
from fsdbench.harness.runs import paper_outputs
from fsdbench.harness.runs.dry_run import describe_jobs
from fsdbench.harness.runs.flags import Flags
from fsdbench.harness.runs.plans import Plan, default_experiments, plan_requests
from fsdbench.harness.runs.reporting import show_report
from fsdbench.harness.runs.results import Piece, claim, held_pieces, names_in_use, store_of
from fsdbench.harness.runs.run import run_plans
from fsdbench.reports.render.text import printable

TUNING = ("tuning",)
"""In place of the experiments, for `fsdbench tune`."""


def launch(experiments: Sequence[str], choice: Choice, flags: Flags) -> list[str]:
    """Returns a message for each kind of failure. Bad input raises before any job has run."""
    profile, is_tuning = load_profile(flags.profile), experiments is TUNING
    asked = TUNING if is_tuning else list(map(paper_outputs.canonical, experiments))
    cluster, plugins, out = flags.cluster(), selection.load_plugins(flags.plugin), flags.out
    warn(*plugins.warnings, *plugins.failures)
    with without_downloads() if flags.dry_run else nullcontext():
        plans = _plan(asked, profile, choice, flags, plugins)
    if flags.dry_run:
        _say(*describe_jobs(plans, store_of(out), "cpu" if cluster else plans[0].request.device))
        return plugins.failures
    if is_tuning:
        require_writable(flags.tuned_file)

    def show_main(pieces: list[Piece]) -> None:
        show_report(out, pieces)
        warn("The other experiments follow. The page will be updated when they are done.")

    with claim(out) as store:
        each = run_plans(plans, out, store, flags.processes, flags.timeout, cluster, show_main)
        cautions: list[str] = []
        for plan, added in zip(plans, each, strict=True) if is_tuning else ():
            found = [(piece.method, piece.rows) for piece in added if piece.method and piece.rows]
            cautions += save(plan.request, found, flags.tuned_file)
        show_report(out, next(filter(None, each), []))
    _say(*paper_outputs.output_files(asked, out))
    if is_tuning:
        warn(*cautions)
        _say(f"Tuned values: {flags.tuned_file.resolve()}")
    statuses = [piece.outcome.status for added in each for piece in added]
    failed = [f"{statuses.count('failed')} of {len(statuses)} measurements failed."]
    return (failed if "failed" in statuses else []) + plugins.failures


def _plan(
    asked: Sequence[str], profile: Profile, choice: Choice, flags: Flags, plugins: selection.Plugins
) -> list[Plan]:
    parts = paper_outputs.subsets_of(asked or default_experiments(profile, choice, warn))
    has_values = flags.tuned_file.exists() or (flags.tuned is not None and asked is not TUNING)
    held = held_pieces(flags.out) if flags.missing else frozenset()
    if held:
        warn(f"The pieces in {flags.out} count as done, whatever code or settings made them.")
    return plan_requests(
        parts,
        profile,
        choice,
        methods=selection.choose_methods(flags.estimators, plugins, learners=True),
        seeds=profile.seeds if flags.seeds is None else selection.parse_seeds(flags.seeds),
        distance=Distance("euclidean" if flags.distance is None else flags.distance).name,
        device=selection.parse_device(flags.device, elsewhere=flags.slurm),
        plugins=plugins.loaded,
        say=warn,
        named=[n for n in ("estimators", "seeds", "distance") if getattr(flags, n) is not None],
        tuned=flags.tuned_file if has_values else None,
        names=names_in_use(flags.out, flags.tuned_file),
        held=held,
    )


def warn(*messages: str) -> None:
    for message in messages:
        print(printable(message), file=sys.stderr)


def _say(*lines: str) -> None:
    for line in lines:
        print(printable(line))
