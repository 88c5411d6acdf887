"""A hash of the code that a job runs, so that a stored result is reused only while it holds."""

import ast
import hashlib
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path


def source_digest(kind: type) -> str:
    """Covers the modules of the class and its bases, and what they import in turn.

    Imports are followed within fsdbench, within the class's own package, and to loose files such
    as a plugin's neighbours. Other installed libraries are left out.
    """
    return modules_digest(*(base.__module__ for base in kind.__mro__))


def modules_digest(first: str, *others: str) -> str:
    """`source_digest` by the modules' names. The first one's package is followed."""
    own = {"fsdbench", first.partition(".")[0]}
    waiting = [first, *others]
    seen, digests = set(), []
    while waiting:
        name = waiting.pop()
        if name in seen:
            continue
        seen.add(name)
        top = name.partition(".")[0]
        file = _file(name) if top in own or _is_loose(top) else None
        if file is not None:
            source = file.read_bytes()
            digests.append(hashlib.sha256(source).hexdigest())
            if file.suffix == ".py":
                package = name if file.name == "__init__.py" else name.rpartition(".")[0]
                waiting += _imports(source, package)
    return hashlib.sha256("".join(sorted(digests)).encode()).hexdigest()


def _file(name: str) -> Path | None:
    origin = getattr(sys.modules.get(name), "__file__", None)
    if origin is None:
        origin = next(iter(_locations(name)), None)
    return Path(origin) if origin and Path(origin).is_file() else None


def _locations(name: str) -> list[str]:
    """A module's file, or a namespace package's folders; none for a name that is no module."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    if spec.has_location and spec.origin:
        return [spec.origin]
    return list(spec.submodule_search_locations or [])


def _is_loose(top: str) -> bool:
    if top in sys.stdlib_module_names:
        return False
    return any(map(_is_outside_libraries, _locations(top)))


@cache
def _is_outside_libraries(location: str) -> bool:
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return not any(map(Path(location).is_relative_to, libraries))


@cache
def _imports(source: bytes, package: str) -> tuple[str, ...]:
    def names() -> Iterator[str]:
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and (package or not node.level):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield base
                yield from (f"{base}.{alias.name}" for alias in node.names)

    return tuple(names())
