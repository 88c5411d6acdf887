"""Runs: from their experiments' jobs, through the engine, to rows in the result folder."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from fsdbench.estimators.basics.options import format_options
from fsdbench.harness.engine.executor import execute
from fsdbench.harness.engine.jobs import Row, digest
from fsdbench.harness.engine.provenance import provenance
from fsdbench.harness.engine.slurm import Slurm
from fsdbench.harness.engine.store import JobStore
from fsdbench.harness.engine.worker import THREADS, Outcome
from fsdbench.harness.planning.experiment import Request
from fsdbench.harness.runs.plans import Plan
from fsdbench.harness.runs.results import Piece, add_pieces
from fsdbench.harness.training.loop import score_name


def run_plans(
    plans: Sequence[Plan],
    folder: Path,
    store: JobStore,
    processes: int,
    timeout: float | None = None,
    slurm: Slurm | None = None,
    show_main: Callable[[list[Piece]], None] = lambda pieces: None,
) -> list[list[Piece]]:
    """All the plans' jobs share one queue, and each plan's rows are added once it is complete.

    The folder must be claimed. If the first plan is the main comparison, it runs before the others,
    and `show_main` gets its pieces while they are still to come.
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
                    record["hardware"] = _nodes(pieces, plan.request.device)
                add_pieces(folder, pieces, digest(record)[:12], record, plan.request.names.former)
                is_new = not all(piece.outcome.was_stored for piece in pieces)
                if not index and main and is_new and any(job.key not in outcomes for job in jobs):
                    show_main(pieces)

    jobs = [job for plan in plans for job in plan.jobs]
    plugins = list(dict.fromkeys(path for plan in plans for path in plan.request.plugins))
    main = plans[0].jobs if plans[0].runs_first and slurm is None else []
    execute(
        jobs,
        store,
        processes,
        plugins,
        timeout=timeout,
        slurm=slurm,
        so_far=add_complete,
        first=main,
    )
    return [added[index] for index in range(len(plans))]


def _pieces(plan: Plan, outcomes: dict[str, Outcome], store: JobStore) -> Iterator[Piece]:
    for (table, seed, _), entry in plan.entries.items():
        method, outcome = entry.method, outcomes[entry.job.key]
        columns = plan.columns(entry, seed)
        source = method.source(
            plan.request.names, columns["distance"], method.learning.get("distance")
        )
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
        **provenance(request.device, THREADS),
    }
