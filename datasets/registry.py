"""A table of named things that plugins add to: data sets, or networks."""

import re
from collections.abc import Callable
from functools import cached_property
from importlib.metadata import entry_points
from typing import Protocol, TypeVar

from fsdbench.estimators import FsdError


class Registered(Protocol):
    @property
    def origin(self) -> str:
        """The function behind the entry, as `module:name`."""


Item = TypeVar("Item", bound=Registered)


class Registry(dict[str, Item]):
    def __init__(self, kind: str, group: str) -> None:
        super().__init__()
        self.kind, self.group = kind, group

    def require_name(self, name: object) -> None:
        # Such a name is safe in a file name, and a spreadsheet does not run it.
        if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]{0,59}", name)):
            raise FsdError(
                f"{name!r} cannot name a {self.kind}. Give the decorator a name such as 'my-name': "
                "up to 60 letters, digits, dots and hyphens."
            )

    def add(self, name: str, item: Item) -> None:
        # The same function may come again: an edited plugin file, or a notebook cell run twice.
        if name in self and self[name].origin != item.origin:
            raise FsdError(f"The {self.kind} name {name!r} is taken by {self[name].origin}.")
        self[name] = item

    def forget(self, module: str) -> None:
        for name in [name for name, item in self.items() if module_of(item) == module]:
            del self[name]

    def find(self, name: str) -> Item:
        failures = self.broken_plugins
        if name not in self:
            raise FsdError(" ".join([str(FsdError.unknown(self.kind, name, self)), *failures]))
        return self[name]

    @cached_property
    def broken_plugins(self) -> tuple[str, ...]:
        """Imports the group's entry points, once. A message for each that fails."""
        messages = []
        for entry in entry_points(group=self.group):
            try:
                entry.load()
            except (Exception, SystemExit) as error:
                self.forget(entry.module)
                messages.append(
                    f"The plugin {entry.name} ({entry.value}) failed to import: {explain(error)}"
                )
        return tuple(messages)


def origin_of(function: Callable[..., object]) -> str:
    if not hasattr(function, "__qualname__"):
        raise FsdError(f"Only a function or class can be registered, not {function!r}.")
    return f"{function.__module__}:{function.__qualname__}"


def module_of(item: Registered) -> str:
    return item.origin.partition(":")[0]


def is_built_in(item: Registered) -> bool:
    return item.origin.startswith("fsdbench.")


def first_line(function: Callable[..., object]) -> str:
    return (function.__doc__ or "").strip().partition("\n")[0]


def explain(error: BaseException) -> str:
    return str(error) if isinstance(error, FsdError) else f"{type(error).__name__}: {error}"
