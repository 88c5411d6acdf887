"""Profiles: the data, seeds and settings of a run. Their values are in `profiles.toml`.

What a profile changes for one data set is in `overrides.toml`.
"""

import dataclasses
import tomllib
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, Self, TypeAlias

from fsdbench.estimators import FsdError

Settings: TypeAlias = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Profile:
    name: str
    dataset: str
    seeds: list[int]
    settings: Settings
    """For `anchor`, and for each experiment."""
    overrides: dict[str, Settings] = dataclasses.field(default_factory=dict)
    """By data set: the settings that differ there."""
    datasets: dict[str, str] = dataclasses.field(default_factory=dict)
    """By experiment: the data set, where it is not `dataset`."""

    def on(self, dataset: str) -> Self:
        """The profile with that data set's overrides applied."""
        changes = self.overrides.get(dataset, {})
        settings = {name: own | changes.get(name, {}) for name, own in self.settings.items()}
        return dataclasses.replace(self, settings=settings, overrides={})


def profiles() -> dict[str, Profile]:
    overrides, found = _read("overrides.toml"), {}
    for name, table in _read("profiles.toml").items():
        dataset, seeds, others = table.pop("dataset"), table.pop("seeds"), table.pop("datasets", {})
        found[name] = Profile(name, dataset, seeds, table, overrides.get(name, {}), others)
    return found


def load_profile(name: str) -> Profile:
    known = profiles()
    if name not in known:
        raise FsdError.unknown("profile", name, known)
    return known[name]


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads(files("fsdbench.harness").joinpath(name).read_text(encoding="utf-8"))
