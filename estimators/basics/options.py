"""Estimators' options: their types, and the notation `name[key=value,...]`."""

import dataclasses
import numbers
import re
import typing
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache
from itertools import product
from types import UnionType
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, Union, get_args, get_type_hints

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from fsdbench.estimators.basics.errors import FsdError

Option: TypeAlias = bool | int | float | str | None
Count: TypeAlias = Annotated[int, Field(ge=1)]
Built = TypeVar("Built")

# By pydantic's type of error.
_WANTED = {
    "bool_type": "true or false",
    "finite_number": "a finite number",
    "float_type": "a finite number",
    "greater_than": "above {gt:g}",
    "greater_than_equal": "at least {ge:g}",
    "int_type": "a whole number",
    "less_than_equal": "at most {le:g}",
    "literal_error": "{expected}",
    "string_type": "text",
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
    for key, value in split_options(match[2] or ""):
        if value is None:
            raise FsdError(
                f"The option {key!r} in {spec!r} has no value. Write {key}=VALUE, or join several "
                "values of one option with |."
            )
        if key in options:
            raise FsdError(f"The option {key!r} appears twice in {spec!r}.")
        options[key] = value
    return match[1].strip(), options


def split_options(text: str) -> list[tuple[str, str | None]]:
    """`key=value,...` as pairs. A key without `=` gets None.

    Nothing is refused, since a stored table may have a plugin's default with a comma in it.
    """
    items = (item.partition("=") for item in text.split(",") if item.strip())
    return [(key.strip(), value.strip() if equals else None) for key, equals, value in items]


def swept_specs(spec: str) -> list[str]:
    """The specs that `mine[size=10|40]` stands for: one for each combination of the values."""
    if not re.search(r"\[.*\|.*\]$", spec.strip()):
        return [spec]
    name, options = parse_spec(spec)
    rows = product(*([value.strip() for value in text.split("|")] for text in options.values()))
    return [f"{name}[{format_options(dict(zip(options, row, strict=True)))}]" for row in rows]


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
    hints = get_type_hints(kind)
    for field in dataclasses.fields(kind):
        where = f"The option {field.name!r} of {kind.__name__}"
        if field.name in reserved:
            raise FsdError(f"{where} clashes with an argument of fit. Read it from the context.")
        if field.default is dataclasses.MISSING:
            raise FsdError(f"{where} needs a default.")
        if not _is_plain(hints[field.name]):
            raise FsdError(f"{where} must be a bool, int, float, str or Literal, or None.")


def _is_plain(hint: Any) -> bool:
    if typing.get_origin(hint) in (Union, UnionType):
        return all(map(_is_plain, get_args(hint)))
    return typing.get_origin(hint) is Literal or hint in get_args(Option)


def build(name: str, kind: type[Built], given: Mapping[str, object]) -> Built:
    """An estimator, or another dataclass, with checked options. Text is read as their types."""
    hints = get_type_hints(kind, include_extras=True)
    known = [field.name for field in dataclasses.fields(typing.cast(Any, kind))]
    values = {}
    for key, value in given.items():
        if key not in known:
            raise FsdError.unknown(f"{name} option", key, known)
        readings = [_parse(value), str(value)] if isinstance(value, str) else [value]
        values[key] = checked(f"The {name} option {key!r}", hints[key], *readings)
    try:
        return kind(**values)
    except ValueError as error:
        raise FsdError(f"Bad options for {name}: {error}") from error


def require_bounds(options: Any) -> None:
    """Check each field that the class, or a base class, annotates with a bound such as `Count`."""
    for name, hint in _bounded_fields(options.__class__):
        if (value := getattr(options, name)) is not None:
            checked(f"The option {name!r}", hint, value)


def checked(what: str, hint: Any, *readings: object) -> Any:
    """The first reading of a value that fits the annotation. NumPy's numbers become Python's."""
    faults = []
    for value in readings:
        if isinstance(value, numbers.Real) and not isinstance(value, bool):
            value = int(value) if isinstance(value, numbers.Integral) else float(value)
        try:
            return _adapter(hint).validate_python(value)
        except ValidationError as error:
            faults.append(error.errors())
    wanted = [_WANTED.get(f["type"], "valid").format_map(f.get("ctx", {})) for f in faults[0]]
    if type(None) in get_args(hint):
        wanted.append("none")
    raise FsdError(f"{what} must be {' or '.join(wanted)}, not {faults[0][0]['input']!r}.")


def _parse(text: str) -> Option:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return {"none": None, "true": True, "false": False}.get(text.lower(), text)


@cache
def _adapter(hint: Any) -> TypeAdapter[Any]:
    return TypeAdapter(hint, config=ConfigDict(strict=True, allow_inf_nan=False))


@cache
def _bounded_fields(kind: type) -> list[tuple[str, Any]]:
    found = []
    for base in filter(dataclasses.is_dataclass, kind.__mro__):
        plain, full = get_type_hints(base), get_type_hints(base, include_extras=True)
        found += [(name, hint) for name, hint in full.items() if hint != plain[name]]
    return list(dict.fromkeys(found))
