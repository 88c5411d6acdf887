"""The identities of a class or a module. None of today's depends on comments or docstrings."""

import ast
import dis
import hashlib
import io
import pickle
import sys
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib.resources import files
from types import CodeType, FunctionType, ModuleType
from typing import Any, Self

from torch import Tensor

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.errors import describe
from fsdbench.harness.identity.imports import (
    follow,
    is_library,
    library_versions,
    parsed,
    top_level,
)

FIRST_VERSION = "v1"
_OURS = "fsdbench"


@dataclass(frozen=True)
class Code:
    key: str = ""
    """For the cache. It covers all that the code imports: other libraries by their versions."""
    identity: str = field(default="", compare=False)
    """For results and tuned values: a built-in class's version, or a hash of the user's files."""
    former: str = field(default="", compare=False)
    """What `identity` was at commit c9ebe1e: a hash of the user's files and of ours, as bytes."""

    @classmethod
    def of(cls, kind: type) -> Self:
        """A class is built in if it lies in fsdbench and declares a `version` itself."""
        versions = {
            base: vars(base)["version"]
            for base in kind.__mro__
            if top_level(base.__module__) == _OURS and "version" in vars(base)
        }
        modules = [base.__module__ for base in kind.__mro__]
        if kind in versions:
            return cls(library_key(*modules), f"v{versions[kind]}")
        # A subclass gives other numbers when its built-in base does.
        raised = [f"{base.__name__} v{number}" for base, number in versions.items() if number != 1]
        for base in filter(is_interactive, kind.__mro__):
            meaning, used = interactive_meaning(base)
            raised, modules = [*raised, meaning], [*modules, *used]
        return cls.of_modules(*modules, extra=raised)

    @classmethod
    def of_modules(cls, first: str, *others: str, extra: Iterable[str] = ()) -> Self:
        """The user's files are `first`, its package, and whatever they import but libraries."""

        def is_the_users(name: str) -> bool:
            top = top_level(name)
            return name == first or (
                top != _OURS and (top == top_level(first) or not is_library(top))
            )

        found = follow([first, *others], is_the_users)
        contents = [content for content in found.values() if content is not None]
        ours = [name for name in found if top_level(name) == _OURS and name != first]
        identity = _joined([*map(_meaning, contents), *extra])
        versions = library_versions(name for name in found if not is_the_users(name))
        key = _joined([identity, library_key(*sorted(ours)), *versions])
        return cls(key, identity[:12], _former(contents, ours))


@cache
def library_key(*modules: str) -> str:
    """A hash of those modules that are fsdbench's, and of the others of ours that they import."""
    found = follow(modules, lambda name: top_level(name) == _OURS)
    return _joined(_meaning(content) for content in found.values() if content is not None)


def _former(contents: list[bytes], ours: list[str]) -> str:
    table = tomllib.loads(files(__package__).joinpath("former_files.toml").read_text("utf-8"))
    places = {place for name in ours for place in table["reached"].get(name, ())}
    return _joined([*map(_hash, contents), *(table["digests"][place] for place in places)])


@cache
def _meaning(content: bytes) -> str:
    try:
        return _hash(repr(_plain(parsed(content))).encode())
    except (SyntaxError, ValueError):  # A compiled extension.
        return _hash(content)


def _plain(node: Any) -> object:
    """A syntax tree without docstrings. Empty fields go too, since new Pythons add some."""
    if isinstance(node, list):
        return [_plain(part) for part in node if not _does_nothing(part)]
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = ((name, _plain(value)) for name, value in ast.iter_fields(node) if value is not None)
    return type(node).__name__, [(name, value) for name, value in fields if value]


def _does_nothing(node: object) -> bool:
    is_constant = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_constant or isinstance(node, ast.Pass)


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _joined(parts: Iterable[str]) -> str:
    return _hash("".join(sorted(parts)).encode())


_READS = ("LOAD_GLOBAL", "LOAD_NAME")


def is_interactive(code: Any) -> bool:
    return code.__module__ == "__main__" or code.__module__ not in sys.modules


def interactive_meaning(kind: type) -> tuple[str, list[str]]:
    """A hash of a class that no import reaches, and the modules that it uses.

    Such a class comes from a notebook cell or a script's top level. The hash covers its compiled
    code, and the functions, classes and values that the code names.
    """
    hasher = _Hasher(buffer := io.BytesIO())
    try:
        hasher.dump(kind)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise FsdError(
            f"{kind.__name__} uses a value that cannot be copied to a job: {describe(error)}"
        ) from error
    return hashlib.sha256(buffer.getvalue()).hexdigest(), sorted(hasher.modules)


class _Hasher(pickle.Pickler):
    """Writes code as what it does, without its file, line numbers or docstrings."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.modules: set[str] = set()
        self._seen: dict[int, object] = {}

    def persistent_id(self, value: Any) -> bytes | None:
        """Equal texts must give equal bytes, whether or not they are one object."""
        if isinstance(value, set | frozenset):
            return repr(sorted(map(repr, value))).encode()
        return value.encode(errors="backslashreplace") if type(value) is str else None

    def reducer_override(self, value: Any) -> Any:
        if (parts := self._parts(value)) is None:
            return NotImplemented
        return tuple, (parts,)

    def _parts(self, value: Any) -> list[object] | None:
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            return [value.__name__]
        if isinstance(value, Tensor):
            return [str(value.dtype), value.tolist()]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, property | cached_property):
            return [value.fget if isinstance(value, property) else value.func]
        is_the_users = getattr(value, "__globals__", {}).get("__name__") == "__main__"
        if "__wrapped__" in getattr(value, "__dict__", ()) and not is_the_users:
            return [value.__wrapped__]  # Within a library's decorator.
        if isinstance(value, CodeType):
            return [value.co_code, value.co_names, list(value.co_consts)]
        if not isinstance(value, type | FunctionType) or value is tuple:
            return None
        if not is_interactive(value):
            self.modules.add(value.__module__)
            return [value.__module__, value.__qualname__]
        if id(value) in self._seen:
            return [value.__qualname__]
        self._seen[id(value)] = value
        if isinstance(value, type):
            return [list(value.__bases__), list(_members(value))]
        code, known = value.__code__, value.__globals__
        constants = [None if c is value.__doc__ else c for c in code.co_consts]
        named = [[name, known[name]] for name in _names(code) if name in known]
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        defaults = [value.__defaults__, value.__kwdefaults__]
        return [code.co_code, code.co_names, constants, defaults, named, closure]


def _members(kind: type) -> Iterator[list[object]]:
    """Without Python's own records."""
    for name, member in sorted(vars(kind).items()):
        if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_")):
            yield [name, member]


def _names(code: CodeType) -> Iterator[str]:
    """The global names that it reads."""
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in _READS)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
