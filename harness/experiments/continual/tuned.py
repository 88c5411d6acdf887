"""Tuned values as data: those that ship in `tuned.toml`, and files that `fsdbench tune` writes.

[standard.split-mnist]
mixture = { strength = 3.16, distance = "kl", temperature = 2.0 }
"""

import json
import math
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeAlias

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.files import replacing
from fsdbench.estimators.distances import Distance
from fsdbench.harness.experiments.continual.methods import ConfiguredMethod
from fsdbench.harness.experiments.continual.search import Point, Tuned
from fsdbench.harness.planning.methods import Method

SHIPPED = Path(__file__).parents[2] / "tuned.toml"

Key: TypeAlias = tuple[str, str, str]
"""The profile, the data set and the method's label."""

_KINDS: dict[str, tuple[type, ...]] = {
    "strength": (int, float),
    "distance": (str,),
    "temperature": (int, float),
    "at_edge": (bool,),
    "source": (str,),
}


@dataclass(frozen=True)
class TunedValues:
    entries: dict[Key, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise FsdError(f"Cannot read the tuned values in {path}: {error}") from error
        entries = {}
        for profile, datasets in content.items():
            for dataset, methods in _table(path, profile, datasets).items():
                for label, entry in _table(path, f"{profile}.{dataset}", methods).items():
                    where = f"{profile}.{dataset}.{label}"
                    entries[profile, dataset, label] = _checked(path, where, entry)
        return cls(entries)

    def find(self, key: Key, entrant: ConfiguredMethod) -> Tuned | None:
        """None too if the value was found for another version of a plugin."""
        entry, method = self.entries.get(key), entrant.method
        if entry is None or entry.get("source", method.source[:12]) != method.source[:12]:
            return None
        point = Point(float(entry["strength"]))
        if not method.is_learner:
            chosen: dict[str, Any] = {"distance": "euclidean", "temperature": 1.0}
            for name, default in chosen.items():
                asked = entrant.options.get(name)
                chosen[name] = entry.get(name, asked or default)
                if asked not in (None, chosen[name]):
                    raise FsdError(
                        f"The tuned value of {key[2]} on {key[1]} has the {name} {chosen[name]}, "
                        f"but {asked} was asked for."
                    )
            point = Point(point.strength, chosen["distance"], float(chosen["temperature"]))
        return Tuned(point, entry.get("at_edge", False))

    def add(self, key: Key, method: Method, tuned: Tuned) -> None:
        entry = tuned.point.options
        if entry.get("temperature") == 1:
            del entry["temperature"]
        if tuned.at_edge:
            entry["at_edge"] = True
        if not method.is_built_in:
            entry["source"] = method.source[:12]
        self.entries[key] = entry

    def write(self, path: Path) -> None:
        lines = ["# Written by `fsdbench tune`: [PROFILE.DATASET], and a line a method."]
        table = None
        for (profile, dataset, label), entry in sorted(self.entries.items()):
            if table != (table := (profile, dataset)):
                lines += ["", f"[{_name(profile)}.{_name(dataset)}]"]
            values = ", ".join(f"{name} = {json.dumps(value)}" for name, value in entry.items())
            lines.append(f"{_name(label)} = {{ {values} }}")
        with replacing(path) as scratch:
            scratch.write_text("\n".join(lines) + "\n", encoding="utf-8")


def _name(text: str) -> str:
    return text if re.fullmatch(r"[A-Za-z0-9_-]+", text) else json.dumps(text, ensure_ascii=False)


def _table(path: Path, where: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise FsdError(
            f"{path}: {where} must be a table. Under [PROFILE.DATASET], write "
            "METHOD = { strength = 1.0 }."
        )
    return value


def _checked(path: Path, where: str, value: object) -> dict[str, Any]:
    entry = _table(path, where, value)
    try:
        for name, given in entry.items():
            if name not in _KINDS:
                raise FsdError.unknown("key", name, _KINDS)
            if type(given) not in _KINDS[name]:
                raise FsdError(f"{given!r} is of the wrong type for {name}.")
        if not 0 <= entry.get("strength", -1) < math.inf:
            raise FsdError("It needs a strength: a finite number from 0 up.")
        Distance(entry.get("distance", "kl"), entry.get("temperature", 1))
    except FsdError as error:
        raise FsdError(f"{path}, {where}: {error}") from error
    return entry
