"""Things by name: estimators, distances, learners, experiments, data sets, networks, sections."""

import inspect
import pkgutil
import re
from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any, NamedTuple, TypeVar

from fsdbench.estimators.basics.errors import FsdError, describe

Item = TypeVar("Item")
Class = TypeVar("Class", bound=type)


class NameRule(NamedTuple):
    pattern: str
    words: str


PLAIN_NAME = NameRule(r"\w[\w.-]{0,59}", "up to 60 letters, digits, dots and hyphens")
"""Safe in a file name, and not run by a spreadsheet."""

METHOD_NAME = NameRule(
    r"[^=+\-@,\[\] ][^,\[\]]*(?<! )",
    "with no comma or square bracket, and none of = + - @ at its start",
)
"""Commas and brackets belong to `--estimators`. A spreadsheet runs a cell that starts with =+-@."""

REGISTRIES: list["Registry[Any]"] = []
"""Every registry that has been imported. A plugin file may add to any of them."""


class Registry(dict[str, Item]):
    """A table that fills itself on first use, from one of our packages and from entry points.

    An item is a class, or an object whose `origin` names the function that was registered.

    Args:
        kind: What an item is called in messages.
        group: The entry-point group in which other packages name their modules.
        package: Our package whose modules register items as they are imported.
        recurse: Whether the modules of its subpackages do so too.
        names: Which names are allowed.
    """

    def __init__(
        self,
        kind: str,
        *,
        group: str | None = None,
        package: str | None = None,
        recurse: bool = False,
        names: NameRule = PLAIN_NAME,
    ) -> None:
        super().__init__()
        self.kind, self._group, self._names = kind, group, names
        self._package, self._recurse = package, recurse
        self._failures: list[str] = []
        REGISTRIES.append(self)

    def find(self, name: str) -> Item:
        """The item, or an error that suggests a name and lists the plugins that failed."""
        failures = self.discover()
        if name not in self:
            raise FsdError(" ".join([str(FsdError.unknown(self.kind, name, self)), *failures]))
        return self[name]

    def available(self) -> dict[str, Item]:
        """All items, sorted by name."""
        self.discover()
        return {name: self[name] for name in sorted(self)}

    def name_of(self, kind: type) -> str:
        for name, item in self.items():
            if origin_of(item) == origin_of(kind):
                return name
        raise FsdError(f"{kind.__name__} is not registered. Decorate it with @register.")

    def require_name(self, name: object) -> None:
        if not (
            isinstance(name, str) and name.isprintable() and re.fullmatch(self._names.pattern, name)
        ):
            article = "an" if self.kind[0] in "aeiou" else "a"
            raise FsdError(
                f"{name!r} cannot name {article} {self.kind}. Give the decorator a name such as "
                f"'my-name', {self._names.words}."
            )

    def add(self, name: str, item: Item) -> None:
        if not is_built_in(item):
            self._import_package()  # So that our own names are taken first.
        # The same code may come again: an edited plugin file, or a notebook cell run twice.
        if name in self and origin_of(self[name]) != origin_of(item):
            raise FsdError(f"The {self.kind} name {name!r} is taken by {origin_of(self[name])}.")
        self[name] = item

    def class_decorator(
        self, name: str, base: type, check: Callable[[Any], None] = lambda kind: None
    ) -> Callable[[Class], Class]:
        """Adds a complete subclass of `base` under `name`, once it has passed `check`."""
        self.require_name(name)

        def add(kind: Any) -> Any:
            _require_subclass(kind, base)
            check(kind)
            self.add(name, kind)
            return kind

        return add

    def discover(self) -> list[str]:
        """Import the package's modules and the entry points, once. A message for each failure."""
        self._import_package()
        group, self._group = self._group, None
        if group is not None:
            found = entry_points(group=group)
            self._load((f"{e.name} ({e.value})", e.module, e.load) for e in found)
        return self._failures

    def _import_package(self) -> None:
        package, self._package = self._package, None
        if package is not None:
            walk = pkgutil.walk_packages if self._recurse else pkgutil.iter_modules
            modules = walk(import_module(package).__path__, f"{package}.")
            self._load((m.name, m.name, partial(import_module, m.name)) for m in modules)

    def _load(self, plugins: Iterable[tuple[str, str, Callable[[], object]]]) -> None:
        for title, module, load in plugins:
            try:
                load()
            except (Exception, SystemExit) as error:
                forget(module)
                self._failures.append(import_failure(title, error))


def forget(module: str) -> None:
    """Take out whatever a module has registered."""
    for registry in REGISTRIES:
        for name in [name for name, item in registry.items() if module_of(item) == module]:
            del registry[name]


def import_failure(plugin: str, error: BaseException) -> str:
    return f"The plugin {plugin} failed to import: {describe(error)}"


def origin_of(item: Any) -> str:
    """Where a class, a function or a registered item was defined, as `module:name`."""
    if hasattr(item, "__qualname__"):
        return f"{item.__module__}:{item.__qualname__}"
    if not hasattr(item, "origin"):
        raise FsdError(f"Only a function or class can be registered, not {item!r}.")
    return str(item.origin)


def module_of(item: object) -> str:
    return origin_of(item).partition(":")[0]


def is_built_in(item: object) -> bool:
    return origin_of(item).startswith("fsdbench.")


def description_of(code: Callable[..., object]) -> str:
    """The first line of its docstring."""
    line = (code.__doc__ or "").strip().partition("\n")[0]
    # `dataclass` gives a class with no docstring its signature as one.
    return "" if line.startswith(f"{getattr(code, '__name__', '')}(") else line


def _require_subclass(kind: type, base: type) -> None:
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise FsdError(f"{kind!r} must be a subclass of {base.__name__} to be registered.")
    if inspect.isabstract(kind):
        missing = " and ".join(sorted(vars(kind)["__abstractmethods__"]))
        raise FsdError(f"{kind.__name__} must implement {missing}.")
    fields = "__dataclass_fields__"
    if hasattr(base, fields) and inspect.get_annotations(kind) and fields not in vars(kind):
        raise FsdError(f"{kind.__name__} needs @dataclass(frozen=True), below @register.")
