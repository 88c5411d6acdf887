"""Tuned values as data: those that ship in `tuned.toml`, and files that `fsdbench tune` writes.

[standard.split-mnist]
mixture = { strength = 3.16, distance = "kl", lr = 0.001, epochs = 6, source = "v1" }
"""

import dataclasses
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeAlias

import tomlkit
from pydantic import BaseModel, Field, TypeAdapter

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.errors import describe
from fsdbench.estimators.basics.files import replacing
from fsdbench.estimators.distances import Distance
from fsdbench.harness.engine.jobs import Row
from fsdbench.harness.experiments.continual.search import (
    Point,
    Tuned,
    best_of,
)
from fsdbench.harness.experiments.continual.setup import ConfiguredMethod
from fsdbench.harness.planning.experiment import Request
from fsdbench.harness.planning.methods import Method

SHIPPED = Path(__file__).parents[2] / "tuned.toml"

Key: TypeAlias = tuple[str, str, str]
"""The profile, the data set and the method's label."""

_HEADING = "# Written by `fsdbench tune`: [PROFILE.DATASET], and a line a method.\n"


class TunedValue(BaseModel, strict=True, extra="forbid"):
    strength: float = Field(ge=0, allow_inf_nan=False)
    distance: str | None = None
    temperature: float | None = None
    lr: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """None, here and for the epochs: the profile's."""
    epochs: int | None = Field(default=None, gt=0)
    authors: bool = False
    at_edge: bool = False
    source: str | None = None
    """The code that it was found for. None: it holds for any."""

    @classmethod
    def of(cls, method: Method, tuned: Tuned) -> Self:
        point = (
            tuned.point._replace(temperature=None) if tuned.point.temperature == 1 else tuned.point
        )
        source = method.source(point.distance)
        return cls(**point._asdict(), at_edge=tuned.at_edge, source=source)


_FILE = TypeAdapter(dict[str, dict[str, dict[str, TunedValue]]])


@dataclass(frozen=True)
class TunedValues:
    entries: dict[Key, TunedValue]

    @classmethod
    def read(cls, path: Path, renamed: Mapping[str, str] | None = None) -> Self:
        """Under today's names, if `renamed` has them. A value filed under those comes first."""
        try:
            content = _FILE.validate_python(tomllib.loads(path.read_text(encoding="utf-8-sig")))
        except (OSError, ValueError) as error:
            raise FsdError(f"Cannot read the tuned values in {path}: {describe(error)}") from error
        entries, today = dict[Key, TunedValue](), renamed or {}
        for profile, datasets in content.items():
            for dataset in sorted(datasets, key=lambda name: name in today):
                for label, entry in datasets[dataset].items():
                    entry.source = entry.source and today.get(entry.source, entry.source)
                    entries.setdefault((profile, today.get(dataset, dataset), label), entry)
        return cls(entries)

    def find(self, key: Key, configured: ConfiguredMethod) -> Tuned | None:
        """None too if the value was found for another version of the method."""
        (_, dataset, label), method, entry = key, configured.method, self.entries.get(key)
        if entry is None or entry.source not in (None, method.source(entry.distance)):
            return None
        schedule = {name: getattr(entry, name) for name in {"lr", "epochs"} - {*configured.fixed}}
        point = Point(entry.strength, authors=entry.authors, **schedule)
        if entry.authors and configured.authors is None:
            raise FsdError(f"The tuned value of {label} on {dataset} asks for unknown settings.")
        if method.is_learner:
            return Tuned(point, entry.at_edge)
        chosen: dict[str, Any] = {"distance": "euclidean", "temperature": 1.0}
        for name, default in chosen.items():
            asked, stored = configured.options.get(name), getattr(entry, name)
            chosen[name] = (asked or default) if stored is None else stored
            if asked not in (None, chosen[name]):
                raise FsdError(
                    f"The tuned value of {label} on {dataset} has the {name} {stored}, "
                    f"but {asked} was asked for."
                )
        try:
            Distance(chosen["distance"], chosen["temperature"])
        except FsdError as error:
            raise FsdError(f"In the tuned value of {label} on {dataset}: {error}") from error
        return Tuned(point._replace(**chosen), entry.at_edge)


def add_tuned_values(path: Path, entries: Mapping[Key, TunedValue]) -> None:
    """The file's other values and its comments stay as they are."""
    document = tomlkit.parse(path.read_text(encoding="utf-8-sig") if path.exists() else _HEADING)
    for (profile, dataset, label), entry in sorted(entries.items()):
        line = tomlkit.inline_table()
        line.update(entry.model_dump(exclude_defaults=True))
        document.setdefault(profile, {dataset: {}}).setdefault(dataset, {})[label] = line
    with replacing(path) as scratch:
        scratch.write_text(tomlkit.dumps(document), encoding="utf-8")


def save_searches(
    request: Request, searches: Iterable[tuple[Method, list[Row]]], path: Path
) -> list[str]:
    """Add each method's best trial to the file. Gives a warning for each at the edge."""
    entries, warnings = {}, []
    for method, trials in searches:
        if "strength" in method.learning:  # It was only tried.
            continue
        tuned = best_of(trials)
        entries[key_of(request, method)] = TunedValue.of(method, tuned)
        if tuned.at_edge:
            warnings.append(
                f"Warning: the best strength of {method.label} on {request.data.name}, "
                f"{tuned.point.strength:g}, lies at the edge of those tried."
            )
    add_tuned_values(path, entries)
    return warnings


def key_of(request: Request, method: Method) -> Key:
    """Under which a tuned value is filed. `--distance` counts as that option of the method."""
    if "distance" in request.named and not method.is_learner:
        method = dataclasses.replace(
            method, learning={"distance": request.distance} | method.learning
        )
    dataset = request.renamed.get(request.data.name, request.data.name)
    return request.profile.name, dataset, method.label
