"""One run: plan the experiments' jobs, execute them, and add their rows to the result folder."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, cast

from fsdbench.datasets import TaskSequence
from fsdbench.estimators.options import format_options
from fsdbench.harness.anchors import Anchor, Weights
from fsdbench.harness.architectures import Architecture
from fsdbench.harness.executor import execute
from fsdbench.harness.experiments import EXPERIMENTS, LEARNING, REMOVING
from fsdbench.harness.experiments.planning import Entry, Experiment
from fsdbench.harness.jobs import Row, digest
from fsdbench.harness.losses import score_name
from fsdbench.harness.methods import Method
from fsdbench.harness.profiles import Profile
from fsdbench.harness.provenance import provenance
from fsdbench.harness.results import Piece, add_pieces
from fsdbench.harness.store import JobStore
from fsdbench.harness.training import Training
from fsdbench.harness.tuned import TunedValues
from fsdbench.harness.worker import THREADS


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

    def anchor(self, seed: int) -> Anchor:
        training = Training(**self.profile.settings["anchor"])
        return Anchor(self.data, training, seed, self.device, self.architecture, self.weights)


def run(request: Request, folder: Path, store: JobStore, processes: int) -> list[Piece]:
    """Bring the folder's tables and `run.json` up to date. The folder must be claimed."""
    planned, settings = plan(request)
    record = _describe(request, settings)
    outcomes = execute([entry.job for entry in planned.values()], store, processes, request.plugins)
    record["anchors"] = list(_anchors(request, store))
    pieces = []
    for (table, seed, _), entry in planned.items():
        method, outcome = entry.method, outcomes[entry.job.key]
        columns = {
            "profile": request.profile.name,
            "dataset": request.data.name,
            "distance": entry.distance or request.distance,
            "estimator": method.name,
            "label": method.label,
            "options": format_options(method.options),
            "headline": method.label == method.name,
            "seed": seed,
        }
        origin = {"source": method.source[:12], "keeps_examples": method.keeps_examples}
        rows = store.read(entry.job).rows if outcome.status == "done" else []
        rows = [row for row in rows if row.pop("table", table) == table]
        pieces.append(Piece(table, columns, origin, outcome, rows, method))
    add_pieces(folder, pieces, digest(record)[:12], record)
    return pieces


def plan(request: Request) -> tuple[dict[tuple[str, int, str], Entry], dict[str, Any]]:
    """The entries by table, seed and label; and each table's settings, for the record."""
    planned = {}
    settings = {"anchor": request.profile.settings["anchor"]}
    for name in request.experiments:
        for seed in request.seeds:
            for entry in _plan(request, name, seed):
                table = entry.table or name
                planned[table, seed if entry.seed is None else entry.seed, entry.method.label] = (
                    entry
                )
                settings[table] = _written(request.profile, table if table in EXPERIMENTS else name)
    return planned, settings


def _plan(request: Request, name: str, seed: int) -> list[Entry]:
    own, experiment = _settings(request.profile, name), _experiment(name)
    if name in (*LEARNING, *REMOVING):
        return list(cast(Any, experiment).plan_request(own, request, seed))
    methods = [method for method in request.methods if method.takes_part_in(name)]
    if request.methods and not methods:
        return []
    return experiment.plan(own, request.anchor(seed), request.distance, methods)


def _experiment(name: str) -> Experiment:
    return cast(Experiment, import_module(f"fsdbench.harness.experiments.{name}"))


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
