"""Profiles: the data, seeds and settings of a run. Their values are in `profiles.toml`.

What a profile changes for one data set is in `overrides.toml`, and for continual learning in
`continual.toml`.
"""

import copy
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
    """A table for `anchor`, one for `methods`, and one for each experiment."""
    overrides: dict[str, Settings] = dataclasses.field(default_factory=dict)
    """By data set: the settings that differ there."""
    datasets: dict[str, str] = dataclasses.field(default_factory=dict)
    """By experiment: the data set, where it is not `dataset`."""
    sequences: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    """By experiment: the data sets, where it runs on several."""

    def datasets_of(self, experiment: str) -> list[str]:
        """Empty where the experiment takes the common `dataset`."""
        single = [self.datasets[experiment]] if experiment in self.datasets else []
        return self.sequences.get(experiment, single)

    def on(self, dataset: str) -> Self:
        """The profile with that data set's overrides applied."""
        changes = self.overrides.get(dataset, {})
        settings = {
            name: _merged(table, changes.get(name, {})) for name, table in self.settings.items()
        }
        return dataclasses.replace(self, settings=settings, overrides={})


def profiles() -> dict[str, Profile]:
    overrides, continual, found = _read("overrides.toml"), _read("continual.toml"), {}
    overrides = {
        name: {key: _inherited(own, key) for key in own} for name, own in overrides.items()
    }
    tables = _read("profiles.toml")
    shared = tables.pop("every")
    for name, own in tables.items():
        table = _merged(copy.deepcopy(shared), own)
        dataset, seeds, others = table.pop("dataset"), table.pop("seeds"), table.pop("datasets", {})
        sequences, changes = table.pop("sequences"), overrides.get(name, {})
        for other in ("standard", "quick"):  # These data sets suit no profile's usual settings.
            own_methods = {
                key: t for key, t in overrides[other].items() if "only" in t.get("methods", ())
            }
            changes = copy.deepcopy(own_methods) | changes
        table["continual"] = _merged(continual["every"]["all"], continual[name]["all"])
        for data in (continual["every"].keys() | continual[name].keys()) - {"all"}:
            merged = _merged(*(_inherited(continual[part], data) for part in ("every", name)))
            changes.setdefault(data, {})["continual"] = merged
        found[name] = Profile(name, dataset, seeds, table, changes, others, sequences)
    return found


def load_profile(name: str) -> Profile:
    known = profiles()
    if name not in known:
        raise FsdError.unknown("profile", name, known)
    return known[name]


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Tables within the two are merged too."""
    tables = [key for key in changes if isinstance(base.get(key), dict)]
    return base | changes | {key: _merged(base[key], changes[key]) for key in tables}


def _inherited(tables: dict[str, Any], name: str) -> dict[str, Any]:
    """A table that says `like = OTHER` starts from that one."""
    table = dict(tables.get(name, {}))
    return _merged(_inherited(tables, table.pop("like")), table) if "like" in table else table


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads(files("fsdbench.harness").joinpath(name).read_text(encoding="utf-8"))
