"""Which files a module depends on, found from its import statements and without running it."""

import ast
import importlib.util
import json
import re
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from importlib import metadata
from pathlib import Path


def follow(modules: Iterable[str], into: Callable[[str], bool]) -> dict[str, bytes | None]:
    """These modules and all that they import, with the content of those that `into` accepts.

    The others have None, and what they import is left out.
    """
    found: dict[str, bytes | None] = {}
    waiting = list(modules)
    while waiting:
        if (name := waiting.pop()) in found:
            continue
        file = _file(name) if into(name) else None
        found[name] = content = None if file is None else file.read_bytes()
        if file is not None and content is not None and file.suffix == ".py":
            package = name if file.name == "__init__.py" else name.rpartition(".")[0]
            waiting += _imports(content, package)
            if (stub := file.with_suffix(".pyi")).is_file():  # What a package loads on first use.
                waiting += _imports(stub.read_bytes(), package)
    return found


def top_level(module: str) -> str:
    return module.partition(".")[0]


def is_library(top: str) -> bool:
    """Whether a top-level module belongs to Python or to an installed package, wherever it lies."""
    if top in sys.stdlib_module_names or top in _requirements():
        return True
    return all(_is_installed(Path(location).resolve(), top) for location in _locations(top))


def library_versions(modules: Iterable[str]) -> list[str]:
    """The releases of the packages that hold these modules, and of all that those require."""
    tops = {top_level(module) for module in modules} - sys.stdlib_module_names - {"fsdbench"}
    waiting = [name for top in tops for name in _distributions(top)]
    found: dict[str, str] = {}
    while waiting:
        if (name := waiting.pop()) not in found:
            found[name], required = _release(name)
            waiting += required
    return sorted(set(found.values()) - {""})


def _distributions(top: str) -> list[str]:
    """Most have their module's name. Looking through all the others takes a second."""
    if _release(top)[0]:
        return [top]
    is_installed = bool(_locations(top)) and is_library(top)
    return list(filter(None, _owners().get(top, ()))) if is_installed else []


_owners = cache(metadata.packages_distributions)


@cache
def _release(name: str) -> tuple[str, list[str]]:
    """What tells it from other releases, and the names that it requires. Empty if it is absent."""
    try:
        package = metadata.distribution(name)
    except metadata.PackageNotFoundError:
        return "", []
    commit = json.loads(package.read_text("direct_url.json") or "{}").get("vcs_info", {})
    lines = [line for line in package.requires or () if not re.search(r"\bextra\s*==", line)]
    required = [re.split(r"[^\w.-]", line)[0] for line in lines]
    release = f"{package.name} {package.version} {commit.get('commit_id', '')}"
    return release, [other for other in required if other != "fsdbench"]


@cache
def _requirements() -> set[str]:
    """These count even as a source checkout, which has no record of an installation beside it."""
    return {re.split(r"[^\w]", line)[0] for line in metadata.requires("fsdbench") or ()}


@cache
def _is_installed(location: Path, top: str) -> bool:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    if any(location.is_relative_to(Path(folder).resolve()) for folder in folders):
        return True
    root = location.parents[1] if location.name == "__init__.py" else location.parent
    # An editable install is the user's project. Its record lies elsewhere, or has no version.
    for record in root.glob("*-*.*-info"):
        installed = metadata.PathDistribution(record)
        listed = "\n".join(installed.read_text(name) or "" for name in ("top_level.txt", "RECORD"))
        if re.search(rf"^{top}\b", f"{record.name}\n{listed}", re.MULTILINE):
            return True
    return False


def _file(name: str) -> Path | None:
    origin = getattr(sys.modules.get(name), "__file__", None) or next(iter(_locations(name)), None)
    return Path(origin) if origin and Path(origin).is_file() else None


def _locations(name: str) -> list[str]:
    """A module's file, or a namespace package's folders; none for a name that is no module."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return []
    if spec is not None and spec.has_location and spec.origin:
        return [spec.origin]
    return list((spec and spec.submodule_search_locations) or [])


parsed = cache(ast.parse)


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """All that it holds. Expressions, which are most of a tree, cannot hold an import."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield child
            yield from _statements(child)


@cache
def _imports(source: bytes, package: str) -> tuple[str, ...]:
    def names() -> Iterator[str]:
        for node in _statements(parsed(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and (package or not node.level):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield base
                yield from (f"{base}.{alias.name}" for alias in node.names)

    return tuple(names())
