"""The toy problems: Figure 1's curves, and the picture of predictive uncertainty in the plane."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fsdbench.reports.core.chapter import Chapter
from fsdbench.reports.core.section import Output, Section
from fsdbench.reports.folder.schema import GROUP, RawTable
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.render import text
from fsdbench.reports.render.methods import BOUNDS, group_of, in_order, look
from fsdbench.reports.render.tables import Line, Printed, TextTable
from fsdbench.reports.render.theme import (
    current_style,
    display_name,
    legend_below,
    method_panels,
    new_figure,
    stamp,
    title_panel,
)
from fsdbench.reports.sections.continual.chapter import (
    ContinualChapter,
    mean_and_deviation,
    unlike_settings,
    with_deviation,
)

# By column: the task whose points are scored, and the tasks learned by then.
_ERRORS = {"task1_error_before": (1, 1), "task1_error": (1, 2), "task2_error": (2, 2)}
_TASK_SHADES = {1: "0.62", 2: "0.82"}
_STAGES = {1: {"lw": 0.7, "ls": "--"}, 2: {"lw": 1.3, "ls": "-"}}
_PLANE = {"kind": str, "task": int, "x": float, "y": float, "value": float}
_CLASS_COLORS = ("#7F3B08", "#2D004B")
_PROBABILITY = LinearSegmentedColormap.from_list("", ["#F1A340", "white", "#998EC3"], N=255)


@dataclass(frozen=True)
class PointsTable(RawTable):
    """Training points, whose `kind` is `data` and which may coincide, and values on a grid."""

    grid_kind: str = "function"

    def fault(self, rows: pd.DataFrame) -> str:
        if odd := set(rows["kind"]) - {"data", self.grid_kind}:
            return f"has the kind {min(odd)!r}, but kind must be data or {self.grid_kind}"
        return super().fault(rows[rows["kind"] != "data"])


def toy_scores(table: pd.DataFrame) -> pd.DataFrame:
    """A row per method: root mean square errors on the training points, averaged over seeds."""
    keys, rows = [*GROUP, "name"], []
    for key, runs in table.groupby(keys):
        errors = pd.DataFrame(
            {column: _error(run, *tasks) for column, tasks in _ERRORS.items()}
            for _, run in runs.groupby("seed")
        )
        row = dict(zip(keys, key, strict=True)) | {"seeds": len(errors)}
        rows.append(row | mean_and_deviation(errors))
    return pd.DataFrame(rows)


def _error(run: pd.DataFrame, task: int, learned: int) -> float:
    """By linear interpolation. Blank if the function's grid does not reach every point."""
    points = run[(run["kind"] == "data") & (run["task"] == task)]
    curve = run[(run["kind"] == "function") & (run["task"] == learned)].sort_values("x")
    if points.empty or curve.empty:
        return math.nan
    predicted = np.interp(points["x"], curve["x"], curve["y"], left=math.nan, right=math.nan)
    return math.sqrt(np.mean((predicted - points["y"].to_numpy()) ** 2))


def toy_table(study: Study) -> TextTable:
    columns = {
        "Task 1, after task 1": "task1_error_before",
        "Task 1, after task 2": "task1_error",
        "Task 2, after task 2": "task2_error",
    }
    lines = [
        Line(
            row["name"],
            [*(with_deviation(row, column, 3) for column in columns.values()), str(row["seeds"])],
            group_of(row["estimator"], row["label"]) == BOUNDS,
        )
        for row in in_order(study.scores["toy"]).to_dict("records")
    ]
    return TextTable([*columns, "Seeds"], lines, "RMS error on")


def figure_1(study: Study) -> Figure:
    """The function after each of two tasks, over their data: a panel per method."""
    table, scores = study.tables["toy"], in_order(study.scores["toy"])
    figure, panels = method_panels(len(scores), "Input", "Output", 0.8, legend_lines=2)
    data = table[table["kind"] == "data"]
    low, high = (table if data.empty else data)["y"].agg(["min", "max"])
    margin = 0.3 * (high - low) or 1
    for axes, (_, method) in zip(panels, scores.iterrows(), strict=True):
        runs = table[table["name"] == method["name"]]
        for task, shade in _TASK_SHADES.items():
            rows = runs[runs["task"] == task]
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
    legend_below(figure, legend, 4)
    stamp(figure, study, table)
    return figure


class Toy(Section):
    name, chapter, position = "toy", ContinualChapter, 150
    raw_tables = (
        PointsTable(name, {"kind": str, "task": int, "x": float, "y": float}, ("task", "x")),
    )
    tables = (
        Output("figure-1", toy_table, "Root mean square errors on two tasks in one dimension"),
    )
    figures = (Output("figure-1", figure_1),)

    def score(self, study: Study) -> pd.DataFrame:
        return toy_scores(study.tables[self.name])

    def flags(self, study: Study) -> dict[str, pd.Series]:
        remark = "No function after task 2 covers the data, on at least one seed"
        failed = study.scores["toy"][["task1_error", "task2_error"]].isna().any(axis=1)
        return unlike_settings(study, self.name) | {remark: failed}

    def for_terminal(self, subject: Study) -> Iterable[Printed]:
        return "Two tasks in one dimension:", toy_table(subject)


def _predictions(study: Study) -> pd.DataFrame:
    """Those of each method's first seed: an average over seeds would blur the uncertainty."""
    table = study.tables["uncertainty"]
    rows = table[table["kind"] == "prediction"]
    return rows[rows["seed"] == rows.groupby("name")["seed"].transform("min")]


def uncertainty_figure(study: Study) -> Figure:
    """The probability of class 1 over the plane: a row per method, a column per stage."""
    table, shown = study.tables["uncertainty"], _predictions(study)
    methods = in_order(shown.drop_duplicates("name"))
    stages = sorted(set(shown["task"]))
    size = min(2.2, (current_style().width - 0.9) / len(stages))
    figure = new_figure(0.7 + 0.75 * size * len(methods), max(4.6, 0.9 + size * len(stages)))
    grid = figure.subplots(len(methods), len(stages), squeeze=False)
    colors = ScalarMappable(Normalize(0, 1), _PROBABILITY)
    limits = {f"{axis}lim": _span(shown[axis]) for axis in "xy"}
    for panels, name, seed in zip(grid, methods["name"], methods["seed"], strict=True):
        run = table[(table["name"] == name) & (table["seed"] == seed)]
        for axes, stage in zip(panels, stages, strict=True):
            rows = run[(run["kind"] == "prediction") & (run["task"] == stage)]
            if len(rows):
                plane = rows.pivot(index="y", columns="x", values="value")
                shading = {"norm": colors.norm, "cmap": colors.cmap, "rasterized": True}
                axes.pcolormesh(plane.columns, plane.index, plane, shading="gouraud", **shading)
            else:  # Left white, it would read as undecided.
                axes.text(0.5, 0.9, "no prediction", ha="center", transform=axes.transAxes)
            seen = run[(run["kind"] == "data") & (run["task"] <= stage)]
            for label, color in enumerate(_CLASS_COLORS):
                points = seen[seen["value"] == label]
                axes.plot(points["x"], points["y"], "o", ms=1.5, mew=0, color=color)
            axes.set(xticks=[], yticks=[], frame_on=False, **limits)
        panels[0].set_ylabel(display_name(name, 22), weight="bold")
    for axes, stage in zip(grid[0], stages, strict=True):
        axes.set_title(f"{'Task' if size < 0.8 else 'After task'} {stage:g}", loc="left", pad=3)
    figure.colorbar(colors, ax=grid, label="Probability of class 1", ticks=[0, 0.5, 1], pad=0.02)
    stamp(figure, study, shown)
    return figure


def _span(values: pd.Series) -> tuple[float, float]:
    low, high = values.min(), values.max()
    return (low, high) if low < high else (low - 1, high + 1)


class Uncertainty(Section):
    name, chapter, position = "uncertainty", ContinualChapter, 160
    raw_tables = (PointsTable(name, _PLANE, ("task", "x", "y"), grid_kind="prediction"),)
    figures = (Output(name, uncertainty_figure),)

    def subjects(self, chapter: Chapter) -> list[Study]:
        return [study for study in chapter.having(self.name) if len(_predictions(study))]
