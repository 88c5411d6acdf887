"""The table of estimators by name."""

import inspect
import re
from collections.abc import Callable
from typing import TypeVar

from fsdbench.estimators.errors import FsdError
from fsdbench.estimators.interface import Estimator
from fsdbench.estimators.options import require_plain_options

REGISTERED: dict[str, type[Estimator]] = {}

Kind = TypeVar("Kind", bound=type[Estimator])


def register(name: str) -> Callable[[Kind], Kind]:
    """Class decorator that makes an estimator known as `name`."""
    # Commas and brackets belong to `--estimators`; a spreadsheet runs a cell that starts with =+-@.
    if not (
        isinstance(name, str)
        and name.isprintable()
        and name == name.strip()
        and re.fullmatch(r"[^=+\-@,\[\]][^,\[\]]*", name)
    ):
        raise FsdError(
            f"{name!r} cannot name an estimator. Write @register('my-name'), with no comma or "
            "square bracket in the name, and none of = + - @ at its start."
        )
    if name == "none":
        raise FsdError("The name 'none' stands for training without a penalty. Choose another.")

    def add(kind: Kind) -> Kind:
        _require_estimator(kind)
        holder = REGISTERED.get(name)
        # The same class may come again: an edited plugin file, or a notebook cell run twice.
        if holder is not None and _path(holder) != _path(kind):
            raise FsdError(f"The name {name!r} is taken by {_path(holder)}.")
        REGISTERED[name] = kind
        return kind

    return add


def name_of(estimator: Estimator) -> str:
    for name, kind in REGISTERED.items():
        if _path(kind) == _path(type(estimator)):
            return name
    raise FsdError(f"{type(estimator).__name__} is not registered. Decorate it with @register.")


def _path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _require_estimator(kind: type) -> None:
    if not (isinstance(kind, type) and issubclass(kind, Estimator)):
        raise FsdError(f"{kind!r} must be a subclass of Estimator to be registered.")
    if inspect.isabstract(kind):
        missing = " and ".join(sorted(kind.__abstractmethods__))
        raise FsdError(f"{kind.__name__} must implement {missing}.")
    if inspect.get_annotations(kind) and "__dataclass_fields__" not in vars(kind):
        raise FsdError(f"{kind.__name__} needs @dataclass(frozen=True), below @register.")
    require_plain_options(kind)
