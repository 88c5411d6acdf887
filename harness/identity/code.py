"""The identities of a class or a module. None of today's depends on comments or docstrings."""

import ast
import hashlib
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any, Self

from fsdbench.harness.identity.imports import (
    follow,
    is_library,
    library_versions,
    parsed,
    top_level,
)
from fsdbench.harness.identity.interactive import interactive_meaning, is_interactive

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
