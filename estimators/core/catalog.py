"""The estimators by name."""

from collections.abc import Callable
from typing import TypeVar

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.basics.options import build, parse_spec, require_plain_options
from fsdbench.estimators.basics.registry import METHOD_NAME, Registry
from fsdbench.estimators.core.interface import Estimator

ESTIMATORS: Registry[type[Estimator]] = Registry(
    "estimator", group="fsdbench.estimators", package="fsdbench.estimators", names=METHOD_NAME
)

Kind = TypeVar("Kind", bound=type[Estimator])

_ARGUMENTS_OF_FIT = ("distance", "temperature", "seed", "input_key", "label_key", "output_key")


def register(name: str) -> Callable[[Kind], Kind]:
    """Class decorator that adds an estimator.

    Args:
        name: What `fit` and `--estimators` call it.
    """
    if name == "none":
        raise FsdError("The name 'none' stands for training without a penalty. Choose another.")
    return ESTIMATORS.class_decorator(
        name, Estimator, lambda kind: require_plain_options(kind, _ARGUMENTS_OF_FIT)
    )


def available() -> dict[str, type[Estimator]]:
    """Every registered estimator, by name."""
    return ESTIMATORS.available()


def create(spec: str, /, **options: object) -> Estimator:
    """An estimator with checked options.

    Args:
        spec: Its name, or `name[key=value,...]`.
        **options: Further options.
    """
    name, written = parse_spec(spec)
    kind = ESTIMATORS.find(name)
    if twice := sorted(written.keys() & options.keys()):
        raise FsdError(f"The option {twice[0]!r} is given both in {spec!r} and as a keyword.")
    return build(name, kind, {**written, **options})


def name_of(estimator: Estimator) -> str:
    return ESTIMATORS.name_of(type(estimator))
