"""Finding estimators: in this package, through entry points, and in plugin files."""

import hashlib
import importlib
import pkgutil
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from importlib.metadata import entry_points
from os import PathLike
from pathlib import Path
from typing import Protocol

from fsdbench.estimators.errors import FsdError, describe
from fsdbench.estimators.interface import Estimator
from fsdbench.estimators.options import build, parse_spec
from fsdbench.estimators.registry import REGISTERED

ENTRY_POINT_GROUP = "fsdbench.estimators"

_loaded_sources: dict[Path, bytes] = {}


class Table(Protocol):
    """Names of another kind that a plugin file may register, such as data sets."""

    kind: str

    def __iter__(self) -> Iterator[str]: ...

    def forget(self, module: str) -> None: ...


def available() -> dict[str, type[Estimator]]:
    """Every registered estimator, by name."""
    broken_plugins()
    return dict(sorted(REGISTERED.items()))


def create(spec: str, /, **options: object) -> Estimator:
    """The estimator for `name` or `name[key=value,...]`, with further options as keywords."""
    name, written = parse_spec(spec)
    known = available()
    if name not in known:
        raise FsdError(
            " ".join([str(FsdError.unknown("estimator", name, known)), *broken_plugins()])
        )
    if twice := sorted(written.keys() & options.keys()):
        raise FsdError(f"The option {twice[0]!r} is given both in {spec!r} and as a keyword.")
    return build(name, known[name], {**written, **options})


@cache
def broken_plugins() -> tuple[str, ...]:
    """Import this package's modules and all entry points, once. A message for each that fails."""
    loaders: dict[str, tuple[str, Callable[[], object]]] = {}
    for module in pkgutil.iter_modules([str(Path(__file__).parent)], f"{__package__}."):
        loaders[module.name] = module.name, partial(importlib.import_module, module.name)
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        loaders[f"{entry.name} ({entry.value})"] = entry.module, entry.load
    messages = []
    for name, (home, loader) in loaders.items():
        try:
            loader()
        except (Exception, SystemExit) as error:
            _forget(home, ())
            messages.append(_failure(name, error))
    return tuple(messages)


def load_plugin(
    path: str | PathLike[str], *, beside: Sequence[Table] = (), source: bytes | None = None
) -> None:
    """Run a Python file, so that it registers its estimators. It runs again only once edited.

    `source` is run in place of what the file holds now.
    """
    broken_plugins()
    file = Path(path).resolve()
    try:
        source = file.read_bytes() if source is None else source
    except OSError as error:
        raise FsdError(f"Cannot read the plugin {path}: {error.strerror}.") from error
    if _loaded_sources.get(file) == source:
        return
    module = types.ModuleType(f"fsdbench_plugin_{hashlib.sha256(bytes(file)).hexdigest()[:12]}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    # Last on the path: the plugin may import its neighbours, but they shadow nothing.
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    _forget(module.__name__, beside)
    _loaded_sources.pop(file, None)
    before = [set(REGISTERED), *map(set, beside)]
    try:
        # Compiled from the source, as cached bytecode misses an edit within the same second.
        exec(compile(source, file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        _forget(module.__name__, beside)
        raise FsdError(_failure(str(path), error)) from error
    if before == [set(REGISTERED), *map(set, beside)]:
        kinds = " or ".join(["estimator", *(table.kind for table in beside)])
        raise FsdError(f"The plugin {path} registers no {kinds}. Decorate one with @register.")
    _loaded_sources[file] = source


def loaded_source(path: str | PathLike[str]) -> bytes | None:
    """What the file held when this process loaded it, if it has."""
    return _loaded_sources.get(Path(path).resolve())


def _forget(module: str, beside: Sequence[Table]) -> None:
    for name in [name for name, kind in REGISTERED.items() if kind.__module__ == module]:
        del REGISTERED[name]
    for table in beside:
        table.forget(module)


def _failure(plugin: str, error: BaseException) -> str:
    return f"The plugin {plugin} failed to import: {describe(error)}"
