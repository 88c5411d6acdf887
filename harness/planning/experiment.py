"""What an experiment implements, and what it is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self, TypeVar

from fsdbench.datasets import TaskSequence
from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.registry import Registry
from fsdbench.harness.architectures import Architecture
from fsdbench.harness.engine.jobs import Job
from fsdbench.harness.options import RunOptions
from fsdbench.harness.planning.methods import Control, Method
from fsdbench.harness.planning.profiles import Profile
from fsdbench.harness.training.anchors import Anchor, Weights
from fsdbench.harness.training.loop import Training


@dataclass(frozen=True)
class Request:
    """What the user asked for, on one data set."""

    profile: Profile
    data: TaskSequence
    architecture: Architecture
    methods: Sequence[Method]
    seeds: Sequence[int]
    distance: str = "euclidean"
    weights: Weights | None = None
    options: RunOptions = field(default_factory=RunOptions)
    """As they were given. The fields above say what they come to on this data set."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """Today's name for each former one that the result folder or the tuned file has."""

    @property
    def device(self) -> str:
        return self.options.device

    @property
    def named(self) -> set[str]:
        """The options that the user set, such as `estimators`, `seeds` or `distance`."""
        return self.options.given

    def anchor(self, seed: int) -> Anchor:
        """The job that gives the network after task 1. All experiments share it."""
        settings = dict(self.profile.settings["anchor"])
        head_only, network = settings.pop("head_only", False), (self.architecture, self.weights)
        return Anchor(self.data, Training(**settings), seed, self.device, *network, head_only)


@dataclass(frozen=True)
class Entry:
    """The job that gives one method's rows of the experiment's table, for one seed."""

    method: Method
    job: Job
    table: str | None = None
    """Where the rows go, if not to the table that is named after the experiment.

    A job that fills several tables names one in each row, under the key `table`.
    """
    seed: int | None = None
    """For the rows, if it is not the one that is being planned."""
    distance: str | None = None
    """For the rows, if it is not the request's."""
    further_tables: tuple[str, ...] = ()
    replaces: tuple[Method, ...] = ()
    """The method with other options, whose rows are outdated by these."""


@dataclass(frozen=True)
class Experiment(ABC):
    """A subclass's fields are its settings, which a profile has under the experiment's name.

    A field whose type is another experiment gets that one, with its settings.
    """

    order: ClassVar[int] = 100
    """Its place in lists and runs."""

    runs_first: ClassVar[bool] = False
    """Whether it belongs to the main comparison, which is run and shown before the others."""

    equalizes_bytes: ClassVar[bool] = False
    """Whether the profile's `equal_bytes` join its methods, if the user names none."""

    listed: ClassVar[bool] = True
    """Whether `fsdbench run` offers it."""

    only_if_named: ClassVar[bool] = False
    """Whether it is too costly to run unasked on data or networks that the profile lacks."""

    fixed_data: ClassVar[bool] = False
    """Whether it keeps the profile's data and network, whatever the user chose."""

    min_tasks: ClassVar[int] = 2
    """How many tasks the data must have."""

    takes_learners: ClassVar[bool] = False
    """Whether continual learners take part, beside the estimators."""

    controls: ClassVar[Sequence[type[Control]]] = ()
    """Its methods that are neither estimators nor learners."""

    @abstractmethod
    def plan(self, request: Request, seed: int) -> Iterable[Entry]:
        """The jobs of one seed.

        Args:
            request: The data, the network, and the methods that can take part.
            seed: One of `request.seeds`.
        """

    def remarks(self, request: Request, entries: Sequence[Entry]) -> Iterable[str]:
        """What to tell the user before these entries run. Raises `FsdError` if they cannot."""
        return ()

    @classmethod
    def admits(cls, method: Method) -> bool:
        if method.control is not None:
            return method.control in cls.controls
        return cls.takes_learners or not method.only_learns

    @classmethod
    def datasets(cls, profile: Profile) -> list[str]:
        return profile.datasets_of(EXPERIMENTS.name_of(cls)) or [profile.dataset]

    @classmethod
    def from_profile(cls, profile: Profile) -> Self:
        name = EXPERIMENTS.name_of(cls)
        others = {key: kind.from_profile(profile) for key, kind in cls._built_on().items()}
        try:
            return cls(**profile.settings.get(name, {}), **others)
        except TypeError as error:
            raise FsdError(f"The settings [{profile.name}.{name}] do not fit: {error}") from error

    @classmethod
    def record(cls, profile: Profile) -> dict[str, Any]:
        """The settings as `run.json` has them."""
        others = {key: kind.record(profile) for key, kind in cls._built_on().items()}
        return profile.settings.get(EXPERIMENTS.name_of(cls), {}) | others

    @classmethod
    def _built_on(cls) -> dict[str, type["Experiment"]]:
        classes = {f.name: f.type for f in fields(cls) if isinstance(f.type, type)}
        return {name: kind for name, kind in classes.items() if issubclass(kind, Experiment)}


EXPERIMENTS: Registry[type[Experiment]] = Registry(
    "experiment", package="fsdbench.harness.experiments", recurse=True
)

Kind = TypeVar("Kind", bound=type[Experiment])


def register_experiment(name: str) -> Callable[[Kind], Kind]:
    """Class decorator that adds an experiment.

    Args:
        name: What `fsdbench run` calls it. Its table of settings and its raw table have it too.
    """
    return EXPERIMENTS.class_decorator(name, Experiment)


def listed_experiments() -> dict[str, type[Experiment]]:
    ordered = sorted(EXPERIMENTS.available().items(), key=lambda item: item[1].order)
    return {name: kind for name, kind in ordered if kind.listed}


def controls() -> dict[str, type[Control]]:
    return {c.name: c for kind in listed_experiments().values() for c in kind.controls}
