"""What more bytes and more time buy, and the ablation that finds where BGLN's error comes from."""

import textwrap
from collections.abc import Callable

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from fsdbench.reports.core.section import Output, Section
from fsdbench.reports.folder.schema import GROUP, RawTable
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.render import text
from fsdbench.reports.render.methods import EXACT, REFERENCES, look
from fsdbench.reports.render.tables import Cell, Line, TextTable, method_table, plain, ranged
from fsdbench.reports.render.theme import (
    current_style,
    display_name,
    legend_below,
    new_figure,
    stamp,
)
from fsdbench.reports.sections.fidelity import PAIR, PAIR_ADDED, PAIR_KEYS, fidelity_scores

_SCORES = ("spearman", "kendall", "band_spearman", "factor", "ratio", "penalty_fsd")
_COLUMNS = {
    **dict.fromkeys(_SCORES, float),
    "at_edge": bool,
    "nbytes": int,
    "anchor_nbytes": int,
    "gradient_seconds": float,
    "measuring_seconds": float,
    "reference_seconds": float,
    "processor": str,
}
FRONTS = {
    "front_factor_bytes": ("state_nbytes", "factor"),
    "front_factor_time": ("measuring_seconds", "factor"),
    "front_penalty_bytes": ("state_nbytes", "penalty_fsd"),
    "front_penalty_time": ("gradient_seconds", "penalty_fsd"),
}
"""Each Pareto front's column, with the cost and the score that it trades."""
# A factor is drawn as its excess over 1, on a logarithmic axis that ends here.
_MIN_EXCESS = 1e-4
_ACROSS = {
    "state_nbytes": "Extra bytes",
    "measuring_seconds": "Time per gradient, as a measure",
    "gradient_seconds": "Time per gradient, as a penalty",
}
_INPUTS = {
    "real": "Real",
    "mixture": "Mixture",
    "gaussian": "Gaussian",
    "diagonal": "Diagonal Gaussian",
}
_GATES = {"real": "Both real networks", "anchor": "The anchor's", "bernoulli": "Bernoulli"}


def pareto_front(points: pd.DataFrame) -> pd.DataFrame:
    """The rows that no other row matches in both columns and beats in one. Lower is better."""
    points = points.dropna()
    point, other = points.to_numpy()[:, None], points.to_numpy()[None]
    return points[~((other <= point).all(2) & (other < point).any(2)).any(1)]


def frontier_table(study: Study) -> TextTable:
    def starred(score: str, show: Callable[[float], str], front: str) -> Cell:
        return lambda row: ("★ " if row[front] else "") + ranged(score, show, "min max")(row)

    columns = {
        "Extra bytes": plain("state_nbytes", text.nbytes),
        "Factor": starred("factor", text.factor, "front_factor_bytes"),
        "Kendall": plain("kendall", text.correlation),
        "Band Spearman": plain("band_spearman", text.correlation),
        "Gradient, measuring": plain("measuring_seconds", text.seconds),
        "Penalty FSD": starred("penalty_fsd", text.significant, "front_penalty_bytes"),
        "Gradient, penalizing": plain("gradient_seconds", text.seconds),
    }
    return method_table(study.scores["frontier"], columns, by="state_nbytes")


def frontier_figure(study: Study) -> Figure:
    """Factor and minimization score, against bytes and against time. Lower left is better."""
    scores = study.scores["frontier"].sort_values("state_nbytes")
    scores = scores.assign(factor=(scores["factor"] - 1).clip(lower=_MIN_EXCESS))
    rivals = scores[~scores["estimator"].isin(REFERENCES)]
    if current_style().is_narrow:
        figure = new_figure(8.6)
        panels = figure.subplots(4, 1).reshape(2, 2)
        for first, second in panels:
            second.sharey(first)
    else:
        figure = new_figure(5.6)
        panels = figure.subplots(2, 2, sharey="row")
    for axes, (front, (across, up)) in zip(panels.flat, FRONTS.items(), strict=True):
        _axes(axes, across, scores[across] if rivals.empty else rivals[across])
        # By hand, as matplotlib would leave out a name that starts with an underscore.
        legend: dict[str, Artist] = {}
        for estimator, points in rivals.groupby("estimator"):
            line = {"lw": 0.8 if across == "state_nbytes" else 0, "ms": 4.5, "mew": 0}
            (drawn,) = axes.plot(points[across], points[up])
            drawn.set(**line, **look(estimator)._asdict())
            legend[display_name(estimator, 22)] = drawn
        best = scores[scores[front]].sort_values(across)
        axes.step(best[across], best[up], where="post", color="0.85", lw=3, zorder=1)
        rings = axes.scatter(best[across], best[up], 60, fc="none", ec="0.2", lw=0.5)
        legend["on the Pareto front"] = rings
        if up == "penalty_fsd":
            for level in scores[up][scores["label"] == EXACT].dropna():
                legend[EXACT] = axes.axhline(level, color="0", lw=0.6, ls="--")
    for axes in panels[:, 0]:
        low, high = _at_least_a_decade(*axes.get_ylim())
        axes.set_ylim(low, high)
        axes.yaxis.set_major_locator(_ticks(low, high))
    for factors, penalties in panels.T[: 2 if current_style().is_narrow else 1]:
        factors.set_ylabel("Calibration factor")
        penalties.set_ylabel("Minimization score (true FSD)")
    panels[0, 0].yaxis.set_major_formatter(FuncFormatter(lambda excess, _: f"{1 + excess:g}"))
    panels[1, 0].yaxis.set_major_formatter("{x:g}")
    legend_below(figure, legend, 6)
    stamp(figure, study, study.tables["frontier"])
    return figure


def _axes(axes: Axes, across: str, values: pd.Series) -> None:
    axes.set(yscale="log", xlabel=_ACROSS[across], axisbelow=True)
    axes.set_ylim(0.1, 10, auto=True)  # A panel may have no point.
    if across == "state_nbytes":
        # Linear near zero, for an estimator that stores nothing but the anchor.
        low = 10 ** np.floor(np.log10(min(values[values > 0], default=1000)))
        axes.set_xscale("symlog", linthresh=low, linscale=0.5)
        high = 2 * max(values.max(), low)
        axes.set_xticks([0, *10 ** np.arange(np.log10(low), np.log10(high))])
        axes.set_xlim(-0.3 * low, high)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: _short(text.nbytes(x))))
    else:
        axes.set(xscale="log", xlim=_at_least_a_decade(values.min() / 1.3, values.max() * 1.3))
        axes.xaxis.set_major_locator(_ticks(values.min(), values.max()))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{1e3 * x:g} ms"))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_minor_locator(NullLocator())
    axes.grid()


def _ticks(low: float, high: float) -> LogLocator:
    """A range under two decades may hold only one power of ten."""
    return LogLocator(subs=(1, 3) if high < 100 * low else (1,))


def _at_least_a_decade(low: float, high: float) -> tuple[float, float]:
    """A narrower axis would make a trifle look like a lead."""
    stretch = max(1, 20 * low / high) ** 0.5
    return low / stretch, high * stretch


def _short(size: str) -> str:
    number, _, unit = size.partition(" ")
    return f"{float(number):g} {unit}"


class Frontier(Section):
    name, position = "frontier", 50
    method_column = "estimator"
    raw_tables = (RawTable(name, _COLUMNS, keys=(), optional=_SCORES),)
    tables = (
        Output(
            name,
            frontier_table,
            "Accuracy against memory and time, with the range over seeds. A star marks the Pareto "
            "front for bytes",
        ),
    )
    figures = (Output(name, frontier_figure),)

    def score(self, study: Study) -> pd.DataFrame:
        """A row per setting, scored as in the three experiments. Blank where any seed is."""
        table = study.tables[self.name]
        rows = []
        for key, group in table.groupby(GROUP):
            row = dict(zip(GROUP, key, strict=True)) | {"seeds": len(group)}
            row["state_nbytes"] = (group["nbytes"] - group["anchor_nbytes"]).median()
            for name in ("factor", "spearman", "kendall", "band_spearman"):
                row[name] = group[name].mean(skipna=False)
            with np.errstate(divide="ignore"):
                row["penalty_fsd"] = np.exp(np.log(group["penalty_fsd"]).mean(skipna=False))
            for name in ("factor", "penalty_fsd"):
                row |= {
                    f"{name}_{end}": group[name].agg(end, skipna=False) for end in ("min", "max")
                }
            for name in ("measuring_seconds", "gradient_seconds", "reference_seconds"):
                row[name] = group[name].median()
            rows.append(row | {"at_edge": group["at_edge"].any()})
        scores = pd.DataFrame(rows)
        rivals = scores[~scores["estimator"].isin(REFERENCES)]
        for name, columns in FRONTS.items():
            scores[name] = scores.index.isin(pareto_front(rivals[list(columns)]).index)
        return scores

    def flags(self, study: Study) -> dict[str, pd.Series]:
        scores, lead = study.scores[self.name], "In frontier, on some seed,"
        return {
            f"{lead} the best strength lies at the edge of those tried": scores["at_edge"],
            f"{lead} no strength reached the target accuracy": scores["penalty_fsd"].isna(),
            f"{lead} the factor is infinite": scores["factor"].isna(),
        }


def ablation_table(study: Study) -> TextTable:
    cell, rows = ranged("factor", text.factor), study.scores["ablation"].to_dict("records")
    cells = {(row["inputs"], row["gates"]): cell(row) for row in rows}
    lines = [
        Line(title, [cells.get((inputs, gates), text.BLANK) for gates in _GATES], False)
        for inputs, title in _INPUTS.items()
    ]
    return TextTable(list(_GATES.values()), lines, "Inputs, under the gates:")


def ablation_figure(study: Study) -> Figure:
    """The factor for each kind of input under each kind of gate."""
    cells = study.scores["ablation"].drop_duplicates(["inputs", "gates"], keep="last")
    factors = cells.pivot(index="inputs", columns="gates", values="factor").reindex(
        index=list(_INPUTS), columns=list(_GATES)
    )
    figure = new_figure(2.9, 4.6)
    axes = figure.subplots()
    shades = LogNorm(0.005, 10)
    excess = (factors.to_numpy(float) - 1).clip(_MIN_EXCESS, 1e3)
    axes.imshow(excess, cmap="Blues", norm=shades, aspect="auto")
    for (row, column), factor in np.ndenumerate(factors.to_numpy(float)):
        color = "white" if excess[row, column] > 0.6 else "black"
        axes.text(column, row, text.factor(factor), ha="center", va="center", color=color)
    axes.set_xticks(range(len(_GATES)), [textwrap.fill(gate, 10) for gate in _GATES.values()])
    axes.set_yticks(range(len(_INPUTS)), _INPUTS.values())
    axes.set(xlabel="Gates", ylabel="Inputs", frame_on=False)
    axes.set_title("Calibration factor", loc="left", weight="bold")
    axes.tick_params(length=0)
    stamp(figure, study, study.tables["ablation"])
    return figure


class Ablation(Section):
    name, position = "ablation", 60
    method_column = None
    raw_tables = (
        RawTable(name, {"inputs": str, "gates": str, **PAIR}, PAIR_KEYS, added=PAIR_ADDED),
    )
    tables = (
        Output(
            name, ablation_table, "The factor for each kind of input and gate, with 95% intervals"
        ),
    )
    figures = (Output(name, ablation_figure),)

    def score(self, study: Study) -> pd.DataFrame:
        table = study.tables[self.name]
        cells = table[[*GROUP, "inputs", "gates"]].drop_duplicates(GROUP)
        return cells.merge(fidelity_scores(table), on=GROUP)
