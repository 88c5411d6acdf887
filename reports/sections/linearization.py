"""Linearized activations against linearized parameters: Figure 4 and Appendix G."""

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from fsdbench.reports.core.chapter import Chapter
from fsdbench.reports.core.section import Output, Section
from fsdbench.reports.folder.schema import GROUP, RawTable
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.papers.published import FIGURE_4
from fsdbench.reports.render import text
from fsdbench.reports.render.methods import look
from fsdbench.reports.render.tables import Cell, Line, TextTable, method_table, ranged
from fsdbench.reports.render.theme import (
    display_name,
    legend_below,
    literal,
    log_limits,
    stamp,
    two_panels,
)

_COLUMNS = {
    "linearized": str,
    "step": float,
    "position": int,
    "layer": str,
    "change": float,
    "error": float,
}
ROUNDING = 1e-9
"""A smaller share of the true change is float64's rounding, not the linearization's error."""
_FITTED_STEPS = 3
_MAX_LAYERS = 16


def _figure_4_scores(study: Study) -> pd.DataFrame:
    scores = study.scores["fidelity"]
    return scores[scores["name"].isin(list(FIGURE_4))].sort_values("name")


def figure_4_table(study: Study) -> TextTable:
    def quoted(score: str) -> Cell:
        return lambda row: text.correlation(FIGURE_4[row["estimator"]][score])

    columns = {
        "Spearman": ranged("spearman", text.correlation),
        "Paper's CIFAR Spearman": quoted("spearman"),
        "Kendall": ranged("kendall", text.correlation),
        "Paper's CIFAR Kendall": quoted("kendall"),
        "Factor": ranged("factor", text.factor),
    }
    return method_table(_figure_4_scores(study), columns)


def figure_4(study: Study) -> Figure:
    """Both estimators on one coreset, against the true FSD."""
    table, scores = study.tables["fidelity"], _figure_4_scores(study)
    table = table[table["name"].isin(scores["name"])]
    figure, panels = two_panels(3.6, sharey=True)
    limits = log_limits(table[["true_fsd", "estimate"]])
    for axes, (_, method) in zip(panels, scores.iterrows(), strict=True):
        name = method["name"]
        pairs = table[table["name"] == name]
        axes.set(xscale="log", yscale="log", xlim=limits, ylim=limits, xlabel="True FSD")
        axes.plot(limits, limits, color="0.25", lw=0.6)
        axes.scatter(pairs["true_fsd"], pairs["estimate"], 14, alpha=0.7, **look(name)._asdict())
        axes.set(ylabel="Estimated FSD")
        axes.set_title(display_name(name), loc="left", weight="bold")
        lines = [
            f"{score.capitalize()} {text.correlation(method[score])} (paper: {published:.4f})"
            for score, published in FIGURE_4[name].items()
        ]
        remark = "\n".join([*lines, f"Factor {text.factor(method['factor'])}"])
        axes.text(0.04, 0.97, remark, transform=axes.transAxes, va="top")
    figure.supxlabel("The paper's values are for its own pairs, on Split CIFAR-100.", fontsize=6.5)
    stamp(figure, study, table)
    return figure


class Figure4(Section):
    name, source, position = "figure-4", "fidelity", 70
    method_column = None
    tables = (
        Output(
            name,
            figure_4_table,
            "Linearized activations against parameters, with 95% intervals. The paper's values "
            "are quoted",
        ),
    )
    figures = (Output(name, figure_4),)

    def subjects(self, chapter: Chapter) -> list[Study]:
        """Those with both estimators that are about them, or have the paper's data."""
        return [
            study
            for study in chapter.having(self.source)
            if "linearization" in study.scores or study.dataset.startswith("split-cifar")
            if len(_figure_4_scores(study)) == len(FIGURE_4)
        ]


def relative_errors(table: pd.DataFrame) -> pd.DataFrame:
    """A row per method, layer and step: root mean squares over seeds, and their ratio."""
    squares = table.assign(error=table["error"] ** 2, change=table["change"] ** 2)
    keys = [*GROUP, "linearized", "position", "layer", "step"]
    rows = (squares.groupby(keys)[["error", "change"]].mean() ** 0.5).reset_index()
    share = (rows["error"] / rows["change"]).fillna(0)
    return rows.assign(relative_error=share.where(share > ROUNDING, 0))


def linearization_table(study: Study) -> TextTable:
    scores = study.scores["linearization"]
    kinds, lines = sorted(set(scores["linearized"])), []
    for (_, layer), rows in scores.groupby(["position", "layer"]):
        by_kind = rows.drop_duplicates("linearized").set_index("linearized").reindex(kinds)
        cells = map(text.significant, by_kind[["relative_error", "order"]].values.flat)
        lines.append(Line(layer, list(cells), False))
    headings = [f"{kind.capitalize()}: {what}" for kind in kinds for what in ("error", "order")]
    return TextTable(headings, lines, "After layer")


def linearization_figure(study: Study) -> Figure:
    """The error after each layer, as a share of that layer's true change, against the step."""
    errors = relative_errors(study.tables["linearization"])
    layers = errors.drop_duplicates("position").set_index("position")["layer"].sort_index()
    shown = np.linspace(0, len(layers) - 1, min(len(layers), _MAX_LAYERS)).round()
    layers = layers.iloc[shown.astype(int)]
    colors = mpl.colormaps["viridis"](np.linspace(0.9, 0, len(layers)))
    figure, panels = two_panels(3.3, sharex=True, sharey=True)
    limits = {"xlim": log_limits(errors["step"]), "ylim": log_limits(errors["relative_error"])}
    for axes, linearized in zip(panels, ("activations", "parameters"), strict=True):
        axes.set(xscale="log", yscale="log", xlabel="Step ‖Δθ‖ ÷ ‖θ‖", **limits)
        axes.set_title(f"Linearized {linearized}", loc="left", weight="bold")
        rows = errors[(errors["linearized"] == linearized) & (errors["relative_error"] > 0)]
        for (position, layer), color in zip(layers.items(), colors, strict=True):
            steps = rows[rows["position"] == position]
            label = literal(layer, 28)
            if not errors["relative_error"][errors["position"] == position].any():
                label += " (no error)"
            line = {"lw": 1.6 if position == layers.index[-1] else 0.8, "ms": 2.5, "marker": "o"}
            axes.plot(steps["step"], steps["relative_error"], c=color, label=label)[0].set(**line)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_minor_locator(NullLocator())
        axes.grid()
    figure.supylabel("Error ÷ the layer's true change", fontsize="medium")
    legend_below(figure, {str(line.get_label()): line for line in panels[1].lines}, 5)
    stamp(figure, study, study.tables["linearization"])
    return figure


class Linearization(Section):
    name, position = "linearization", 80
    method_column = None
    raw_tables = (RawTable(name, _COLUMNS, ("step", "position")),)
    tables = (Output(name, linearization_table, "The error of each linearization, layer by layer"),)
    figures = (Output(name, linearization_figure),)

    def score(self, study: Study) -> pd.DataFrame:
        """A row per method and layer. `order` is the slope of log error against log step."""
        table = study.tables[self.name]
        keys, rows = [*GROUP, "linearized", "position", "layer"], []
        for key, steps in relative_errors(table).groupby(keys):
            small = steps[steps["relative_error"] > 0].nsmallest(_FITTED_STEPS, "step")
            order = np.nan
            if len(small) > 1:
                order = np.polyfit(np.log(small["step"]), np.log(small["error"]), 1)[0]
            largest = steps.loc[steps["step"].idxmax()]
            rows.append(
                dict(zip(keys, key, strict=True))
                | {
                    "order": order,
                    "step": largest["step"],
                    "relative_error": largest["relative_error"],
                }
            )
        return pd.DataFrame(rows)
