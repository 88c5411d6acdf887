"""`fsdbench run` as a function."""

import dataclasses
import warnings
from collections.abc import Iterable, Sequence
from numbers import Real
from os import PathLike
from typing import Any, TypeAlias, get_type_hints

from pydantic import TypeAdapter, ValidationError

from fsdbench.datasets.readers.reading import ReadOptions
from fsdbench.estimators import Estimator, FsdError, register
from fsdbench.estimators.basics.options import format_options, options_of
from fsdbench.estimators.basics.plugins import loaded_plugins
from fsdbench.estimators.basics.registry import origin_of
from fsdbench.estimators.core.interface import ESTIMATORS
from fsdbench.harness.planning.problem import Choice
from fsdbench.harness.runs.flags import Flags
from fsdbench.harness.runs.launch import launch
from fsdbench.reports.results import Results

Given: TypeAlias = str | Estimator | type[Estimator]


def run_experiments(
    experiments: str | Sequence[str] | None = None,
    *,
    estimators: Given | Sequence[Given] | None = None,
    out: str | PathLike[str] = "results",
    profile: str = "quick",
    seeds: str | Iterable[int] | None = None,
    jobs: int | None = None,
    **flags: Any,
) -> Results | None:
    """Run experiments and write the report. Call it again to resume.

    A job that fails costs the others nothing: it gives a warning, and is among the result's
    `notes`. With `dry_run=True` the jobs are only listed, and None is returned.

    Args:
        experiments: Such as "fidelity", or figures and tables such as "figure-3a". None: all.
        estimators: Names such as "ntk[size=50]", instances or classes. None: all that are known.
        out: The result folder to add to.
        profile: "quick", "standard" or "paper".
        seeds: A list of them, not a count. None: the profile's.
        jobs: The number of processes. None: one for each core, up to 8.
        **flags: The other flags of `fsdbench run`, with underscores, such as `data_dir`.
    """
    flags |= {"out": out, "profile": profile, "jobs": jobs}
    if estimators is not None:
        flags["estimators"] = ",".join(map(_spec, _listed(estimators)))
    if seeds is not None:
        if not isinstance(seeds, Iterable):
            raise FsdError(f"seeds is a list such as [20, 21], not a count; got {seeds!r}.")
        flags["seeds"] = ",".join(map(str, _listed(seeds)))
    # Workers need the files that `load_plugin` has run here.
    flags["plugin"] = [*_listed(flags.get("plugin") or ()), *loaded_plugins()]
    kinds = {field.name: kind for kind in (ReadOptions, Choice, Flags) for field in _fields(kind)}
    if unknown := [name for name in flags if name not in kinds]:
        raise FsdError.unknown("argument of run_experiments", unknown[0], kinds)
    reading, choice, chosen = (_checked(kind, flags) for kind in (ReadOptions, Choice, Flags))
    problem = Choice(**choice, reading=ReadOptions(**reading))
    for failure in launch(_listed(experiments or ()), problem, settings := Flags(**chosen)):
        warnings.warn(failure, stacklevel=2)
    return None if settings.dry_run else Results(settings.out)


def _spec(given: Given) -> str:
    """The text that stands for it on the command line. An unregistered class gets its own name."""
    if isinstance(given, str):
        return given
    kind = given if isinstance(given, type) else type(given)
    if not issubclass(kind, Estimator):
        raise FsdError(f"estimators takes names and subclasses of Estimator, not {given!r}.")
    known = (
        n for n, other in ESTIMATORS.available().items() if origin_of(other) == origin_of(kind)
    )
    register(name := next(known, kind.__name__))(kind)
    usual = options_of(kind())
    options = usual if isinstance(given, type) else options_of(given)
    changed = {key: value for key, value in options.items() if value != usual[key]}
    return f"{name}[{format_options(changed)}]"


def _listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)


def _fields(kind: type) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(kind) if field.name != "reading"]


def _checked(kind: type, flags: dict[str, Any]) -> dict[str, Any]:
    """Those that are its fields, in the types that the command line would give them."""
    hints, found = get_type_hints(kind, include_extras=True), {}
    for field in (field for field in _fields(kind) if flags.get(field.name) is not None):
        value = flags[field.name]
        if field.default == ():
            value = tuple(_listed(value))
        elif isinstance(value, PathLike | Real) and hints[field.name] == str | None:
            value = str(value)
        try:
            found[field.name] = TypeAdapter(hints[field.name]).validate_python(value)
        except ValidationError as error:
            raise FsdError(f"{field.name}={value!r}: {error.errors()[0]['msg']}.") from error
    return found
