"""Figures with a panel for each method."""

import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from fsdbench.reports.render.theme import WIDTH, literal

_MAX_COLUMNS = 5


def method_panels(
    count: int, x_label: str, y_label: str, aspect: float = 1.08
) -> tuple[Figure, list[Axes]]:
    rows = math.ceil(count / _MAX_COLUMNS)
    columns = math.ceil(count / rows)
    size = min(2.6, (WIDTH - 0.4) / columns)
    figure = Figure((max(0.4 + size * columns, 4.6), 0.6 + aspect * size * rows))
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for index, axes in enumerate(panels):
        axes.tick_params(labelleft=index % columns == 0)
    figure.supxlabel(x_label, fontsize="medium")
    figure.supylabel(y_label, fontsize="medium")
    return figure, panels


def title_panel(axes: Axes, name: str, remark: str) -> None:
    """Names with options get a line for those, so that neighbouring titles stay apart."""
    lines = name.replace("[", "\n[", 1).replace(" (", "\n(", 1).split("\n")
    axes.set_title("\n".join(literal(line, 22) for line in lines), loc="left", pad=3, weight="bold")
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
