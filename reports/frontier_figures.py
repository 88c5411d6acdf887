"""The figures of the frontier experiment."""

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from fsdbench.reports.folder.schema import ABLATION_GATES, ABLATION_INPUTS, REFERENCES
from fsdbench.reports.frontier_scores import FRONTS
from fsdbench.reports.render import text
from fsdbench.reports.studies import Study
from fsdbench.reports.theme import WIDTH, literal, look, stamp

# A factor is drawn as its excess over 1, on a logarithmic axis that ends here.
_MIN_EXCESS = 1e-4
_ACROSS = {
    "state_nbytes": "Stored beside the anchor",
    "measuring_seconds": "Time per gradient, as a measure",
    "gradient_seconds": "Time per gradient, as a penalty",
}


def frontier_figure(study: Study) -> Figure:
    """Factor and minimization score, against bytes and against time. Lower left is better."""
    scores = study.scores["frontier"].sort_values("state_nbytes")
    scores = scores.assign(factor=(scores["factor"] - 1).clip(lower=_MIN_EXCESS))
    rivals = scores[~scores["estimator"].isin(REFERENCES)]
    figure = Figure((WIDTH, 5.6))
    panels = figure.subplots(2, 2, sharey="row")
    for axes, (front, (across, up)) in zip(panels.flat, FRONTS.items(), strict=True):
        _axes(axes, across, scores[across] if rivals.empty else rivals[across])
        # By hand, as matplotlib would leave out a name that starts with an underscore.
        legend: dict[str, Artist] = {}
        for estimator, own in rivals.groupby("estimator"):
            line = {"lw": 0.8 * (across == "state_nbytes"), "ms": 4.5, "mew": 0}
            (drawn,) = axes.plot(own[across], own[up])
            drawn.set(**line, **look(estimator)._asdict())
            legend[estimator] = drawn
        best = scores[scores[front]].sort_values(across)
        axes.step(best[across], best[up], where="post", color="0.85", lw=3, zorder=1)
        rings = axes.scatter(best[across], best[up], 60, fc="none", ec="0.2", lw=0.5)
        legend["on the Pareto front"] = rings
        if up == "penalty_fsd":
            for level in scores[up][scores["label"] == "exact"].dropna():
                legend["exact"] = axes.axhline(level, color="0", lw=0.6, ls="--")
    for axes in panels[:, 0]:
        axes.set_ylim(_at_least_a_decade(*axes.get_ylim()))
    panels[0, 0].set_ylabel("Calibration factor")
    panels[0, 0].yaxis.set_major_formatter(FuncFormatter(lambda excess, _: f"{1 + excess:g}"))
    panels[1, 0].set_ylabel("Minimization score (true FSD)")
    panels[1, 0].yaxis.set_major_formatter("{x:g}")
    names = [literal(name, 22) for name in legend]
    figure.legend(legend.values(), names, loc="outside lower center", ncols=6, frameon=False)
    stamp(figure, study, study.tables["frontier"])
    return figure


def _axes(axes: Axes, across: str, values: pd.Series) -> None:
    axes.set(yscale="log", xlabel=_ACROSS[across], axisbelow=True)
    axes.set_ylim(0.1, 10, auto=True)  # A panel may have no point.
    if across == "state_nbytes":
        # Linear near zero, where `weights` lies.
        least = 10 ** np.floor(np.log10(min(values[values > 0], default=1000)))
        axes.set_xscale("symlog", linthresh=least, linscale=0.5)
        most = 2 * max(values.max(), least)
        axes.set_xticks([0, *10 ** np.arange(np.log10(least), np.log10(most))])
        axes.set_xlim(-0.3 * least, most)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: _short(text.nbytes(x))))
    else:
        axes.set(xscale="log", xlim=_at_least_a_decade(values.min() / 1.3, values.max() * 1.3))
        narrow = values.max() < 100 * values.min()
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if narrow else (1,)))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{1e3 * x:g} ms"))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_minor_locator(NullLocator())
    axes.grid()


def _at_least_a_decade(low: float, high: float) -> tuple[float, float]:
    """A narrower axis would make a trifle look like a lead."""
    stretch = max(1, 20 * low / high) ** 0.5
    return low / stretch, high * stretch


def _short(size: str) -> str:
    number, _, unit = size.partition(" ")
    return f"{float(number):g} {unit}"


def ablation_figure(study: Study) -> Figure:
    """The factor for each kind of input under each kind of gate."""
    cells = study.scores["ablation"].drop_duplicates(["inputs", "gates"], keep="last")
    factors = cells.pivot(index="inputs", columns="gates", values="factor").reindex(
        index=list(ABLATION_INPUTS), columns=list(ABLATION_GATES)
    )
    figure = Figure((4.6, 2.9))
    axes = figure.subplots()
    shades = LogNorm(0.005, 10)
    excess = (factors.to_numpy(float) - 1).clip(_MIN_EXCESS, 1e3)
    axes.imshow(excess, cmap="Blues", norm=shades, aspect="auto")
    for (row, column), factor in np.ndenumerate(factors.to_numpy(float)):
        color = "white" if excess[row, column] > 0.6 else "black"
        axes.text(column, row, text.factor(factor), ha="center", va="center", color=color)
    axes.set_xticks(range(len(ABLATION_GATES)), ABLATION_GATES.values())
    axes.set_yticks(range(len(ABLATION_INPUTS)), ABLATION_INPUTS.values())
    axes.set(xlabel="Gates", ylabel="Inputs", frame_on=False)
    axes.set_title("Calibration factor", loc="left", weight="bold")
    axes.tick_params(length=0)
    stamp(figure, study, study.tables["ablation"])
    return figure
