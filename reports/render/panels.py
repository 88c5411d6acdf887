"""Layouts and axes that several figures share."""

import math
import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from fsdbench.reports.render.style import current_style
from fsdbench.reports.render.theme import display_name, literal, new_figure


def method_panels(
    count: int, x_label: str, y_label: str, aspect: float = 1.08, legend_lines: int = 0
) -> tuple[Figure, list[Axes]]:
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
    """`columns` is for a wide figure."""
    count = max(2, round(columns * figure.get_figwidth() / 7))
    spacing = {"columnspacing": 1, "handletextpad": 0.4, "frameon": False, "fontsize": 6.5}
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=count, **spacing)


def two_panels(height: float, **sharing: Any) -> tuple[Figure, list[Axes]]:
    """Side by side; in a narrow figure, one above the other."""
    is_narrow = current_style().is_narrow
    figure = new_figure(height * (1.8 if is_narrow else 1))
    return figure, list(figure.subplots(*((2, 1) if is_narrow else (1, 2)), **sharing))


def title_panel(axes: Axes, name: str, remark: str) -> None:
    """Names with options get a line for those, so that neighbouring titles stay apart."""
    if name in current_style().names:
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
