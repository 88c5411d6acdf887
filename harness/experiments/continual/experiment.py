"""Continual learning: every method through one sequence of tasks (Tables 1, 2 and 8)."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.options import format_options
from fsdbench.harness.engine.jobs import Checkpoint, Cost, Job, Result, Row
from fsdbench.harness.experiments.continual.first_task import FirstTask
from fsdbench.harness.experiments.continual.search import (
    SEED,
    Budget,
    Search,
    Tuned,
    best_of,
    point_of,
)
from fsdbench.harness.experiments.continual.setup import (
    AUTHORS,
    ConfiguredMethod,
    ContinualSetup,
    Measured,
)
from fsdbench.harness.experiments.continual.tuned import (
    SHIPPED,
    TunedValues,
    key_of,
)
from fsdbench.harness.learners import LEARNERS
from fsdbench.harness.learners.interface import Diverged, Learner
from fsdbench.harness.planning.experiment import Entry, Experiment, Request, register_experiment
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.planning.profiles import Profile
from fsdbench.harness.planning.selection import read_method


@dataclass(frozen=True, eq=False)
class ContinualJob(Job):
    """Takes one method through a task sequence."""

    setup: ContinualSetup
    configured: ConfiguredMethod
    tuned: Tuned | Search | None
    """None: the method has no strength."""
    chosen_by: str

    def needs(self) -> list[Job]:
        return [self.tuned] if isinstance(self.tuned, Search) else []

    @property
    def title(self) -> str:
        return f"{self.configured.method.label} on {self.setup.data.name}, seed {self.setup.seed}"

    @property
    def planned(self) -> ConfiguredMethod:
        """With its schedule, as far as that is known before any search."""
        if isinstance(self.tuned, Tuned):
            return self.tuned.point.configure(self.configured)
        return self.configured

    def cost(self) -> Cost:
        return self.planned.cost(self.setup)

    def prepare(self, needed: tuple[Result, ...]) -> tuple[Learner, Tuned | None]:
        tuned = best_of(needed[0].rows) if isinstance(self.tuned, Search) else self.tuned
        learner = (
            self.configured.learner() if tuned is None else tuned.point.learner(self.configured)
        )
        return learner, tuned


@dataclass(frozen=True, eq=False)
class ContinualRun(ContinualJob):
    """One row of `continual`, and the accuracy matrix. It resumes at a task boundary."""

    @property
    def first_task(self) -> FirstTask | None:
        if isinstance(self.tuned, Search) and not self.tuned.budget.only_strength:
            return None
        given = self.setup, self.planned
        return FirstTask.plain(*given) or FirstTask.for_any_strength(*given)

    def needs(self) -> list[Job]:
        return [*super().needs(), *filter(None, [self.first_task])]

    def cost(self) -> Cost:
        return self.planned.cost(self.setup, trained=self.first_task is not None)

    def run(self, *needed: Result) -> Result:
        return self.resume(Checkpoint(), *needed)

    def resume(self, checkpoint: Checkpoint, *needed: Result) -> Result:
        learner, tuned = self.prepare(needed)
        setup, saved = self.setup, checkpoint.read()
        matrix, tasks = list(saved.rows), setup.scenario.tasks
        stages = setup.stages(
            learner,
            setup.placed(saved.tensors),
            matrix[-1]["learned"] if matrix else 0,
            trained=setup.placed(needed[-1].tensors) if self.first_task else None,
            checkpoint=checkpoint,
        )
        del saved
        try:
            for state, rows in stages:
                matrix += rows
                if rows[0]["learned"] < tasks:
                    checkpoint.write(Result(matrix, state))
            outcome = {"diverged": False, **summarize(matrix)}
        except Diverged:
            outcome = {
                "diverged": True,
                **dict.fromkeys(("accuracy", "backward_transfer", "nbytes")),
            }
        choice = dict.fromkeys(("strength", "penalty_distance", "temperature"))
        if tuned is not None:
            choice = {name: tuned.point.columns[name] for name in choice}
        used = self.configured if tuned is None else tuned.point.configure(self.configured)
        row = {
            "method": self.configured.method.name,
            "scenario": "multi-head" if setup.data.multi_head else "single-head",
            "network": setup.architecture.name,
            "tasks": tasks,
            "epochs": learner.epochs,
            **choice,
            "chosen_by": self.chosen_by,
            "at_edge": tuned is not None and tuned.at_edge,
            **outcome,
            "lr": learner.lr,
            "rate_searched": tuned is not None and tuned.point.lr is not None,
            "authors": tuned is not None and tuned.point.authors,
            "used_options": format_options(used.shown.options),
        }
        cells = [{"table": "continual_matrix", **cell} for cell in matrix]
        return Result([{"table": "continual", **row}, *cells])


def summarize(matrix: list[Row]) -> Row:
    """With R[i, j] the accuracy on task j after task i, and T tasks (Appendix E.2):

    accuracy = mean of R[T, j];  backward transfer = mean over j < T of R[T, j] − R[j, j].
    """
    r = {(cell["learned"], cell["task"]): cell["accuracy"] for cell in matrix}
    last = matrix[-1]["learned"]
    known = last > 1 and None not in r.values()
    return {
        "accuracy": fmean(r[last, j] for j in range(1, last + 1)),
        "backward_transfer": fmean(r[last, j] - r[j, j] for j in range(1, last)) if known else None,
        "nbytes": matrix[-1]["nbytes"],
    }


@register_experiment("continual")
@dataclass(frozen=True)
class Continual(Experiment):
    """Accuracy and memory when tasks are learned in turn (Tables 1, 2 and 8)."""

    order = 7
    only_if_named = True  # A method that has no tuned value would first need a search.
    takes_learners = True

    options: dict[str, Any]
    """For every method that has an option of that name."""
    tuning: dict[str, Any]
    """The fields of `Budget`."""
    methods: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By name, or by `name/variant`: options of that method alone."""
    seeds: dict[str, int] = field(default_factory=dict)
    """By label: how many of the profile's seeds it gets. Variants run only if they are here."""
    other_seeds: int | None = None
    """How many seeds each of the other built-in methods gets. None: all."""
    tasks: int | None = None
    measured: dict[str, Any] = field(default_factory=dict)
    """The fields of `Measured`."""

    @classmethod
    def from_profile(cls, profile: Profile) -> Self:
        """Subclasses have the same settings."""
        return cls(**profile.settings["continual"])

    @classmethod
    def record(cls, profile: Profile) -> dict[str, Any]:
        """The other settings are in each row's options."""
        return {key: profile.settings["continual"].get(key) for key in ("tasks", "tuning")}

    def plan(self, request: Request, seed: int) -> Iterator[Entry]:
        for entry in self.entries(ContinualRun, request, seed):
            yield entry
            if entry.table is None:
                yield dataclasses.replace(entry, table="continual_matrix")

    def remarks(self, request: Request, entries: Sequence[Entry]) -> Iterator[str]:
        """Which tuned values are not where the user may expect them."""
        labels: dict[str, dict[str, None]] = defaultdict(dict)
        for job in (entry.job for entry in entries):
            if isinstance(job, ContinualJob):
                labels[job.chosen_by][job.configured.method.label] = None
        where = f"for {request.data.name} in the {request.profile.name} profile"
        if _tuned_file(request) and (names := ", ".join(labels["shipped"])):
            yield f"The tuned file has no value {where}, so these take the shipped ones: {names}."
        if names := ", ".join(labels["search"]):
            yield f"These have no tuned value {where}, so a search comes first: {names}."

    def entries(self, kind: type[ContinualJob], request: Request, seed: int) -> Iterator[Entry]:
        """A job of that kind for each method, after a search for those that have no tuned value."""
        paths = {"file": _tuned_file(request), "shipped": SHIPPED}
        files = {
            name: TunedValues.read(path, request.renamed) for name, path in paths.items() if path
        }
        for configured in self.configured_methods(request, seed):
            tuned: Tuned | Search | None = None
            chosen_by, key = "", key_of(request, configured.method)
            if "strength" in configured.options and configured.is_penalized:
                chosen_by = "user" if "strength" in configured.method.learning else "profile"
                tuned = Tuned(point_of(configured.learner(), configured))
            elif _will_refuse(configured, request):
                tuned, chosen_by = Tuned(point_of(configured.learner(), configured)), "profile"
            elif configured.is_penalized:
                for name, values in files.items():
                    if tuned is None:
                        tuned, chosen_by = values.find(key, configured), name
                if tuned is None:
                    entry = self.search(request, configured)
                    assert isinstance(entry.job, Search)
                    tuned, chosen_by = entry.job, "search"
                    yield entry
            job = kind(self._setup(request, configured, seed), configured, tuned, chosen_by)
            searched = isinstance(tuned, Search) or (tuned and tuned.point.lr is not None)
            forms = configured.shown, configured.shown_if_searched
            yield Entry(forms[bool(searched)], job, distance=_distance(request), replaces=forms)

    def search(self, request: Request, configured: ConfiguredMethod) -> Entry:
        job = Search.of(self._setup(request, configured, SEED), configured, Budget(**self.tuning))
        shown, distance = configured.shown_if_searched, _distance(request)
        return Entry(shown, job, "tuning", SEED, distance, replaces=(configured.shown,))

    def configured_methods(self, request: Request, seed: int) -> Iterator[ConfiguredMethod]:
        """Those to which the profile gives this seed, unless the user has said otherwise."""
        methods = {method.label: method for method in request.methods}
        if "estimators" not in request.named:
            methods |= {label: read_method(label) for label in self.seeds if label not in methods}
        shared = dict(self.options)
        if "size" in shared:  # The bytes of the rivals' coreset in float32.
            shared["budget"] = 4 * request.data.features * shared["size"]
        if "distance" in request.named:
            shared["distance"] = request.distance
        for label, method in methods.items():
            distance = method.learning.get("distance")
            if distance is not None and distance != shared.get("distance", distance):
                raise FsdError(f"{label} contradicts --distance {request.distance}.")
            count = self.seeds.get(label, self.other_seeds if method.is_built_in else None)
            if count == 0 and "estimators" not in request.named:
                continue
            if count is None or "seeds" in request.named or seed in request.seeds[: max(1, count)]:
                yield self._configured(method, shared, request)

    def _configured(
        self, method: Method, shared: dict[str, Any], request: Request
    ) -> ConfiguredMethod:
        options = self._options_of(method, request)
        configured = ConfiguredMethod.of(method, shared, options)
        if self.tuning.get("only_strength"):
            return dataclasses.replace(configured, fixed=("epochs", "lr"))
        theirs = self.methods.get(f"{method.name}/{AUTHORS}", {}) if method.is_built_in else {}
        # What the user has asked for stays. A variant keeps what makes it one, such as its size.
        asked = {*method.written, *method.learning, *shared.keys() & {"distance"}}
        if not theirs or "strength" in configured.options or asked & theirs.keys():
            return configured
        own = self.methods.get(f"{method.name}/{method.learning.get('variant')}", {})
        return dataclasses.replace(
            configured, authors=ConfiguredMethod.of(method, shared, options | theirs | own)
        )

    def _options_of(self, method: Method, request: Request) -> dict[str, Any]:
        options = self.methods.get(method.name, {}) if method.is_built_in else {}
        if "variant" not in method.learning:
            return options
        variants = {
            name.partition("/")[2]: changes
            for name, changes in self.methods.items()
            if name.startswith(f"{method.name}/")
        }
        if (variant := str(method.learning["variant"])) not in variants:
            kind = f"variant of {method.name} on {request.data.name}"
            raise FsdError.unknown(kind, variant, variants)
        theirs = variants[AUTHORS] if variant.startswith(f"{AUTHORS}-") else {}
        return options | theirs | variants[variant]

    def _setup(self, request: Request, configured: ConfiguredMethod, seed: int) -> ContinualSetup:
        setup = ContinualSetup(
            request.data, request.architecture, seed, request.device, request.weights, self.tasks
        )
        if configured.network is None and request.architecture.name == request.data.network:
            setup = dataclasses.replace(setup, measured=Measured(**self.measured))
        return setup.with_network(configured.network)


def _will_refuse(configured: ConfiguredMethod, request: Request) -> bool:
    """Whether the run is known to end as a skip, so that no search is needed for it."""
    method, data = configured.method, request.data
    if data.multi_head or not (method.is_learner and LEARNERS.find(method.name).is_told_the_task):
        return False
    return len(data.examples(1, "train").labels.unique()) < data.classes


def _tuned_file(request: Request) -> Path | None:
    """The user's values, which come before the shipped ones. A file that they name must exist."""
    path = request.options.tuned_file
    return path if "tuned" in request.named or path.exists() else None


def _distance(request: Request) -> str:
    return request.distance if "distance" in request.named else "tuned"


@register_experiment("tuning")
class Tuning(Continual):
    """What `fsdbench tune` runs: a search for each method of `continual`, even a tuned one.

    A method whose strength the user has set gets one trial, just as it would be run.
    """

    listed = False

    @classmethod
    def datasets(cls, profile: Profile) -> list[str]:
        return Continual.datasets(profile)

    def plan(self, request: Request, seed: int) -> Iterator[Entry]:
        for configured in self.configured_methods(request, seed):
            if "strength" not in configured.method.learning:
                if configured.is_penalized and "strength" not in configured.options:
                    yield self.search(request, configured)
            elif "estimators" in request.named:
                yield self._trial(request, configured)

    def _trial(self, request: Request, configured: ConfiguredMethod) -> Entry:
        strengths, share = [configured.learner().strength], self.tuning["validation_share"]
        budget = Budget(1, strengths, share, 1.0, distances=["euclidean"], only_strength=True)
        job = Search.of(self._setup(request, configured, SEED), configured, budget)
        return Entry(configured.shown, job, "tuning", SEED, _distance(request))

    def remarks(self, request: Request, entries: Sequence[Entry]) -> Iterator[str]:
        if (path := request.options.tuned_file).exists():
            TunedValues.read(path)  # A fault in it shows now, not after the searches.
        if not entries and "estimators" in request.named:
            raise FsdError(f"On {request.data.name}, none of these methods has a strength to tune.")
        return super().remarks(request, entries)
