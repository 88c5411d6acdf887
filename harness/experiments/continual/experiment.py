"""Continual learning: every method through one sequence of tasks (Tables 1, 2 and 8)."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from fsdbench.estimators import FsdError
from fsdbench.harness.experiments.continual.jobs import ContinualJob, ContinualRun
from fsdbench.harness.experiments.continual.methods import ConfiguredMethod, read_method
from fsdbench.harness.experiments.continual.search import SEED, Budget, Point, Search, Tuned
from fsdbench.harness.experiments.continual.setup import ContinualSetup
from fsdbench.harness.experiments.continual.tuned import SHIPPED, TunedValues
from fsdbench.harness.planning.experiment import Entry
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.runs.run import Request


@dataclass(frozen=True)
class Settings:
    options: dict[str, Any]
    """For every method that has an option of that name."""
    tuning: dict[str, Any]
    """The fields of `Budget`."""
    methods: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By name, or by `name/variant`: options of that method alone."""
    seeds: dict[str, int] = field(default_factory=dict)
    """By label: how many of the profile's seeds it gets. Variants run only if they are here."""
    other_seeds: int | None = None
    """The same for the other built-in methods. None: all."""
    tasks: int | None = None


def plan_request(settings: Settings, request: Request, seed: int) -> Iterator[Entry]:
    for entry in attempts(ContinualRun, settings, request, seed):
        yield entry
        if entry.table is None:
            yield dataclasses.replace(entry, table="continual_matrix")


def attempts(
    kind: type[ContinualJob], settings: Settings, request: Request, seed: int
) -> Iterator[Entry]:
    """A job of that kind for each method, after a search for those that have no tuned value."""
    shipped = TunedValues.read(SHIPPED)
    for entrant in entrants(settings, request, seed):
        course = _course(settings, request, entrant, seed)
        tuned: Tuned | Search | None = None
        chosen_by, key = "", key_of(request, entrant.method)
        if "strength" in entrant.options and entrant.is_penalized:
            learner = entrant.learner()
            chosen_by = "user" if "strength" in entrant.method.learning else "profile"
            rest = (getattr(learner, name, None) for name in ("distance", "temperature"))
            tuned = Tuned(Point(learner.strength, *rest))
        elif entrant.is_penalized:
            for source, values in (("file", request.tuned), ("shipped", shipped)):
                if tuned is None and values is not None:
                    tuned, chosen_by = values.find(key, entrant), source
            if tuned is None:
                entry = search(settings, request, entrant)
                assert isinstance(entry.job, Search)
                tuned, chosen_by = entry.job, "search"
                yield entry
        job = kind(course, entrant, tuned, chosen_by)
        yield Entry(entrant.shown, job, distance=_distance(request))


def search(settings: Settings, request: Request, entrant: ConfiguredMethod) -> Entry:
    job = Search.of(_course(settings, request, entrant, SEED), entrant, Budget(**settings.tuning))
    return Entry(entrant.shown, job, "tuning", SEED, _distance(request))


def remarks(request: Request, entries: Iterable[Entry]) -> Iterator[str]:
    """What to tell before a run: which values are not where the user may expect them."""
    labels: dict[str, dict[str, None]] = defaultdict(dict)
    for job in (entry.job for entry in entries):
        if isinstance(job, ContinualJob):
            labels[job.chosen_by][job.entrant.method.label] = None
    where = f"for {request.data.name} in the {request.profile.name} profile"
    if request.tuned is not None and labels["shipped"]:
        names = ", ".join(labels["shipped"])
        yield f"The file of tuned values has none {where}, so these take the shipped ones: {names}."
    if labels["search"]:
        names = ", ".join(labels["search"])
        yield f"These have no tuned value {where}, so a search comes first: {names}."


def key_of(request: Request, method: Method) -> tuple[str, str, str]:
    """Under which a tuned value is filed. `--distance` counts as that option of the method."""
    if "distance" in request.named and not method.is_learner:
        method = dataclasses.replace(
            method, learning={"distance": request.distance} | method.learning
        )
    return request.profile.name, request.data.name, method.label


def entrants(settings: Settings, request: Request, seed: int) -> Iterator[ConfiguredMethod]:
    """Those whose cell the profile fills with this seed, unless the user has said otherwise."""
    methods = {method.label: method for method in request.methods if not method.is_control}
    if "estimators" not in request.named:
        methods |= {label: read_method(label) for label in settings.seeds if label not in methods}
    shared = dict(settings.options)
    if "size" in shared:  # The bytes of the rivals' coreset in float32.
        shared["budget"] = 4 * request.data.features * shared["size"]
    if "distance" in request.named:
        shared["distance"] = request.distance
    for label, method in methods.items():
        own = method.learning.get("distance")
        if own is not None and own != shared.get("distance", own):
            raise FsdError(f"{label} contradicts --distance {request.distance}.")
        count = settings.seeds.get(label, settings.other_seeds if method.is_built_in else None)
        if count == 0 and "estimators" not in request.named:
            continue
        if count is None or "seeds" in request.named or seed in request.seeds[: max(1, count)]:
            yield ConfiguredMethod.of(method, shared, _own_options(settings, request, method))


def _own_options(settings: Settings, request: Request, method: Method) -> dict[str, Any]:
    own = settings.methods.get(method.name, {}) if method.is_built_in else {}
    if "variant" not in method.learning:
        return own
    variants = {
        name.partition("/")[2]: options
        for name, options in settings.methods.items()
        if name.startswith(f"{method.name}/")
    }
    variant = str(method.learning["variant"])
    if variant not in variants:
        raise FsdError.unknown(
            f"variant of {method.name} on {request.data.name}", variant, variants
        )
    return own | variants[variant]


def _course(
    settings: Settings, request: Request, entrant: ConfiguredMethod, seed: int
) -> ContinualSetup:
    architecture = request.anchor(seed).architecture
    assert architecture is not None
    course = ContinualSetup(
        request.data, architecture, seed, request.device, request.weights, settings.tasks
    )
    return course.with_network(entrant.network)


def _distance(request: Request) -> str:
    return request.distance if "distance" in request.named else "tuned"
