"""The flags that say how to read the user's data. `docs/files.md` explains them."""

import functools
import re
from collections.abc import Callable
from inspect import Parameter, signature
from typing import Annotated, Any, NamedTuple, cast

import typer

from fsdbench.estimators import FsdError

MaxLength = Annotated[
    int | None, typer.Option(min=2, help="Tokens in an example. Default for text: 512; in run, 64.")
]
MaskKey = Annotated[
    str | None,
    typer.Option(
        metavar="KEY",
        help="The file's mask of the positions that count, or none for all. Default: those that "
        "predict a label or an answer.",
    ),
]
ClassAxis = Annotated[
    int | None, typer.Option(help="Default: the one that the labels or the last layer show.")
]
DistanceName = Annotated[
    str | None, typer.Option(help="Default: what suits a Hugging Face model, else euclidean.")
]
Per = Annotated[
    str | None, typer.Option(help="example or position. Default: position for a language model.")
]
Precision = Annotated[
    str | None, typer.Option(help="Such as bfloat16, or saved for each as it is. Default: float32.")
]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run code that a model brings with it.")
]


class _Flag(NamedTuple):
    metavar: str
    help: str
    kind: Any = str
    """What typer parses."""
    numbers: type[float] | None = None
    """For text that holds several numbers."""


_FLAGS = {
    "target": _Flag("COLUMN", "The labels' column (name, number from 1, or last) or array."),
    "labels": _Flag("FILE", "Labels in a separate .npy or IDX file."),
    "array": _Flag("NAME", "The inputs' array, tensor or column; or a spreadsheet's sheet."),
    "columns": _Flag(
        "COLUMNS", "The inputs, in the network's order; or a pair of texts.", list[str]
    ),
    "drop": _Flag("COLUMNS", "Columns that are no inputs, such as id,date.", list[str]),
    "keep": _Flag("COLUMNS", "Inputs, though they look like row numbers.", list[str]),
    "header": _Flag("", "Whether a table's first row names its columns.", bool),
    "skip_rows": _Flag("N", "Lines to skip above a table.", int),
    "delimiter": _Flag("CHAR", "One character, tab or space; none for lines of text."),
    "decimal": _Flag("MARK", "The decimal mark: . or ,"),
    "encoding": _Flag("NAME", "A table's encoding, such as cp1251."),
    "values": _Flag("KIND", "pixels (scaled to [0, 1]), raw or tokens."),
    "channels": _Flag("WHERE", "The file's channel axis: first, last or none."),
    "shape": _Flag("SIZES", "One example's shape, such as 784 or 1,28,28.", numbers=int),
    "mean": _Flag("NUMBERS", "Subtracted from each channel or column.", numbers=float),
    "std": _Flag("NUMBERS", "Then divides each channel or column.", numbers=float),
    "resize": _Flag("SIZE", "Resize images: the shorter side, or HEIGHT,WIDTH.", numbers=int),
    "crop": _Flag("SIZE", "Then crop their centre: one side, or HEIGHT,WIDTH.", numbers=int),
    "color": _Flag("MODE", "Convert images to gray or rgb."),
    "exif": _Flag("WHAT", "apply or ignore the rotation that photos record."),
    "alpha": _Flag("WHAT", "drop transparency, or put images on white or black."),
}
"""One for each field of `ReadOptions`."""


def with_reading_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command these flags, in place of its keyword parameter `reading`."""
    declared = signature(command)
    parameters = [p for p in declared.parameters.values() if p.name != "reading"]
    for name, flag in _FLAGS.items():
        option = typer.Option(metavar=flag.metavar or None, help=flag.help)
        annotation = cast(Any, Annotated)[flag.kind | None, option]
        parameters.append(
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        )

    @functools.wraps(command)
    def with_flags(**given: Any) -> None:
        from fsdbench.datasets.readers.reading import ReadOptions  # Slow to import.

        flags = {name: given.pop(name) for name in _FLAGS}
        options = {name: _parse(name, value) for name, value in flags.items() if value is not None}
        command(**given, reading=ReadOptions(**options))

    vars(with_flags)["__signature__"] = declared.replace(parameters=parameters)
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_flags


def _parse(name: str, value: Any) -> Any:
    if (kind := _FLAGS[name].numbers) is None:
        return tuple(value) if isinstance(value, list) else value
    try:
        return tuple(map(kind, re.split("[,x×]", value.strip("()[] ,"))))
    except ValueError as error:
        numbers = "whole numbers" if kind is int else "numbers"
        raise FsdError(f"--{name} takes {numbers} with commas between; got {value!r}.") from error
