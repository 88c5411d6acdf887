"""Profiles: the data, seeds and settings of a run. Their values are in `profiles.toml`."""

import tomllib
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from fsdbench.estimators import FsdError


@dataclass(frozen=True)
class Profile:
    name: str
    dataset: str
    seeds: list[int]
    settings: dict[str, dict[str, Any]]
    """For `anchor`, and for each experiment."""


def profiles() -> dict[str, Profile]:
    text = files("fsdbench.harness").joinpath("profiles.toml").read_text(encoding="utf-8")
    return {
        name: Profile(name, table.pop("dataset"), table.pop("seeds"), table)
        for name, table in tomllib.loads(text).items()
    }


def load_profile(name: str) -> Profile:
    known = profiles()
    if name not in known:
        raise FsdError.unknown("profile", name, known)
    return known[name]
