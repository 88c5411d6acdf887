"""The flags that say how to read the user's data. `docs/files.md` explains them."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from fsdbench.estimators import FsdError

if TYPE_CHECKING:
    from fsdbench.datasets.readers.reading import ReadOptions

Number = TypeVar("Number", int, float)


def _flag(metavar: str, purpose: str) -> Any:
    return typer.Option(metavar=metavar, help=purpose)


Target = Annotated[
    str | None, _flag("COLUMN", "The labels' column (name, number from 1, or last) or array.")
]
Labels = Annotated[str | None, _flag("FILE", "Labels in a .npy or IDX file of their own.")]
ArrayName = Annotated[str | None, _flag("NAME", "The inputs' array in a .npz file.")]
Columns = Annotated[list[str] | None, _flag("COLUMNS", "The inputs, in the network's order.")]
Drop = Annotated[list[str] | None, _flag("COLUMNS", "Columns that are no inputs, such as id,date.")]
Keep = Annotated[list[str] | None, _flag("COLUMNS", "Inputs, though they look like row numbers.")]
Header = Annotated[
    bool | None,
    typer.Option("--header/--no-header", help="Whether a table's first row names its columns."),
]
SkipRows = Annotated[int, typer.Option(min=0, metavar="N", help="Lines to skip above a table.")]
Delimiter = Annotated[str | None, _flag("CHAR", "One character, tab or space.")]
Decimal = Annotated[str | None, _flag("MARK", "The decimal mark: . or ,")]
Encoding = Annotated[str | None, _flag("NAME", "A table's encoding, such as cp1251.")]
Values = Annotated[str | None, _flag("KIND", "pixels (scaled to [0, 1]), raw or tokens.")]
Channels = Annotated[str | None, _flag("WHERE", "The file's channel axis: first, last or none.")]
Shape = Annotated[str | None, _flag("SIZES", "One example's shape, such as 784 or 1,28,28.")]
Mean = Annotated[str | None, _flag("NUMBERS", "Subtracted from each channel or column.")]
Std = Annotated[str | None, _flag("NUMBERS", "Then divides each channel or column.")]
Resize = Annotated[str | None, _flag("SIZE", "Resize images: the shorter side, or HEIGHT,WIDTH.")]
Crop = Annotated[str | None, _flag("SIZE", "Then crop their centre: one side, or HEIGHT,WIDTH.")]
Color = Annotated[str | None, _flag("MODE", "Convert images to gray or rgb.")]
Exif = Annotated[str | None, _flag("WHAT", "apply or ignore the rotation that photos record.")]


def with_reading_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command these flags, in place of its keyword parameter `reading`."""
    own, flags = inspect.signature(command), inspect.signature(_reading).parameters
    parameters = [p for p in own.parameters.values() if p.name != "reading"] + [*flags.values()]

    @functools.wraps(command)
    def with_flags(**given: Any) -> None:
        reading = _reading(**{name: given.pop(name) for name in flags})
        command(**given, reading=reading)

    vars(with_flags)["__signature__"] = own.replace(parameters=parameters)
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_flags


def _reading(
    *,
    target: Target = None,
    labels: Labels = None,
    array: ArrayName = None,
    columns: Columns = None,
    drop: Drop = None,
    keep: Keep = None,
    header: Header = None,
    skip_rows: SkipRows = 0,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    values: Values = None,
    channels: Channels = None,
    shape: Shape = None,
    mean: Mean = None,
    std: Std = None,
    resize: Resize = None,
    crop: Crop = None,
    color: Color = None,
    exif: Exif = None,
) -> "ReadOptions":
    from fsdbench.datasets.readers.reading import ReadOptions

    return ReadOptions(
        target=target,
        labels=labels,
        array=array,
        columns=tuple(columns or ()),
        drop=tuple(drop or ()),
        keep=tuple(keep or ()),
        header=header,
        skip_rows=skip_rows,
        delimiter=delimiter,
        decimal=decimal,
        encoding=encoding,
        values=values,
        channels=channels,
        shape=parse_numbers("--shape", shape, int),
        mean=parse_numbers("--mean", mean, float),
        std=parse_numbers("--std", std, float),
        resize=parse_numbers("--resize", resize, int),
        crop=parse_numbers("--crop", crop, int),
        color=color,
        exif=exif,
    )


def parse_numbers(flag: str, text: str | None, kind: type[Number]) -> tuple[Number, ...]:
    if text is None:
        return ()
    try:
        return tuple(map(kind, re.split("[,x×]", text.strip("()[] ,"))))
    except ValueError as error:
        numbers = "whole numbers" if kind is int else "numbers"
        raise FsdError(f"{flag} takes {numbers} with commas between; got {text!r}.") from error
