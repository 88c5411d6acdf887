"""Figure 1 and the picture of uncertainty. Each is drawn within `themed()`."""

import pandas as pd
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fsdbench.reports.figures import method_panels, title_panel
from fsdbench.reports.papers import display_order as lineup
from fsdbench.reports.render import text
from fsdbench.reports.studies import Study
from fsdbench.reports.theme import WIDTH, literal, look, stamp

_TASK_SHADES = {1: "0.62", 2: "0.82"}
_STAGES = {1: {"lw": 0.7, "ls": "--"}, 2: {"lw": 1.3, "ls": "-"}}
_CLASS_COLORS = ("#7F3B08", "#2D004B")
_PROBABILITY = LinearSegmentedColormap.from_list("", ["#F1A340", "white", "#998EC3"], N=255)


def figure_1(study: Study) -> Figure:
    """The function after each of two tasks, over their data: a panel per method."""
    table, scores = study.tables["toy"], lineup.in_order(study.scores["toy"])
    figure, panels = method_panels(len(scores), "Input", "Output", aspect=0.8)
    data = table[table["kind"] == "data"]
    low, high = (table if data.empty else data)["y"].agg(["min", "max"])
    margin = 0.3 * (high - low) or 1
    for axes, (_, method) in zip(panels, scores.iterrows(), strict=True):
        own = table[table["name"] == method["name"]]
        for task, shade in _TASK_SHADES.items():
            rows = own[own["task"] == task]
            points = rows[rows["kind"] == "data"].drop_duplicates(["x", "y"])
            axes.plot(points["x"], points["y"], "o", ms=2.5, mew=0, color=shade, zorder=1)
            color = look(method["estimator"]).color if task == 2 else "0.1"
            for _, curve in rows[rows["kind"] == "function"].sort_values("x").groupby("seed"):
                axes.plot(curve["x"], curve["y"], color=color)[0].set(**_STAGES[task])
        axes.set_ylim(low - margin, high + 1.5 * margin)
        error = text.significant(method["task1_error"], 2)
        title_panel(axes, method["name"], f"error on task 1: {error}")
    legend = {
        f"task {task}": Line2D([], [], ls="", marker="o", ms=3.5, mew=0, color=shade)
        for task, shade in _TASK_SHADES.items()
    }
    for task, line in _STAGES.items():
        legend[f"after task {task}"] = Line2D([], [], color="0.1")
        legend[f"after task {task}"].set(**line)
    spacing = {"borderaxespad": 0, "columnspacing": 0.8, "handletextpad": 0.3, "fontsize": 6}
    figure.legend(legend.values(), legend, loc="lower right", ncols=4, frameon=False, **spacing)
    stamp(figure, study, table)
    return figure


def predictions(study: Study) -> pd.DataFrame:
    """Those of each method's first seed: an average over seeds would blur the uncertainty."""
    table = study.tables["uncertainty"]
    rows = table[table["kind"] == "prediction"]
    return rows[rows["seed"] == rows.groupby("name")["seed"].transform("min")]


def uncertainty_figure(study: Study) -> Figure:
    """The probability of class 1 over the plane: a row per method, a column per stage."""
    table, shown = study.tables["uncertainty"], predictions(study)
    methods = lineup.in_order(shown.drop_duplicates("name"))
    stages = sorted(set(shown["task"]))
    size = min(2.2, (WIDTH - 0.9) / len(stages))
    figure = Figure((max(4.6, 0.9 + size * len(stages)), 0.5 + 0.75 * size * len(methods)))
    grid = figure.subplots(len(methods), len(stages), squeeze=False)
    colors = ScalarMappable(Normalize(0, 1), _PROBABILITY)
    limits = {f"{axis}lim": _span(shown[axis]) for axis in "xy"}
    for panels, name, seed in zip(grid, methods["name"], methods["seed"], strict=True):
        own = table[(table["name"] == name) & (table["seed"] == seed)]
        for axes, stage in zip(panels, stages, strict=True):
            rows = own[(own["kind"] == "prediction") & (own["task"] == stage)]
            if len(rows):
                plane = rows.pivot(index="y", columns="x", values="value")
                shading = {"norm": colors.norm, "cmap": colors.cmap, "rasterized": True}
                axes.pcolormesh(plane.columns, plane.index, plane, shading="gouraud", **shading)
            else:  # Left white, it would read as undecided.
                axes.text(0.5, 0.9, "no prediction", ha="center", transform=axes.transAxes)
            seen = own[(own["kind"] == "data") & (own["task"] <= stage)]
            for label, color in enumerate(_CLASS_COLORS):
                points = seen[seen["value"] == label]
                axes.plot(points["x"], points["y"], "o", ms=1.5, mew=0, color=color)
            axes.set(xticks=[], yticks=[], frame_on=False, **limits)
        panels[0].set_ylabel(literal(name, 22), weight="bold")
    for axes, stage in zip(grid[0], stages, strict=True):
        axes.set_title(f"After task {stage:g}", loc="left", pad=3)
    figure.colorbar(colors, ax=grid, label="Probability of class 1", ticks=[0, 0.5, 1], pad=0.02)
    stamp(figure, study, shown)
    return figure


def _span(values: pd.Series) -> tuple[float, float]:
    low, high = values.min(), values.max()
    return (low, high) if low < high else (low - 1, high + 1)
