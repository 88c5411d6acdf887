"""The figures that set linearized activations against linearized parameters."""

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from fsdbench.reports.figures import log_limits
from fsdbench.reports.linearization_scores import relative_errors
from fsdbench.reports.papers.published import FIGURE_4
from fsdbench.reports.render import text
from fsdbench.reports.studies import Study
from fsdbench.reports.theme import WIDTH, literal, look, stamp

_MAX_LAYERS = 16


def figure_4_scores(study: Study) -> pd.DataFrame | None:
    """Those of `laftr` and `ntk`, where the study is about them or has the paper's data."""
    wanted = "linearization" in study.scores or study.dataset.startswith("split-cifar")
    if not wanted or "fidelity" not in study.scores:
        return None
    scores = study.scores["fidelity"]
    scores = scores[scores["name"].isin(list(FIGURE_4))].sort_values("name")
    return scores if len(scores) == len(FIGURE_4) else None


def figure_4(study: Study) -> Figure:
    """Both estimators on one coreset, against the true FSD."""
    table, scores = study.tables["fidelity"], figure_4_scores(study)
    assert scores is not None
    table = table[table["name"].isin(scores["name"])]
    figure = Figure((WIDTH, 3.6))
    limits = log_limits(table[["true_fsd", "estimate"]])
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (_, method) in zip(panels, scores.iterrows(), strict=True):
        name = method["name"]
        pairs = table[table["name"] == name]
        axes.set(xscale="log", yscale="log", xlim=limits, ylim=limits, xlabel="True FSD")
        axes.plot(limits, limits, color="0.25", lw=0.6)
        axes.scatter(pairs["true_fsd"], pairs["estimate"], 14, alpha=0.7, **look(name)._asdict())
        axes.set_title(name, loc="left", weight="bold")
        lines = [
            f"{score.capitalize()} {text.correlation(method[score])} (paper: {published:.4f})"
            for score, published in FIGURE_4[name].items()
        ]
        remark = "\n".join([*lines, f"Factor {text.factor(method['factor'])}"])
        axes.text(0.04, 0.97, remark, transform=axes.transAxes, va="top")
    panels[0].set_ylabel("Estimated FSD")
    figure.supxlabel("The paper's values are for its own pairs, on Split CIFAR-100.", fontsize=6.5)
    stamp(figure, study, table)
    return figure


def linearization_figure(study: Study) -> Figure:
    """The error after each layer, as a share of that layer's true change, against the step."""
    errors = relative_errors(study.tables["linearization"])
    layers = errors.drop_duplicates("position").set_index("position")["layer"].sort_index()
    shown = np.linspace(0, len(layers) - 1, min(len(layers), _MAX_LAYERS)).round()
    layers = layers.iloc[shown.astype(int)]
    colors = mpl.colormaps["viridis"](np.linspace(0.9, 0, len(layers)))
    figure = Figure((WIDTH, 3.3))
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    limits = {"xlim": log_limits(errors["step"]), "ylim": log_limits(errors["relative_error"])}
    for axes, linearized in zip(panels, ("activations", "parameters"), strict=True):
        axes.set(xscale="log", yscale="log", xlabel="Step ‖Δθ‖ ÷ ‖θ‖", **limits)
        axes.set_title(f"Linearized {linearized}", loc="left", weight="bold")
        own = errors[(errors["linearized"] == linearized) & (errors["relative_error"] > 0)]
        for (position, layer), color in zip(layers.items(), colors, strict=True):
            steps = own[own["position"] == position]
            exact = not errors["relative_error"][errors["position"] == position].any()
            label = literal(layer, 28) + " (no error)" * exact
            line = {"lw": 1.6 if position == layers.index[-1] else 0.8, "ms": 2.5, "marker": "o"}
            axes.plot(steps["step"], steps["relative_error"], c=color, label=label)[0].set(**line)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_minor_locator(NullLocator())
        axes.grid()
    panels[0].set_ylabel("Error ÷ the layer's true change")
    panels[1].legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    stamp(figure, study, study.tables["linearization"])
    return figure
