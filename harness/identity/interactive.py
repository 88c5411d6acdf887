"""The identity of a class from a notebook cell or a script's top level, which no import reaches.

It is a hash of the compiled code, and of the functions, classes and values that the code names.
"""

import dis
import hashlib
import io
import pickle
import sys
from collections.abc import Iterator
from functools import cached_property
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.errors import describe

_READS = ("LOAD_GLOBAL", "LOAD_NAME")


def is_interactive(code: Any) -> bool:
    return code.__module__ == "__main__" or code.__module__ not in sys.modules


def interactive_meaning(kind: type) -> tuple[str, list[str]]:
    """The hash, and the modules that the class uses."""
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
