"""The figures of influence, and Figure 6. Each is drawn within `themed()`."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter, NullLocator, ScalarFormatter

from fsdbench.reports.figures import log_limits, method_panels, title_panel
from fsdbench.reports.influence_scores import found_curve, influence_scores, swept
from fsdbench.reports.papers import display_order as lineup
from fsdbench.reports.removals import Removals, at_main_damping, in_order
from fsdbench.reports.studies import Study
from fsdbench.reports.theme import WIDTH, literal, look, stamp, stamp_as

_DATA_COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#000000")
_DASHES = {"loss": "--", "random": ":", "none": "-."}


def scatter_figure(removals: Removals) -> Figure:
    """Each method's scores against the PBRF's: a panel per method, a colour per data set."""
    studies = removals.having("influence")
    table = pd.concat([at_main_damping(study.tables["influence"]) for study in studies])
    methods = in_order(table.drop_duplicates("name"))
    figure, panels = method_panels(len(methods), "Self-influence by the PBRF", "Estimate")
    across, up = (
        log_limits(table["true_influence"]),
        log_limits(table[["true_influence", "estimate"]]),
    )
    colors = {s.dataset: _DATA_COLORS[i % len(_DATA_COLORS)] for i, s in enumerate(studies)}
    for axes, name in zip(panels, methods["name"], strict=True):
        own = table[table["name"] == name]
        shown = own[(own["estimate"] > 0) & (own["true_influence"] > 0)]
        axes.set(xscale="log", yscale="log", xlim=across, ylim=up)
        axes.plot(across, across, color="0.25", lw=0.6, zorder=3)
        shades = [colors[dataset] for dataset in shown["dataset"]]
        points = shown["true_influence"], shown["estimate"]
        axes.scatter(*points, s=4, c=shades, lw=0, alpha=0.6, rasterized=True)
        missing = len(own) - len(shown)
        title_panel(axes, name, f"{missing} diverged or\nnot positive" * (missing > 0))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set(major_locator=LogLocator(numticks=4), minor_locator=NullLocator())
    handles = [Line2D([], [], ls="", marker="o", ms=3, color=color) for color in colors.values()]
    labels = [literal(lineup.titled(dataset), 32) for dataset in colors]
    spacing = {"borderaxespad": 0, "columnspacing": 0.6, "handletextpad": 0, "fontsize": 6}
    figure.legend(handles, labels, loc="upper left", ncols=5, frameon=False, **spacing)
    stamp_as(figure, removals.title, table, removals.having("influence"))
    return figure


def damping_figure(removals: Removals) -> Figure:
    """Each method's agreement with the PBRF of the same damping: a column per data set."""
    tables = [own for s in removals.having("influence") if len(own := swept(s.tables["influence"]))]
    figure = Figure((max(4.6, min(WIDTH, 1 + 2 * len(tables))), 3.6))
    grid = figure.subplots(2, len(tables), squeeze=False, sharex=True, sharey="row")
    handles = {}
    for (upper, lower), table in zip(grid.T, tables, strict=True):
        scores = in_order(influence_scores(table, intervals=False))
        for name, own in scores.groupby("name", sort=False):
            estimator, own = own["estimator"].iloc[0], own.sort_values("damping")
            line = {
                **look(estimator)._asdict(),
                "ls": _DASHES.get(estimator, "-"),
                "ms": 3,
                "lw": 0.8,
            }
            (handles[literal(name, 24)],) = upper.plot(own["damping"], own["spearman"], **line)
            lower.plot(own["damping"], own["factor"].replace(np.inf, np.nan), **line)
        upper.set_title(literal(lineup.titled(table["dataset"].iloc[0]), 32), loc="left", pad=3)
        lower.set(xscale="log", xlabel="Damping")
        lower.xaxis.set(major_locator=LogLocator(numticks=5), minor_locator=NullLocator())
    grid[0, 0].set_ylabel("Spearman")
    grid[1, 0].set(ylabel="Factor", yscale="log")
    grid[1, 0].yaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)),
        major_formatter=ScalarFormatter(),
        minor_formatter=NullFormatter(),
    )
    figure.legend(
        handles.values(),
        handles,
        loc="outside lower center",
        ncols=7 if len(tables) > 2 else 4,
        frameon=False,
    )
    stamp_as(figure, removals.title, pd.concat(tables), removals.having("influence"))
    return figure


def figure_6(study: Study) -> Figure:
    """The share of the corrupted labels found, against the share of the examples inspected."""
    table, scores = study.tables["mislabels"], in_order(study.scores["mislabels"])
    figure = Figure((WIDTH, 3.1))
    whole, start = figure.subplots(1, 2, sharey=True)
    inspected = np.linspace(0, 1, 501)
    for method in scores.to_dict("records"):
        area = "diverged" if method["diverged"] else f"{method['area']:.3f}"
        rows = table[table["name"] == method["name"]]
        found = inspected * np.nan if method["diverged"] else found_curve(rows, inspected)
        line = {
            "color": look(method["estimator"]).color,
            "ls": _DASHES.get(method["estimator"], "-"),
        }
        whole.plot(inspected, found, lw=1, label=f"{literal(method['name'], 32)}: {area}", **line)
        start.plot(inspected, found, lw=1, **line)
    whole.set(xlim=(0, 1), ylim=(0, 1.01), ylabel="Share of the corrupted labels found")
    whole.set_xlabel("Share of the examples inspected")
    start.set(xlim=(0, 0.25), xlabel="The same, for the first quarter")
    whole.legend(loc="lower right", title="Area under the curve", frameon=False, fontsize="small")
    figure.supxlabel(how_ranked(scores), fontsize=6.5, color="0.25")
    stamp(figure, study, table)
    return figure


def how_ranked(scores: pd.DataFrame) -> str:
    def listed(column: str) -> str:
        return " or ".join(f"{value:,.0f}" for value in sorted(set(scores[column].dropna())))

    ranked = f"All {listed('examples')} examples are ranked."
    if scores["chains"].isna().all():
        return ranked
    return (
        f"{ranked} Self-influence is the first-order limit of {listed('steps')} steps on the PBRF "
        f"objective, from {listed('chains')} random chains."
    )
