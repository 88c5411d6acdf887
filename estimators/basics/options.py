"""Estimators' options: their types, and the notation `name[key=value,...]`."""

import dataclasses
import math
import numbers
import re
import types
import typing
from collections.abc import Collection, Mapping
from typing import Any, Literal, TypeAlias, TypeVar

from fsdbench.estimators.basics.errors import FsdError

Option: TypeAlias = bool | int | float | str | None
Built = TypeVar("Built")

_WORDS: dict[type, str] = {
    type(None): "none",
    bool: "true or false",
    int: "a whole number",
    float: "a finite number",
    str: "text",
}


def split_specs(text: str) -> list[str]:
    """Split a list of estimators at the commas outside brackets."""
    return [spec.strip() for spec in re.split(r",(?![^\[]*\])", text) if spec.strip()]


def parse_spec(spec: str) -> tuple[str, dict[str, str]]:
    """`bgln-s[samples=64]` as `("bgln-s", {"samples": "64"})`."""
    match = re.fullmatch(r"([^\[\]]+)(?:\[([^\[\]]*)\])?", spec.strip())
    if match is None:
        raise FsdError(f"Cannot read the estimator {spec!r}. Write name or name[key=value,...].")
    options: dict[str, str] = {}
    for item in filter(str.strip, (match[2] or "").split(",")):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not equals:
            raise FsdError(f"The option {key!r} in {spec!r} has no value. Write {key}=VALUE.")
        if key in options:
            raise FsdError(f"The option {key!r} appears twice in {spec!r}.")
        options[key] = value
    return match[1].strip(), options


def format_options(options: Mapping[str, Option]) -> str:
    """`key=value,...`, sorted by key, as `parse_spec` reads it."""
    return ",".join(
        f"{key}={str(value).lower() if value is None or isinstance(value, bool) else value}"
        for key, value in sorted(options.items())
    )


def options_of(estimator: Any) -> dict[str, Option]:
    return {field.name: getattr(estimator, field.name) for field in dataclasses.fields(estimator)}


def require_plain_options(kind: Any, reserved: Collection[str] = ()) -> None:
    """Options must fit on a command line and in a saved summary."""
    hints = typing.get_type_hints(kind)
    for field in dataclasses.fields(kind):
        where = f"The option {field.name!r} of {kind.__name__}"
        if field.name in reserved:
            raise FsdError(f"{where} clashes with an argument of fit. Read it from the context.")
        if field.default is dataclasses.MISSING:
            raise FsdError(f"{where} needs a default.")
        if any(isinstance(c, type) and c not in _WORDS for c in _choices(hints[field.name])):
            raise FsdError(f"{where} must be a bool, int, float, str or Literal, or None.")


def build(name: str, kind: type[Built], given: Mapping[str, object]) -> Built:
    """An estimator, or another dataclass, with checked options. Text is read as their types."""
    hints = typing.get_type_hints(kind)
    known = [field.name for field in dataclasses.fields(typing.cast(Any, kind))]
    values = {}
    for key, value in given.items():
        if key not in known:
            raise FsdError.unknown(f"{name} option", key, known)
        values[key] = _convert(value, _choices(hints[key]), f"The option {key!r} of {name}")
    try:
        return kind(**values)
    except ValueError as error:
        raise FsdError(f"Bad options for {name}: {error}") from error


def require_positive(estimator: object, *names: str) -> None:
    for name in names:
        value = getattr(estimator, name)
        if value is not None and value < 1:
            raise FsdError(f"The option {name!r} must be at least 1, not {value}.")


def require_above_zero(estimator: object, *names: str) -> None:
    for name in names:
        if (value := getattr(estimator, name)) is not None and not value > 0:
            raise FsdError(f"The option {name!r} must be above 0, not {value}.")


def _choices(hint: Any) -> list[Any]:
    """The types and literal values that an annotation admits, with `str` last."""
    origin = typing.get_origin(hint)
    if origin is Literal:
        return list(typing.get_args(hint))
    if origin in (typing.Union, types.UnionType):
        choices = [choice for part in typing.get_args(hint) for choice in _choices(part)]
        return sorted(choices, key=lambda choice: choice is str)
    return [origin or hint]


def _convert(value: object, choices: list[Any], where: str) -> Option:
    for choice in choices:
        kind = choice if isinstance(choice, type) else type(choice)
        try:
            converted = _as_type(value, kind)
        except (KeyError, ValueError):
            continue
        if kind is choice or converted == choice:
            return converted
    wanted = " or ".join(_WORDS.get(choice, repr(choice)) for choice in choices)
    raise FsdError(f"{where} must be {wanted}, not {value!r}.")


def _as_type(value: Any, kind: type) -> Option:
    text = isinstance(value, str)
    if kind is type(None) and (value is None or (text and value.lower() == "none")):
        return None
    if kind is bool and (text or isinstance(value, bool)):
        return {"true": True, "false": False}[str(value).lower()]
    if isinstance(value, bool):
        raise ValueError(value)
    if kind is int and (text or isinstance(value, numbers.Integral)):
        return int(value)
    if kind is float and (text or isinstance(value, numbers.Real)) and math.isfinite(float(value)):
        return float(value)
    if kind is str and text:
        return str(value)
    raise ValueError(value)
