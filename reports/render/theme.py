"""What all figures share: the theme, an author's choices, the stamp, layouts, and saving."""

import io
import math
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import is_color_like
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator
from PIL import Image

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.basics.options import swept_specs
from fsdbench.reports.folder.origins import on_other_networks
from fsdbench.reports.folder.studies import Study, describe_reductions, describe_seeds

_INCHES = {1: 3.4, 2: 7.0}


@dataclass(frozen=True)
class FigureStyle:
    """An author's choices. A report's scores and tables have every method, under its own label.

    Args:
        estimators: The labels of the methods to show. None: all.
        names: By label, what to call a method.
        columns: The width, in columns of a two-column paper: 1 or 2.
        stamp: Whether a figure says which data, profile and seeds it shows.
        svg: Whether a report has SVG files beside the PNG and PDF ones.
        colors: By label, a colour that matplotlib knows, such as "crimson" or "#DC143C".
        panel: The only panel to draw, of a figure whose panels have names.
    """

    estimators: Sequence[str] | None = None
    names: Mapping[str, str] = field(default_factory=dict)
    columns: int = 2
    stamp: bool = True
    svg: bool = False
    colors: Mapping[str, str] = field(default_factory=dict)
    panel: str | None = None

    def __post_init__(self) -> None:
        for label, color in self.colors.items():
            if not is_color_like(color):
                raise FsdError(
                    f"The colour of {label} must be a name such as crimson, or a code such as "
                    f"'#DC143C'; got {color!r}."
                )
        if self.columns not in _INCHES:
            raise FsdError(f"A figure is 1 or 2 columns wide, not {self.columns!r}.")
        if isinstance(self.estimators, str) or (
            self.estimators is not None and not self.estimators
        ):
            raise FsdError(f"estimators is a list of labels, not {self.estimators!r}.")
        if self.estimators is not None:
            labels = [label for given in self.estimators for label in swept_specs(given)]
            object.__setattr__(self, "estimators", labels)

    @property
    def width(self) -> float:
        """In inches."""
        return _INCHES[self.columns]

    def name_of(self, label: str) -> str | None:
        """What the user calls a method, if anything. An estimator's name serves its variants."""
        estimator, bracket, rest = label.partition("[")
        if label not in self.names and bracket and estimator in self.names:
            return f"{self.names[estimator]} ({rest.replace(']', ')', 1)}"
        return self.names.get(label)

    @property
    def is_narrow(self) -> bool:
        return self.columns == 1


STYLE: ContextVar[FigureStyle] = ContextVar("style")
"""The style of the figure that is being drawn. `themed` sets it."""


def current_style() -> FigureStyle:
    return STYLE.get(FigureStyle())


_INK = "0.15"
_SETTINGS: dict[Any, Any] = {
    "figure.constrained_layout.use": True,
    "font.sans-serif": ["DejaVu Sans"],
    **dict.fromkeys(["font.size", "axes.labelsize", "axes.titlesize"], 7.68),
    **dict.fromkeys(["xtick.labelsize", "ytick.labelsize", "legend.fontsize"], 7.04),
    "legend.title_fontsize": 7.68,
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor"], _INK),
    **dict.fromkeys(["xtick.color", "ytick.color"], _INK),
    **dict.fromkeys(["axes.linewidth", "xtick.major.width", "ytick.major.width"], 0.6),
    **dict.fromkeys(["xtick.minor.width", "ytick.minor.width"], 0.4),
    **dict.fromkeys(["xtick.major.size", "ytick.major.size"], 2.5),
    **dict.fromkeys(["xtick.minor.size", "ytick.minor.size"], 1.5),
    **dict.fromkeys(["axes.spines.top", "axes.spines.right"], False),
    "axes.axisbelow": True,
    "grid.color": "0.92",
    "lines.linewidth": 1.2,
    "lines.markersize": 4.8,
    "lines.solid_capstyle": "round",
    "patch.edgecolor": "white",
    "patch.force_edgecolor": True,
    "patch.linewidth": 0.8,
}
_SAVING: dict[Any, Any] = {
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "ps.fonttype": 42,
    "savefig.dpi": 200,
    "svg.hashsalt": "fsdbench",  # Otherwise the same figure gets new ids each time.
}


class PaperFigure(Figure):
    """Is saved with our settings wherever it goes, and shows in a notebook without pyplot."""

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        with mpl.rc_context(_SAVING):
            super().savefig(*args, **kwargs)

    def _repr_png_(self) -> bytes:
        self.savefig(png := io.BytesIO(), format="png", dpi=130)
        return png.getvalue()


def new_figure(height: float, width: float = float("inf")) -> Figure:
    """In inches, and no wider than the chosen columns."""
    return PaperFigure((min(width, current_style().width), height))


def literal(name: str, width: int = 48) -> str:
    """A name for matplotlib, which would read `$…$` as a formula. A long one loses its middle."""
    if len(name) > width:
        name = f"{name[: width // 2]}…{name[1 - width // 2 :]}"
    return name.replace("$", r"\$")


def display_name(name: str, width: int = 48) -> str:
    """What the user calls a method, whole; or else its label, which may be shortened."""
    given = current_style().name_of(name)
    return literal(name, width) if given is None else literal(given, len(given))


@contextmanager
def themed(style: FigureStyle | None = None) -> Iterator[None]:
    """Our settings over matplotlib's defaults, so that a user's matplotlibrc changes nothing."""
    defaults: dict[Any, Any] = {k: v for k, v in mpl.rcParamsDefault.items() if k != "backend"}
    token = STYLE.set(style or FigureStyle())
    try:
        with mpl.rc_context(defaults | _SETTINGS | _SAVING):
            yield
    finally:
        STYLE.reset(token)


def stamp(figure: Figure, study: Study, table: pd.DataFrame) -> None:
    """Say on the figure which data, profile and seeds it shows, and with what reductions.

    It also tells of published rows that were measured on other networks than the rest.
    """
    title = study.title
    if any(piece.get("published") for piece in study.pieces):
        sources = (name for name, rows in study.tables.items() if set(rows) <= set(table))
        elsewhere = on_other_networks(study)
        others = {name for source in sources for name in elsewhere.get(source, ())}
        if shown := sorted(others.intersection(table["name"])):
            listed = ", ".join(shown) if len(shown) < 4 else f"{len(shown)} published settings"
            title = f"On other networks: {listed}. {title}"
    stamp_as(figure, title, table, [study])


def stamp_as(figure: Figure, title: str, table: pd.DataFrame, studies: Iterable[Study]) -> None:
    if current_style().stamp:
        lines = f"{title}, {describe_seeds([table])}", describe_reductions(studies)
        words = "\n".join(wrapped(figure, literal(line, 200)) for line in lines).strip()
        figure.suptitle(words, x=0.995, ha="right", fontsize=6.5, color="0.35")


def wrapped(figure: Figure, line: str) -> str:
    """Small print, in lines that fit the figure."""
    return textwrap.fill(line, round(19 * figure.get_figwidth()), break_on_hyphens=False)


def method_panels(
    count: int, x_label: str, y_label: str, aspect: float = 1.08, legend_lines: int = 0
) -> tuple[Figure, list[Axes]]:
    """A grid with a panel for each of `count` methods, and one pair of axis labels."""
    style = current_style()
    rows = math.ceil(count / (2 if style.is_narrow else 5))
    columns = math.ceil(count / rows)
    size = min(2.6, (style.width - 0.4) / columns)
    height = 0.6 + aspect * size * rows + 0.15 * legend_lines
    figure = new_figure(height, max(0.4 + size * columns, 4.6))
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for index, axes in enumerate(panels):
        axes.tick_params(labelleft=index % columns == 0)
    if legend_lines:  # It takes the place of a label for all panels.
        panels[(rows - 1) * columns + (count - 1) % columns // 2].set_xlabel(x_label)
    else:
        figure.supxlabel(x_label, fontsize="medium")
    figure.supylabel(y_label, fontsize="medium")
    return figure, panels


def legend_below(figure: Figure, entries: Mapping[str, Artist], columns: int) -> None:
    """`columns` is for a wide figure and short names."""
    count = max(2, round(columns * figure.get_figwidth() / 7))
    letters = np.array([7 + len(words) for words in entries])  # A marker takes the room of seven.
    while count > 1 and (
        sum(column.max(initial=0) for column in np.array_split(letters, count))
        > 20 * figure.get_figwidth()
    ):
        count -= 1
    spacing = {"columnspacing": 1, "handletextpad": 0.4, "frameon": False, "fontsize": 6.5}
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=count, **spacing)


def two_panels(height: float, **sharing: Any) -> tuple[Figure, list[Axes]]:
    """Side by side; in a narrow figure, one above the other."""
    is_narrow = current_style().is_narrow
    figure = new_figure(height * (1.8 if is_narrow else 1))
    return figure, list(figure.subplots(*((2, 1) if is_narrow else (1, 2)), **sharing))


def title_panel(axes: Axes, name: str, remark: str) -> None:
    """Names with options get a line for those, so that neighbouring titles stay apart."""
    if current_style().name_of(name) is not None:
        title = textwrap.fill(display_name(name), 18)
    else:
        lines = name.replace("[", "\n[", 1).replace(" (", "\n(", 1).split("\n")
        title = "\n".join(literal(line, 22) for line in lines)
    axes.set_title(title, loc="left", pad=3, weight="bold")
    axes.text(0.05, 0.97, remark, transform=axes.transAxes, va="top", fontsize="small")


def log_limits(values: pd.Series | pd.DataFrame) -> tuple[float, float]:
    numbers = np.ravel(values)
    positive = numbers[numbers > 0]
    return (positive.min() / 2, positive.max() * 2) if len(positive) else (0.1, 10)


def against_truth(axes: Axes, table: pd.DataFrame, true: str, y_ticks: int) -> None:
    """Logarithmic axes that hold the whole table's estimates, with the diagonal."""
    across = log_limits(table[true])
    axes.set(xscale="log", yscale="log", xlim=across, ylim=log_limits(table[[true, "estimate"]]))
    axes.plot(across, across, color="0.25", lw=0.6, zorder=3)
    log_ticks(axes.xaxis, 4)
    log_ticks(axes.yaxis, y_ticks)


def log_ticks(axis: Axis, count: int) -> None:
    axis.set(major_locator=LogLocator(numticks=count), minor_locator=NullLocator())


def png_and_pdf(figure: Figure) -> tuple[bytes, bytes]:
    png = _png_with_palette(figure)
    figure.set_layout_engine("none")  # The layout is done, and is most of the work.
    # Without a date, the same tables give the same file.
    figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
    return png, pdf.getvalue()


def svg(figure: Figure) -> bytes:
    figure.savefig(content := io.BytesIO(), format="svg", metadata={"Date": None})
    return content.getvalue()


def _png_with_palette(figure: Figure) -> bytes:
    """256 colours take under half the bytes, in the file and in the page that embeds it."""
    figure.savefig(buffer := io.BytesIO(), format="png", pil_kwargs={"compress_level": 0})
    with Image.open(buffer) as image:
        colors = image.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
        colors.save(png := io.BytesIO(), "png", dpi=image.info["dpi"])
    return png.getvalue()
