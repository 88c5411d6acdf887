"""The ablation that finds where BGLN's error comes from."""

import textwrap

import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from fsdbench.reports.core.section import Output, Section
from fsdbench.reports.folder.schema import GROUP, RawTable
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.render import text
from fsdbench.reports.render.tables import Line, TextTable, ranged
from fsdbench.reports.render.theme import new_figure, stamp
from fsdbench.reports.sections.fidelity import PAIR, PAIR_ADDED, PAIR_KEYS, fidelity_scores

_INPUTS = {
    "real": "Real",
    "mixture": "Mixture",
    "gaussian": "Gaussian",
    "diagonal": "Diagonal Gaussian",
}
_GATES = {"real": "Both real networks", "anchor": "The anchor's", "bernoulli": "Bernoulli"}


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
    excess = (factors.to_numpy(float) - 1).clip(1e-4, 1e3)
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
    draws_source_only = True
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
