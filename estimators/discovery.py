"""Finding estimators: in this package, through entry points, and in plugin files."""

import hashlib
import importlib
import pkgutil
import sys
import types
from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import entry_points
from os import PathLike
from pathlib import Path

from fsdbench.estimators.errors import FsdError, describe
from fsdbench.estimators.interface import Estimator
from fsdbench.estimators.options import build, parse_spec
from fsdbench.estimators.registry import REGISTERED

ENTRY_POINT_GROUP = "fsdbench.estimators"

_loaded_sources: dict[Path, bytes] = {}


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
    loaders: dict[str, Callable[[], object]] = {}
    for module in pkgutil.iter_modules([str(Path(__file__).parent)], f"{__package__}."):
        loaders[module.name] = partial(importlib.import_module, module.name)
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        loaders[f"{entry.name} ({entry.value})"] = entry.load
    messages = []
    for name, loader in loaders.items():
        try:
            loader()
        except (Exception, SystemExit) as error:
            messages.append(_failure(name, error))
    return tuple(messages)


def load_plugin(path: str | PathLike[str]) -> None:
    """Run a Python file, so that it registers its estimators. It runs again only once edited."""
    broken_plugins()
    file = Path(path).resolve()
    try:
        source = file.read_bytes()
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
    _forget(module)
    _loaded_sources.pop(file, None)
    before = set(REGISTERED)
    try:
        # Compiled from the source, as cached bytecode misses an edit within the same second.
        exec(compile(source, file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        _forget(module)
        raise FsdError(_failure(str(path), error)) from error
    if before == set(REGISTERED):
        raise FsdError(f"The plugin {path} registers no estimator. Decorate one with @register.")
    _loaded_sources[file] = source


def _forget(module: types.ModuleType) -> None:
    for name in [name for name, kind in REGISTERED.items() if kind.__module__ == module.__name__]:
        del REGISTERED[name]


def _failure(plugin: str, error: BaseException) -> str:
    return f"The plugin {plugin} failed to import: {describe(error)}"
