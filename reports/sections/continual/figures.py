"""Figures 2 and 5, and accuracy against bytes."""

import itertools
import math
from collections import defaultdict
from typing import Any, cast

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, NullLocator
from matplotlib.transforms import Affine2DBase, ScaledTranslation, blended_transform_factory

from fsdbench.reports.core.chapter import Chapter
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.papers.display_order import CIFAR, benchmark_of, in_order, remark_on, titled
from fsdbench.reports.render.theme import WIDTH, literal, look, stamp_as

# Accuracy is drawn as its distance from 100, on a logarithmic axis that ends here.
_MIN_ERROR = 0.01
# Inches for a line of small text.
_LINE = 0.115
_FILLS = ("none", "left", "right", "bottom", "top")


def whole_runs(matrix: pd.DataFrame) -> pd.DataFrame:
    """The accuracy matrices of the methods that learned every task, on every seed."""
    tasks = matrix["tasks"].fillna(matrix["learned"].max())
    last = (matrix["learned"] == tasks).groupby([matrix["name"], matrix["seed"]]).transform("sum")
    whole = (last == tasks) & ~matrix["any_diverged"]
    return matrix[whole.groupby(matrix["name"]).transform("all")]


def accuracy_bytes_figure(chapter: Chapter) -> Figure | None:
    """Final accuracy against all stored bytes, a panel per data set. Upper left is better."""
    studies = [s for s in chapter.having("continual") if s.scores["continual"]["accuracy"].count()]
    if not studies:
        return None
    points = [study.scores["continual"].dropna(subset="accuracy") for study in studies]
    styles, limits = _styles(pd.concat(points)), _bytes_limits(pd.concat(points)["nbytes"])
    rows = math.ceil(len(studies) / 3)
    columns = math.ceil(len(studies) / rows)
    figure = Figure((WIDTH, 0.5 + 2.3 * rows + 1.3 * _LINE * math.ceil(len(styles) / 4)))
    for index, (study, scores) in enumerate(zip(studies, points, strict=True)):
        axes = figure.add_subplot(rows, columns, index + 1)
        errors = (100 - scores["accuracy"]).clip(lower=_MIN_ERROR)
        for name, size, error in zip(scores["name"], scores["nbytes"], errors, strict=True):
            axes.plot(size, error, ms=4.5, mew=0.6, alpha=0.9, **styles[name])
        axes.set(xscale="log", xlim=limits, axisbelow=True)
        axes.set(yscale="log", ylim=(1.6 * errors.max(), errors.min() / 1.6))
        span = errors.max() / errors.min()
        subs = (1, 1.5, 2, 3, 4, 5, 7) if span < 4 else (1, 2, 5) if span < 300 else (1,)
        axes.xaxis.set(major_locator=LogLocator(numticks=4), major_formatter=EngFormatter("B"))
        axes.yaxis.set_major_locator(LogLocator(subs=subs, numticks=12))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda error, _: f"{100 - error:g}"))
        axes.minorticks_off()
        axes.grid()
        if index % columns == 0 or any(other.score != study.score for other in studies):
            axes.set_ylabel(f"Final {literal(study.score)} (%),\nlogarithmic in the error")
        if index >= len(studies) - columns:
            axes.set_xlabel("All stored bytes")
        remarks = [remark_on(study.dataset), scores["scenario"].mode()[0]]
        title = f"{literal(study.dataset, 28)}\n{literal(', '.join(filter(None, remarks)), 28)}"
        axes.set_title(title, loc="left", weight="bold", size=7)
    handles = [Line2D([], [], ls="", ms=4.5, mew=0.6, **style) for style in styles.values()]
    names = [literal(name, 32) for name in styles]
    figure.legend(handles, names, loc="outside lower center", ncols=4, frameon=False, fontsize=6.5)
    runs = pd.concat(study.tables["continual"] for study in studies)
    stamp_as(figure, chapter.title, runs, studies)
    return figure


def figure_2(study: Study) -> Figure:
    """What each method carries after each task: as the paper counts it, and in bytes."""
    rows = whole_runs(study.tables["continual_matrix"])
    styles = _styles(rows)
    carried = rows[rows["task"] == rows["learned"]].groupby(["name", "learned"])
    figure = Figure((WIDTH, max(2.8, 0.8 + _LINE * len(styles))))
    titles = {"datapoints": "Datapoints, as the paper counts", "nbytes": "All stored bytes"}
    for axes, (column, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        curves = _strict_means(carried[column]).dropna()
        ends = {}
        for name, curve in curves.groupby("name"):
            tasks = curve.index.get_level_values("learned")
            axes.plot(tasks, curve, lw=0.8, ms=3, mew=0.5, **styles[name])
            ends[name] = curve.iloc[-1]
        if column == "datapoints":
            axes.set_yscale("symlog", linthresh=1, linscale=0.5)
            axes.set_ylim(-0.3, 2 * max([5, *curves]))
            axes.yaxis.set_major_formatter("{x:,.0f}")
        else:
            axes.set(yscale="log", ylim=_bytes_limits(curves))
            axes.yaxis.set_major_formatter(EngFormatter("B"))
        axes.yaxis.set_minor_locator(NullLocator())
        last = int(rows["learned"].max())
        axes.set(xlabel="Tasks learned", xlim=(0.8, last + 0.1), xticks=_task_ticks(last))
        axes.set_title(title, loc="left", weight="bold")
        axes.grid(axis="y")
        _name_ends(axes, ends, styles)
        if unknown := len(styles) - len(ends):
            remark = f"not known for {unknown} of {len(styles)}"
            axes.text(0.03, 0.99, remark, transform=axes.transAxes, va="top", fontsize="small")
    _stamp(figure, study, rows)
    return figure


def figure_5(study: Study) -> Figure:
    """Each task's accuracy after the last task, as a shaded table with a row per method."""
    rows = whole_runs(study.tables["continual_matrix"])
    styles = _styles(rows)
    final = rows[rows["learned"] == rows.groupby("name")["learned"].transform("max")]
    means = _strict_means(final.groupby(["name", "task"])["accuracy"]).unstack().loc[list(styles)]
    values, (count, tasks) = means.to_numpy(float), means.shape
    figure = Figure((min(WIDTH, max(5.4, 2 + 0.5 * tasks)), 0.9 + 0.15 * count))
    axes = figure.subplots()
    # Darker is worse, so that what was forgotten stands out.
    known = values[~np.isnan(values)]
    high = known.max() if known.size else 100
    low = known.min(initial=high - 1)
    axes.imshow(values, cmap="Blues_r", vmin=low, vmax=high, aspect="auto", interpolation="none")
    for (row, column), value in np.ndenumerate(values if tasks <= 12 else values[:0]):
        color = "white" if value < low + 0.4 * (high - low) else "black"
        shown = "" if math.isnan(value) else f"{value:.1f}"
        axes.text(column, row, shown, ha="center", va="center", color=color, size=6).set(
            in_layout=False
        )
    if tasks > 12:
        figure.colorbar(axes.images[0])
    for row, style in enumerate(styles.values()):
        axes.plot(-0.5 - 0.02 * tasks, row, ms=4, mew=0.6, **style)
    axes.set_yticks(range(count), [literal(name, 36) for name in styles])
    axes.set_xticks([task - 1 for task in _task_ticks(tasks)], map(str, _task_ticks(tasks)))
    axes.set(xlabel="Task", xlim=(-0.5 - 0.04 * tasks, tasks - 0.5), frame_on=False)
    axes.set_title(
        f"Test {literal(study.score)} (%) after the last task", loc="left", weight="bold"
    )
    axes.tick_params(length=0)
    _stamp(figure, study, rows)
    return figure


def _strict_means(groups: Any) -> pd.Series:
    """Blank where any seed is."""
    return groups.mean().where(groups.count() == groups.size())


def _task_ticks(tasks: int) -> range:
    return range(1, tasks + 1, math.ceil(tasks / 12))


def _name_ends(axes: Axes, ends: dict[str, float], styles: dict[str, dict[str, Any]]) -> None:
    """Each line's name to its right, moved no further than it takes to keep the names apart."""
    to_axes = axes.transScale + axes.transLimits
    names = sorted((name for name in reversed(styles) if name in ends), key=ends.__getitem__)
    levels = np.array([to_axes.transform((1, ends[name]))[1] for name in names])
    gap = 1 / max(len(styles), 18)
    offsets = gap * np.arange(len(names))
    # Pushed up from the bottom and down from the top; the mean of the two keeps the gaps too.
    lowered = levels - offsets
    up, down = np.maximum.accumulate(lowered), np.minimum.accumulate(lowered[::-1])[::-1]
    heights = ((up + down) / 2).clip(0, 1 - gap * (len(names) - 1)) + offsets
    # Across, in inches from the panel's edge: the layout then knows the room that the names need.
    edge = ScaledTranslation(1, 0, cast(Affine2DBase, axes.transAxes))
    beside = blended_transform_factory(axes.figure.dpi_scale_trans + edge, axes.transAxes)
    for name, level, height in zip(names, levels, heights, strict=True):
        axes.plot([0, 0.3], [level, height], lw=0.3, color="0.6", transform=beside, clip_on=False)
        axes.plot(0.33, height, ms=3.5, mew=0.5, transform=beside, clip_on=False, **styles[name])
        axes.text(0.4, height, literal(name, 26), va="center", size=6, transform=beside)


def _stamp(figure: Figure, study: Study, rows: pd.DataFrame) -> None:
    other = benchmark_of(study.dataset) != CIFAR
    data = titled(study.dataset) + ", not Split CIFAR" * other
    stamp_as(figure, f"{data}, {study.profile} profile, {study.distance} distance", rows, [study])


def _styles(rows: pd.DataFrame) -> dict[str, dict[str, Any]]:
    """By name, in the tables' order. A variant has its method's marker, not wholly filled."""
    fills: dict[str, itertools.cycle[str]] = defaultdict(lambda: itertools.cycle(_FILLS))
    methods = in_order(rows.drop_duplicates("name"))
    return {
        name: look(base)._asdict() | {"fillstyle": "full" if name == base else next(fills[base])}
        for name, base in zip(methods["name"], methods["estimator"], strict=True)
    }


def _bytes_limits(sizes: pd.Series) -> tuple[float, float]:
    """Wide enough to hold two powers of ten, and so two ticks."""
    low, high = (sizes[sizes > 0].agg(["min", "max"]) * [1 / 1.5, 1.5]).fillna(1)
    stretch = max(1, 110 * low / high) ** 0.5
    return low / stretch, high * stretch
