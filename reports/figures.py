"""Figure 3 and the costs. Each function takes a study and returns a figure, within `themed()`."""

import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from fsdbench.reports.folder.schema import REFERENCES
from fsdbench.reports.render import text
from fsdbench.reports.sections.minimization import best_points, front
from fsdbench.reports.studies import Study
from fsdbench.reports.theme import WIDTH, literal, look, stamp

_MAX_COLUMNS = 5
# Figure 3b shows this many points of accuracy below the target.
_ACCURACY_WINDOW = 6


def figure_3a(study: Study) -> Figure:
    """Estimated against true FSD, a panel per method, on common axes."""
    table, scores = study.tables["fidelity"], _ranked(study.scores["fidelity"], "factor")
    figure, panels = method_panels(len(scores), "True FSD", "Estimated FSD")
    across, up = log_limits(table["true_fsd"]), log_limits(table[["true_fsd", "estimate"]])
    for axes, (_, method) in zip(panels, scores.iterrows(), strict=True):
        pairs, style = table[table["name"] == method["name"]], look(method["estimator"])
        shown = pairs[(pairs["estimate"] > 0) & (pairs["true_fsd"] > 0)]
        axes.set(xscale="log", yscale="log", xlim=across, ylim=up)
        axes.plot(across, across, color="0.25", lw=0.6, zorder=3)
        axes.scatter(shown["true_fsd"], shown["estimate"], 7, alpha=0.6, lw=0, **style._asdict())
        remark = f"factor {text.factor(method['factor'])}"
        if len(shown) < len(pairs):
            remark += f"\n{len(pairs) - len(shown)} not positive"
        title_panel(axes, method["name"], remark)
        for axis, ticks in ((axes.xaxis, 4), (axes.yaxis, 5)):
            axis.set(major_locator=LogLocator(numticks=ticks), minor_locator=NullLocator())
    stamp(figure, study, table)
    return figure


def figure_3b(study: Study) -> Figure:
    """True FSD against task-2 accuracy: each seed's best trade-offs, beside the references'."""
    table = study.tables["minimization"]
    scores = _ranked(study.scores["minimization"], "true_fsd")
    references = table[table["label"].isin(REFERENCES)]
    methods = scores[~scores["label"].isin(REFERENCES)]
    methods = methods if len(methods) else scores
    # Each seed has a target of its own, so accuracy is shown from there.
    table, references = (
        rows.assign(gain=rows["accuracy"] - rows["target_accuracy"]) for rows in (table, references)
    )
    figure, panels = method_panels(
        len(methods),
        f"Task-2 validation {study.score}, in points from the target "
        f"({text.percent(scores['target_accuracy'].mean())} on average)",
        "True FSD on task 1",
    )
    near = table[table["gain"] >= -_ACCURACY_WINDOW]
    across = (-_ACCURACY_WINDOW, max(table["gain"].max(), 0) + 0.5)
    low, high = log_limits(near["true_fsd"])
    for axes, (_, method) in zip(panels, methods.iterrows(), strict=True):
        axes.set(yscale="log", xlim=across, ylim=(low, 4 * high))
        axes.yaxis.set(major_locator=LogLocator(numticks=5), minor_locator=NullLocator())
        axes.axvline(0, color="0.75", lw=0.6, ls=":")
        for (label, _), rows in references.groupby(["label", "seed"]):
            dashes = "-" if label == "exact" else "--"
            _staircase(axes, rows, color=look(label).color, lw=0.6, ls=dashes, alpha=0.6)
        own, style = table[table["name"] == method["name"]], look(method["estimator"])
        for _, rows in own.groupby("seed"):
            _staircase(axes, rows, color=style.color, lw=1.1)
        best = best_points(own)
        axes.scatter(
            best["gain"], best["true_fsd"], 16, lw=0.4, ec="white", zorder=4, **style._asdict()
        )
        missed = math.isnan(method["true_fsd"])
        score = "missed the target" if missed else f"score {text.significant(method['true_fsd'])}"
        title_panel(axes, method["name"], score)
    _reference_legend(figure, panels, scores)
    stamp(figure, study, table)
    return figure


def cost_figure(study: Study) -> Figure:
    """Stored bytes beside the paper's formula, working memory, and times."""
    scores = _ranked(study.scores["cost"], "nbytes").reset_index(drop=True)
    figure = Figure((WIDTH, 1.1 + 0.17 * len(scores)))
    panels = figure.subplots(1, 4, sharey=True, width_ratios=[1.4, 1, 1, 1])
    shown = {
        "nbytes": ("Stored with the anchor (MB)", 1e-6),
        "working_nbytes": ("Working memory (MB)", 1e-6),
        "fit_seconds": ("Fit (s)", 1),
        "gradient_seconds": ("Value and gradient (ms)", 1e3),
    }
    for axes, (column, (title, scale)) in zip(panels, shown.items(), strict=True):
        for row, method in scores.iterrows():
            axes.scatter(scale * method[column], row, 18, **look(method["estimator"])._asdict())
        axes.set(xscale="log", xlabel=title, axisbelow=True)
        axes.grid(axis="y")
    paper = 1e-6 * scores["paper_nbytes"]
    panels[0].scatter(
        paper, scores.index, 70, "0.2", marker="|", lw=0.8, label="the paper's formula"
    )
    floor = 1e3 * scores["reference_seconds"].median()
    panels[3].axvline(floor, color="0.4", lw=0.7, ls="--", label="a forward and backward pass")
    for axes in panels:
        low, high = axes.get_xlim()
        axes.set_xlim(10 ** math.floor(math.log10(low)), 10 ** math.ceil(math.log10(high)))
        axes.xaxis.set_major_locator(LogLocator(numticks=5))
        axes.xaxis.set_minor_locator(NullLocator())
    panels[0].set_yticks(scores.index, [literal(name, 32) for name in scores["name"]])
    panels[0].set_ylim(len(scores) - 0.4, -0.6)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    stamp(figure, study, study.tables["cost"])
    return figure


def _ranked(scores: pd.DataFrame, column: str) -> pd.DataFrame:
    last = scores["estimator"].isin(REFERENCES)
    return scores.assign(last=last).sort_values(["last", column, "name"])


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


def _staircase(axes: Axes, rows: pd.DataFrame, **line: object) -> None:
    """The lowest true FSD found at each accuracy or above."""
    points = front(rows)
    if len(points):
        gains = [min(points["gain"].iloc[0], -_ACCURACY_WINDOW), *points["gain"]]
        levels = [points["true_fsd"].iloc[0], *points["true_fsd"]]
        axes.step(gains, levels, where="pre")[0].set(**line)


def _reference_legend(figure: Figure, panels: list[Axes], scores: pd.DataFrame) -> None:
    handles = []
    for label, words, dashes in (("none", "no penalty", "--"), ("exact", "exact", "-")):
        for score in scores["true_fsd"][scores["label"] == label]:
            line = {"color": look(label).color, "lw": 0.8, "ls": dashes}
            handles += panels[0].plot([], [], label=f"{words}: score {text.significant(score)}")
            handles[-1].set(**line)
    figure.legend(handles=handles, loc="upper left", ncols=2, frameon=False, borderaxespad=0.1)
