"""Finding the classes in `reports/sections`, so that a new section needs only its own file."""

import pkgutil
from importlib import import_module
from typing import TypeVar

Base = TypeVar("Base")

_PACKAGE = "fsdbench.reports.sections"


def find_subclasses(base: type[Base]) -> list[type[Base]]:
    found = pkgutil.walk_packages(import_module(_PACKAGE).__path__, f"{_PACKAGE}.")
    return [
        item
        for module in found
        for item in vars(import_module(module.name)).values()
        if isinstance(item, type) and issubclass(item, base) and item.__module__ == module.name
    ]
