"""What the author of a paper may choose about a figure."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

from fsdbench.estimators.basics.errors import FsdError

_INCHES = {1: 3.4, 2: 7.0}


@dataclass(frozen=True)
class FigureStyle:
    """Choices for figures. Scores and tables always have every method, under its own label.

    Args:
        estimators: The labels of the methods to show. None: all.
        names: By label, what to call a method.
        columns: The width, in columns of a two-column paper: 1 or 2.
        stamp: Whether a figure says which data, profile and seeds it shows.
        svg: Whether a report has SVG files beside the PNG and PDF ones.
    """

    estimators: Sequence[str] | None = None
    names: Mapping[str, str] = field(default_factory=dict)
    columns: int = 2
    stamp: bool = True
    svg: bool = False

    def __post_init__(self) -> None:
        if self.columns not in _INCHES:
            raise FsdError(f"A figure is 1 or 2 columns wide, not {self.columns!r}.")
        if isinstance(self.estimators, str) or (
            self.estimators is not None and not self.estimators
        ):
            raise FsdError(f"estimators is a list of labels, not {self.estimators!r}.")

    @property
    def width(self) -> float:
        """In inches."""
        return _INCHES[self.columns]

    @property
    def is_narrow(self) -> bool:
        return self.columns == 1


STYLE: ContextVar[FigureStyle] = ContextVar("style")
"""The style of the figure that is being drawn. `themed` sets it."""


def current_style() -> FigureStyle:
    return STYLE.get(FigureStyle())
