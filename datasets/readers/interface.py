"""What the readers of users' files are asked, and what they give back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from numpy.typing import NDArray

from fsdbench.estimators import FsdError

Array: TypeAlias = NDArray[Any]

NO_TARGET = "none"

# Options that only some kinds of file have a use for.
FOR_COLUMNS = ("columns", "drop", "keep")
FOR_TEXT = ("header", "skip_rows", "delimiter")
FOR_TABLES = (*FOR_COLUMNS, *FOR_TEXT, "decimal", "encoding")
FOR_IMAGES = ("resize", "crop", "color", "exif", "alpha")

_CHOICES = {
    "decimal": (".", ","),
    "values": ("pixels", "raw", "tokens"),
    "channels": ("first", "last", "none"),
    "color": ("gray", "rgb"),
    "exif": ("apply", "ignore"),
    "alpha": ("drop", "white", "black"),
}


@dataclass(frozen=True)
class ReadOptions:
    """Each settles one thing that a file may leave open, and has a flag of the same name."""

    target: str | None = None
    labels: str | None = None
    array: str | None = None
    columns: Sequence[str] = ()
    drop: Sequence[str] = ()
    keep: Sequence[str] = ()
    header: bool | None = None
    skip_rows: int = 0
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    values: str | None = None
    channels: str | None = None
    shape: Sequence[int] = ()
    mean: Sequence[float] = ()
    std: Sequence[float] = ()
    resize: Sequence[int] = ()
    crop: Sequence[int] = ()
    color: str | None = None
    exif: str | None = None
    alpha: str | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                raise FsdError.unknown(f"--{name}", getattr(self, name), choices)
        for name in ("shape", "resize", "crop", "std"):
            if not all(value > 0 for value in getattr(self, name)):
                raise FsdError(f"--{name} takes positive numbers.")
        if self.skip_rows < 0:
            raise FsdError("--skip-rows cannot be negative.")
        if max(len(self.resize), len(self.crop)) > 2:
            raise FsdError("--resize and --crop take one size, or a height and a width.")

    def refuse(self, kind: str, *names: str) -> None:
        """Raise an error if any of these options is set, since it has no effect on `kind`."""
        for name in names:
            if getattr(self, name) not in (getattr(ReadOptions, name), []):
                raise FsdError(f"--{name.replace('_', '-')} does not apply to {kind}.")


@dataclass
class RawData:
    """Arrays as the file has them. Labels may be text."""

    kind: Literal["array", "table", "images", "prepared"]
    """`prepared` images are the network's inputs already."""
    inputs: Array
    labels: Array | None = None
    test_inputs: Array | None = None
    test_labels: Array | None = None
    notes: list[str] = field(default_factory=list)
    columns: Sequence[str] = ()
    """The inputs' names, in lower case and without spaces, if a table has a header."""


def listed(names: Sequence[object], limit: int = 8) -> str:
    """For a message: all of a few names, or the first and last of many."""
    shown = [repr(str(name)[:40]) for name in names]
    return ", ".join(shown if len(shown) <= limit else [*shown[: limit - 2], "...", shown[-1]])


def dims(shape: Sequence[int]) -> str:
    """A shape for a message: 3×32×32."""
    return "×".join(map(str, shape))
