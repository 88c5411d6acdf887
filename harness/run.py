"""One run: plan the experiments' jobs, execute them, and add their rows to the result folder."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import cast

from fsdbench.datasets import TaskSequence
from fsdbench.estimators.options import format_options
from fsdbench.harness.anchors import Anchor, Weights
from fsdbench.harness.architectures import Architecture
from fsdbench.harness.executor import execute
from fsdbench.harness.experiments.planning import Entry, Experiment
from fsdbench.harness.jobs import Row, digest
from fsdbench.harness.losses import score_name
from fsdbench.harness.methods import Method
from fsdbench.harness.profiles import Profile
from fsdbench.harness.provenance import provenance
from fsdbench.harness.results import Piece, add_pieces
from fsdbench.harness.store import JobStore
from fsdbench.harness.training import Training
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

    def anchor(self, seed: int) -> Anchor:
        training = Training(**self.profile.settings["anchor"])
        return Anchor(self.data, training, seed, self.device, self.architecture, self.weights)


def run(request: Request, folder: Path, store: JobStore, processes: int) -> list[Piece]:
    """Bring the folder's tables and `run.json` up to date. The folder must be claimed."""
    planned = [
        (experiment, seed, entry)
        for experiment in request.experiments
        for seed in request.seeds
        for entry in _plan(request, experiment, seed)
    ]
    record = _describe(request)
    outcomes = execute([entry.job for _, _, entry in planned], store, processes, request.plugins)
    record["anchors"] = list(_anchors(request, store))
    pieces = []
    for experiment, seed, entry in planned:
        method, outcome = entry.method, outcomes[entry.job.key]
        columns = {
            "profile": request.profile.name,
            "dataset": request.data.name,
            "distance": request.distance,
            "estimator": method.name,
            "label": method.label,
            "options": format_options(method.options),
            "headline": not method.written,
            "seed": seed,
        }
        origin = {"source": method.source[:12], "keeps_examples": method.keeps_examples}
        rows = store.read(entry.job).rows if outcome.status == "done" else []
        pieces.append(Piece(experiment, columns, origin, outcome, rows))
    add_pieces(folder, pieces, digest(record)[:12], record)
    return pieces


def _plan(request: Request, name: str, seed: int) -> list[Entry]:
    experiment = cast(Experiment, import_module(f"fsdbench.harness.experiments.{name}"))
    own = experiment.Settings(**request.profile.settings[name])
    return experiment.plan(own, request.anchor(seed), request.distance, request.methods)


def _anchors(request: Request, store: JobStore) -> Iterator[Row]:
    """How well each seed's anchor does task 1."""
    for anchor in map(request.anchor, request.seeds):
        if store.has(anchor):
            yield {"seed": anchor.seed, **store.read(anchor).rows[0]}


def _describe(request: Request) -> dict[str, object]:
    data, settings = request.data, request.profile.settings
    return {
        "profile": request.profile.name,
        "settings": {name: settings[name] for name in ("anchor", *request.experiments)},
        "seeds": list(request.seeds),
        "data": {"name": data.name, "network": data.network, "fingerprint": data.fingerprint},
        "score": score_name(data.loss),
        "notes": list(data.notes),
        **provenance(request.device, THREADS),
    }
