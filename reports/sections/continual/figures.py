"""Figures 2 and 5, and accuracy against bytes."""

import itertools
import math
from collections import defaultdict
from typing import Any, cast

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, NullLocator
from matplotlib.transforms import Affine2DBase, ScaledTranslation, blended_transform_factory

from fsdbench.reports.core.chapter import Chapter
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.papers.published import CIFAR, benchmark_of, remark_on, titled
from fsdbench.reports.render.methods import CEILINGS, in_order, look
from fsdbench.reports.render.theme import (
    current_style,
    display_name,
    literal,
    new_figure,
    stamp_as,
    two_panels,
)
from fsdbench.reports.sections.frontier import pareto_front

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
    """Final accuracy against all stored bytes, a panel per data set. Upper left is better.

    The methods that no other beats in both are named, or else all that the user chose.
    """
    studies = [s for s in chapter.having("continual") if s.scores["continual"]["accuracy"].count()]
    if not studies:
        return None
    points = [study.scores["continual"].dropna(subset="accuracy") for study in studies]
    styles, across = _styles(pd.concat(points)), current_style().columns
    rows, columns = math.ceil(len(studies) / across), min(across, len(studies))
    figure = new_figure(0.6 + 2.3 * rows, 4.6 * columns)
    for index, (study, scores) in enumerate(zip(studies, points, strict=True)):
        axes, limits = figure.add_subplot(rows, columns, index + 1), _bytes_limits(scores["nbytes"])
        errors = (100 - scores["accuracy"]).clip(lower=_MIN_ERROR)
        axes.set(xscale="log", xlim=limits, axisbelow=True)
        axes.set(yscale="log", ylim=(1.6 * errors.max(), errors.min() / 1.6))
        span = errors.max() / errors.min()
        subs = (1, 1.5, 2, 3, 4, 5, 7) if span < 4 else (1, 2, 5) if span < 300 else (1,)
        axes.xaxis.set(
            major_locator=LogLocator(numticks=4), major_formatter=lambda x, _: f"{x / 1e6:g}"
        )
        axes.yaxis.set_major_locator(LogLocator(subs=subs, numticks=12))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda error, _: f"{100 - error:g}"))
        axes.minorticks_off()
        axes.grid()
        _draw_front(axes, scores.assign(error=errors), styles)
        if index % columns == 0 or any(other.score != study.score for other in studies):
            axes.set_ylabel(f"Final {literal(study.score)} (%),\nlogarithmic in the error")
        if index >= len(studies) - columns:
            axes.set_xlabel("All that is stored (MB)")
        remarks = [remark_on(study.dataset), scores["scenario"].mode()[0]]
        title = f"{literal(study.dataset, 28)}\n{literal(', '.join(filter(None, remarks)), 28)}"
        axes.set_title(title, loc="left", weight="bold", size=7)
    runs = pd.concat(study.tables["continual"] for study in studies)
    stamp_as(figure, chapter.title, runs, studies)
    return figure


def _draw_front(axes: Axes, scores: pd.DataFrame, styles: dict[str, dict[str, Any]]) -> None:
    """A bound is no rival, so it is named but takes no place on the front."""
    is_bound = scores["label"].isin(CEILINGS)
    front = pareto_front(scores.loc[~is_bound, ["nbytes", "error"]]).sort_values("nbytes")
    axes.step(front["nbytes"], front["error"], where="post", color="0.8", lw=1.5, zorder=1)
    is_named = is_bound | scores.index.isin(front.index) | (current_style().estimators is not None)
    muted = scores[~is_named]
    axes.plot(muted["nbytes"], muted["error"], "o", ms=3, mew=0, color="0.72", zorder=2)
    named = scores[is_named].set_index("name")
    for name, point in named.iterrows():
        axes.plot(point["nbytes"], point["error"], ms=4.5, mew=0.6, zorder=3, **styles[name])
    _name_ends(axes, dict(named["error"]), styles, starts=dict(named["nbytes"]))


def figure_2(study: Study) -> Figure:
    """What each method carries after each task: as the paper counts it, and in bytes."""
    rows = whole_runs(study.tables["continual_matrix"])
    styles = _styles(rows)
    carried = rows[rows["task"] == rows["learned"]].groupby(["name", "learned"])
    lines = sum(len(_lines_of(name)) for name in styles)
    figure, panels = two_panels(max(2.8, 0.8 + _LINE * lines))
    titles = {"datapoints": "Datapoints, as the paper counts", "nbytes": "All stored bytes"}
    for axes, (column, title) in zip(panels, titles.items(), strict=True):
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
    figure = new_figure(max(1.8, 0.9 + 0.15 * count), max(5.4, 2.6 + 0.5 * tasks))
    axes = figure.subplots()
    # Darker is worse, so that what was forgotten stands out.
    known = values[~np.isnan(values)]
    high = known.max() if known.size else 100
    low = known.min(initial=high - 1)
    has_room = tasks <= (6 if current_style().is_narrow else 12)
    axes.imshow(values, cmap="Blues_r", vmin=low, vmax=high, aspect="auto", interpolation="none")
    if has_room:
        for (row, column), value in np.ndenumerate(values):
            color = "white" if value < low + 0.4 * (high - low) else "black"
            shown = "" if math.isnan(value) else f"{value:.1f}"
            label = axes.text(column, row, shown, ha="center", va="center", color=color, size=6)
            label.set(in_layout=False)
    figure.colorbar(axes.images[0], label=f"Test {literal(study.score)} (%)", aspect=30, pad=0.02)
    for row, style in enumerate(styles.values()):
        axes.plot(-0.5 - 0.02 * tasks, row, ms=4, mew=0.6, **style)
    axes.set_yticks(range(count), [display_name(name, 36) for name in styles])
    axes.set_xticks([task - 1 for task in _task_ticks(tasks)], map(str, _task_ticks(tasks)))
    axes.set(xlabel="Task", xlim=(-0.5 - 0.04 * tasks, tasks - 0.5), frame_on=False)
    axes.set_title("After the last task", loc="left", weight="bold")
    axes.tick_params(length=0)
    _stamp(figure, study, rows)
    return figure


def _strict_means(groups: Any) -> pd.Series:
    """Blank where any seed is."""
    return groups.mean().where(groups.count() == groups.size())


def _task_ticks(tasks: int) -> range:
    return range(1, tasks + 1, math.ceil(tasks / 12))


def _name_ends(
    axes: Axes,
    ends: dict[str, float],
    styles: dict[str, dict[str, Any]],
    starts: dict[str, float] | None = None,
) -> None:
    """Each line's name to its right, moved no further than it takes to keep the names apart.

    `starts` has the horizontal place of each point that does not lie at the panel's edge.
    """
    to_axes = axes.transScale + axes.transLimits
    level_of = {n: to_axes.transform((1, ends[n]))[1] for n in reversed(styles) if n in ends}
    names = sorted(level_of, key=level_of.__getitem__)
    levels = np.array([level_of[name] for name in names])
    labels = list(map(_lines_of, names))
    lines = np.array(list(map(len, labels)))
    offsets = (lines.cumsum() - 1) / max(lines.sum(), 16)
    # Pushed up from the bottom and down from the top; the mean of the two keeps the gaps too.
    lowered = levels - offsets
    up, down = np.maximum.accumulate(lowered), np.minimum.accumulate(lowered[::-1])[::-1]
    heights = ((up + down) / 2).clip(0, 1 - offsets.max(initial=0)) + offsets
    # Across, in inches from the panel's edge: the layout then knows the room that the names need.
    edge = ScaledTranslation(1, 0, cast(Affine2DBase, axes.transAxes))
    beside = blended_transform_factory(axes.figure.dpi_scale_trans + edge, axes.transAxes)
    # The marker stands beside a name's first line.
    raised = beside + ScaledTranslation(0, _LINE / 3, axes.figure.dpi_scale_trans)
    for name, label, level, height in zip(names, labels, levels, heights, strict=True):
        if starts is not None:
            axes.hlines(ends[name], starts[name], axes.get_xlim()[1], "0.6", ":", lw=0.4, zorder=1)
        axes.plot([0, 0.3], [level, height], lw=0.3, color="0.6", transform=beside, clip_on=False)
        axes.plot(0.33, height, ms=3.5, mew=0.5, transform=beside, clip_on=False, **styles[name])
        axes.text(0.4, height, "\n".join(label), va="top", size=6, transform=raised)


def _lines_of(name: str) -> list[str]:
    """A long name is broken before each of its options."""
    label = display_name(name, 64)
    if len(label) > 20:
        label = label.replace("[", "\n[").replace(",", ",\n")
    return label.split("\n")


def _stamp(figure: Figure, study: Study, rows: pd.DataFrame) -> None:
    data = titled(study.dataset)
    if benchmark_of(study.dataset) != CIFAR:
        data += ", not Split CIFAR"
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
