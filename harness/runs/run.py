"""One run: plan the experiments' jobs, execute them, and add their rows to the result folder."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, TypeAlias, cast

from fsdbench.datasets import TaskSequence
from fsdbench.estimators.basics.options import format_options
from fsdbench.harness.architectures import Architecture
from fsdbench.harness.engine.executor import execute
from fsdbench.harness.engine.jobs import Row, digest
from fsdbench.harness.engine.provenance import provenance
from fsdbench.harness.engine.slurm import Slurm
from fsdbench.harness.engine.store import JobStore
from fsdbench.harness.engine.worker import THREADS, Outcome
from fsdbench.harness.experiments import EXPERIMENTS, LEARNING, REMOVING
from fsdbench.harness.experiments.continual.tuned import TunedValues
from fsdbench.harness.planning.experiment import Entry, Experiment
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.planning.profiles import Profile
from fsdbench.harness.runs.paper_outputs import Part
from fsdbench.harness.runs.results import Piece, PieceName, add_pieces
from fsdbench.harness.training.anchors import Anchor, Weights
from fsdbench.harness.training.loop import Training
from fsdbench.harness.training.losses import score_name
from fsdbench.reports.folder.reading import piece_key

Planned: TypeAlias = dict[tuple[str, int, str], Entry]
"""By table, seed and label."""


@dataclass(frozen=True)
class Request:
    experiments: Sequence[str]
    profile: Profile
    data: TaskSequence
    methods: Sequence[Method]
    seeds: Sequence[int]
    distance: str = "euclidean"
    device: str = "cpu"
    architecture: Architecture | None = None
    """None: the data set's own."""
    weights: Weights | None = None
    plugins: Sequence[Path] = ()
    named: Collection[str] = ()
    """Which of `estimators`, `seeds` and `distance` the user chose, rather than the defaults."""
    tuned: TunedValues | None = None
    """Values that come before the shipped ones."""
    parts: Sequence[Part] = ()
    """If there are any, only what one of them wants is run."""
    held: Collection[PieceName] = ()
    """Pieces that need not be run."""

    def anchor(self, seed: int) -> Anchor:
        training = Training(**self.profile.settings["anchor"])
        return Anchor(self.data, training, seed, self.device, self.architecture, self.weights)


def run(request: Request, folder: Path, store: JobStore, processes: int) -> list[Piece]:
    """Bring the folder's tables and `run.json` up to date. The folder must be claimed."""
    return run_together([request], folder, store, processes)[0]


def run_together(
    requests: Sequence[Request],
    folder: Path,
    store: JobStore,
    processes: int,
    timeout: float | None = None,
    slurm: Slurm | None = None,
) -> list[list[Piece]]:
    """`run` with all requests' jobs in one queue. Each one's rows are added once it is complete."""
    plans = [plan(request) for request in requests]
    # Described first, since the checkout may be edited during a long run.
    records = [_describe(request, own) for request, (_, own) in zip(requests, plans, strict=True)]
    added: dict[int, list[Piece]] = {}

    def add_complete(outcomes: dict[str, Outcome]) -> None:
        for index, (planned, _) in enumerate(plans):
            if index not in added and all(e.job.key in outcomes for e in planned.values()):
                record = records[index] | {"anchors": list(_anchors(requests[index], store))}
                added[index] = _pieces(requests[index], planned, outcomes, store)
                if slurm is not None:
                    record["hardware"] = _nodes(added[index], requests[index].device)
                add_pieces(folder, added[index], digest(record)[:12], record)

    jobs = [entry.job for planned, _ in plans for entry in planned.values()]
    plugins = list(dict.fromkeys(path for request in requests for path in request.plugins))
    execute(jobs, store, processes, plugins, timeout=timeout, slurm=slurm, so_far=add_complete)
    return [added[index] for index in range(len(requests))]


def _nodes(pieces: list[Piece], device: str) -> dict[str, str]:
    """What a cluster's jobs reported of their machines. Those from the store report nothing."""
    seen = [piece.outcome.hardware for piece in pieces if piece.outcome.hardware]
    return {
        name: "; ".join(sorted({str(own[name]) for own in seen})) or "not recorded"
        for name in ("processor", "cpu", "cores", "system")
    } | {"device": f"{device}, under Slurm"}


def _pieces(
    request: Request, planned: Planned, outcomes: dict[str, Outcome], store: JobStore
) -> list[Piece]:
    pieces = []
    for (table, seed, _), entry in planned.items():
        method, outcome = entry.method, outcomes[entry.job.key]
        origin = {"source": method.source[:12], "keeps_examples": method.keeps_examples}
        rows = store.read(entry.job).rows if outcome.status == "done" else []
        rows = [row for row in rows if row.pop("table", table) == table]
        pieces.append(Piece(table, _columns(request, entry, seed), origin, outcome, rows, method))
    return pieces


def _columns(request: Request, entry: Entry, seed: int) -> Row:
    method = entry.method
    return {
        "profile": request.profile.name,
        "dataset": request.data.name,
        "distance": entry.distance or request.distance,
        "estimator": method.name,
        "label": method.label,
        "options": format_options(method.options),
        "headline": method.label == method.name,
        "seed": seed,
    }


def plan(request: Request) -> tuple[Planned, dict[str, Any]]:
    """The entries, and each table's settings, for the record."""
    planned = {}
    settings = {"anchor": request.profile.settings["anchor"]}
    for name in request.experiments:
        for seed in request.seeds:
            for entry in _wanted(request, name, _plan(request, name, seed)):
                own_seed = seed if entry.seed is None else entry.seed
                for table in (entry.table or name, *entry.further_tables):
                    planned[table, own_seed, entry.method.label] = entry
                    source = table if table in EXPERIMENTS else name
                    settings[table] = _written(request.profile, source)
    return _without_held(request, planned) if request.held else planned, settings


def _without_held(request: Request, planned: Planned) -> Planned:
    """A job that runs replaces all its pieces. So does a search that a missing piece needs."""
    missing = [
        entry.job
        for (table, seed, _), entry in planned.items()
        if (table, piece_key(_columns(request, entry, seed))) not in request.held
    ]
    keys = {job.key for own in missing for job in (own, *own.needs())}
    return {name: entry for name, entry in planned.items() if entry.job.key in keys}


def _wanted(request: Request, name: str, entries: list[Entry]) -> list[Entry]:
    parts = [part for part in request.parts if part.experiment == name] or [Part(name)]
    named = "estimators" in request.named
    return [e for e in entries if any(p.wants(e.method, named) for p in parts)]


def _plan(request: Request, name: str, seed: int) -> list[Entry]:
    own, experiment = _settings(request.profile, name), _experiment(name)
    if name in (*LEARNING, *REMOVING):
        return list(cast(Any, experiment).plan_request(own, request, seed))
    methods = [method for method in request.methods if method.takes_part_in(name)]
    if request.methods and not methods:
        return []
    return experiment.plan(own, request.anchor(seed), request.distance, methods)


def _experiment(name: str) -> Experiment:
    family = "continual." if name in LEARNING else "influence." if name in REMOVING else ""
    module = family + ("experiment" if family == f"{name}." else name)
    return cast(Experiment, import_module(f"fsdbench.harness.experiments.{module}"))


def _settings(profile: Profile, name: str) -> Any:
    experiment = _experiment(name)
    used = {other: _settings(profile, other) for other in getattr(experiment, "USES", ())}
    return experiment.Settings(**profile.settings.get(name, {}), **used)


def _written(profile: Profile, name: str) -> dict[str, Any]:
    """The settings as the profile has them, for the record."""
    if name in LEARNING:  # Their other settings are in each row's options.
        return {key: profile.settings["continual"].get(key) for key in ("tasks", "tuning")}
    used = getattr(_experiment(name), "USES", ())
    return profile.settings[name] | {other: profile.settings[other] for other in used}


def _anchors(request: Request, store: JobStore) -> Iterator[Row]:
    """How well each seed's anchor does task 1."""
    for anchor in map(request.anchor, request.seeds):
        if store.has(anchor):
            yield {"seed": anchor.seed, **store.read(anchor).rows[0]}


def _describe(request: Request, settings: dict[str, Any]) -> dict[str, object]:
    data = request.data
    return {
        "profile": request.profile.name,
        "settings": settings,
        "seeds": list(request.seeds),
        "data": {"name": data.name, "network": data.network, "fingerprint": data.fingerprint},
        "score": score_name(data.loss),
        "notes": list(data.notes),
        **provenance(request.device, THREADS),
    }
