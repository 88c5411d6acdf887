"""Running a plugin file, which may add to any registry."""

import hashlib
import sys
import types
from os import PathLike
from pathlib import Path

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.basics.registry import REGISTRIES, forget, import_failure, is_built_in

_loaded_sources: dict[Path, bytes] = {}


def load_plugin(path: str | PathLike[str], *, source: bytes | None = None) -> None:
    """Run a Python file, so that it registers what it defines. It runs again only once edited.

    Args:
        path: The file.
        source: Code to run in place of what the file holds now.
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
    forget(module.__name__)
    _loaded_sources.pop(file, None)
    before = _added_names()
    try:
        # Compiled from the source, as cached bytecode misses an edit within the same second.
        exec(compile(source, file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        forget(module.__name__)
        raise FsdError(import_failure(str(path), error)) from error
    if before == _added_names():
        raise FsdError(
            f"The plugin {path} registers no estimator, distance, learner, data set or network. "
            "Decorate one with @register."
        )
    _loaded_sources[file] = source


def loaded_source(path: str | PathLike[str]) -> bytes | None:
    """What the file held when this process loaded it, if it has."""
    return _loaded_sources.get(Path(path).resolve())


def loaded_plugins() -> list[Path]:
    return list(_loaded_sources)


def broken_plugins() -> list[str]:
    """Fill every registry that has been imported. A message for each plugin that fails."""
    return list(dict.fromkeys(text for registry in REGISTRIES for text in registry.discover()))


def _added_names() -> set[tuple[str, str]]:
    return {(r.kind, name) for r in REGISTRIES for name, item in r.items() if not is_built_in(item)}
