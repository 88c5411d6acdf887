"""What the commands share: flags from a class of options, and a quick start."""

import gc
import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import MISSING, Field, fields
from types import GenericAlias
from typing import Annotated, Any, TypeVar, cast, get_args

import typer

from fsdbench.harness.options import Flag, Options, spelled, takes_several

Kind = TypeVar("Kind", bound=Options)


def with_flags(
    kind: type[Kind], without: Collection[str] = ()
) -> Callable[[Callable[[Kind], None]], Callable[..., None]]:
    """Turns a function of options into a command that has a flag for each of their fields."""
    declared = {option.name: option for option in fields(kind)}
    # In `--help`, the command's own flags come before those that it shares.
    names = dict.fromkeys(name for base in kind.__mro__ for name in inspect.get_annotations(base))
    parameters = [_parameter(declared[name]) for name in names if name not in without]

    def decorate(function: Callable[[Kind], None]) -> Callable[..., None]:
        def command(**given: Any) -> None:
            function(kind(**given))

        command.__name__, command.__doc__ = function.__name__, function.__doc__
        command.__annotations__ = {one.name: one.annotation for one in parameters}
        vars(command)["__signature__"] = inspect.Signature(parameters)
        return command

    return decorate


def _parameter(option: "Field[Any]") -> inspect.Parameter:
    """The option as typer reads it from a signature."""
    flag: Flag = option.metadata["flag"]
    kind: Any = option.type
    if flag.parse is not None:
        kind = str
    elif takes_several(option):
        kind = GenericAlias(list, get_args(kind)[0])
    details: dict[str, Any] = {"help": flag.help, "metavar": flag.metavar, "min": flag.least}
    if flag.positional:
        declaration = typer.Argument(hidden=flag.help is None, **details)
    elif kind == bool | None:  # It also gets a --no-... flag.
        declaration = typer.Option(**details)
    else:
        declaration = typer.Option(flag.spelling or spelled(option.name), **details)
    default = {MISSING: inspect.Parameter.empty, (): None}.get(option.default, option.default)
    annotation = cast(Any, Annotated)[kind, declaration]
    return inspect.Parameter(
        option.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


@contextmanager
def heavy_imports() -> Iterator[None]:
    """Pauses the garbage collector while a command imports torch or pandas, which halves the time.

    They make a million lasting objects. It would walk those again and again, and once more at exit.
    """
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
        gc.enable()
