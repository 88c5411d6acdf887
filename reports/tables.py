"""Scores as tables of text, for the terminal and the page alike."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import pandas as pd

from fsdbench.reports.folder.schema import ABLATION_GATES, ABLATION_INPUTS, REFERENCES
from fsdbench.reports.papers.published import FIGURE_4
from fsdbench.reports.render import text
from fsdbench.reports.studies import Study

SHORTENED = "† Shortened: fewer epochs a task than the method's authors took."

_Cell = Callable[[pd.Series], str]


@dataclass(frozen=True)
class Line:
    name: str
    cells: list[str]
    """A second line within a cell holds its interval or range."""
    reference: bool
    group: str = ""


@dataclass(frozen=True)
class TextTable:
    headings: list[str]
    lines: list[Line]
    corner: str = "Estimator"
    footnotes: list[str] = field(default_factory=list)
    prose: bool = False
    """Whether its cells are sentences, which wrap."""


def leaderboard_table(study: Study, board: pd.DataFrame) -> TextTable:
    columns: dict[str, _Cell] = {}
    if "fidelity" in study.scores:
        columns["Factor"] = _plain("factor", text.factor)
        columns["Spearman"] = _plain("spearman", text.correlation)
        columns["Band"] = _plain("band_spearman", text.correlation)
    if "minimization" in study.scores:
        columns["Penalty FSD"] = lambda row: (
            "missed"
            if math.isnan(row["penalty_fsd"]) and not math.isnan(row["seeds_reached"])
            else text.significant(row["penalty_fsd"])
        )
    if "cost" in study.scores:
        columns["Beside anchor"] = lambda row: text.nbytes(row["nbytes"] - row["anchor_nbytes"])
        columns["Gradient"] = _plain("gradient_seconds", text.seconds)
    return _table(board, columns)


def score_table(experiment: str, scores: pd.DataFrame) -> TextTable:
    if experiment == "ablation":
        return _ablation_table(scores)
    if experiment == "linearization":
        return _linearization_table(scores)
    order, columns = _DETAILS[experiment]
    return _table(scores.sort_values([order, "name"]), columns)


def _ablation_table(scores: pd.DataFrame) -> TextTable:
    cell = _ranged("factor", text.factor)
    cells = {(row["inputs"], row["gates"]): cell(row) for _, row in scores.iterrows()}
    lines = [
        Line(title, [cells.get((inputs, gates), text.BLANK) for gates in ABLATION_GATES], False)
        for inputs, title in ABLATION_INPUTS.items()
    ]
    return TextTable(list(ABLATION_GATES.values()), lines, "Inputs, under the gates:")


def _linearization_table(scores: pd.DataFrame) -> TextTable:
    kinds, lines = sorted(set(scores["linearized"])), []
    for (_, layer), rows in scores.groupby(["position", "layer"]):
        own = rows.drop_duplicates("linearized").set_index("linearized").reindex(kinds)
        cells = [text.significant(value) for value in own[["relative_error", "order"]].values.flat]
        lines.append(Line(layer, cells, False))
    headings = [f"{kind.capitalize()}: {what}" for kind in kinds for what in ("error", "order")]
    return TextTable(headings, lines, "After layer")


def _table(rows: pd.DataFrame, columns: dict[str, _Cell]) -> TextTable:
    lines = [
        Line(row["name"], [cell(row) for cell in columns.values()], row["estimator"] in REFERENCES)
        for _, row in rows.iterrows()
    ]
    return TextTable(list(columns), sorted(lines, key=lambda line: line.reference))


def _plain(column: str, show: Callable[[float], str]) -> _Cell:
    return lambda row: show(row[column])


def _ranged(column: str, show: Callable[[float], str], ends: str = "low high") -> _Cell:
    def cell(row: pd.Series) -> str:
        low, high = (show(row[f"{column}_{end}"]) for end in ends.split())
        return show(row[column]) + ("" if low == high else f"\n{low} to {high}")

    return cell


def _published(score: str) -> _Cell:
    return lambda row: text.correlation(FIGURE_4[row["estimator"]][score])


def _starred(cell: _Cell, front: str) -> _Cell:
    """With a star before a value on that Pareto front."""
    return lambda row: "★ " * row[front] + cell(row)


_DETAILS: dict[str, tuple[str, dict[str, _Cell]]] = {
    "fidelity": (
        "factor",
        {
            "Factor": _ranged("factor", text.factor),
            "Estimate ÷ truth": _ranged("ratio", text.factor),
            "Spearman": _ranged("spearman", text.correlation),
            "Kendall": _ranged("kendall", text.correlation),
            "Band Spearman": _ranged("band_spearman", text.correlation),
            "Pairs": _plain("pairs", str),
            "Seeds": _plain("seeds", str),
        },
    ),
    "minimization": (
        "true_fsd",
        {
            "True FSD": _ranged("true_fsd", text.significant, "min max"),
            "Strength": _plain("strength", text.significant),
            "Target": _plain("target_accuracy", text.percent),
            "Validation": _plain("accuracy", text.percent),
            "Test": _plain("test_accuracy", text.percent),
            "Seeds on target": lambda row: f"{row['seeds_reached']} of {row['seeds']}",
        },
    ),
    "cost": (
        "nbytes",
        {
            "Stored": _plain("nbytes", text.nbytes),
            "Paper's formula": lambda row: (
                f"{text.nbytes(row['paper_nbytes'])}\n{row['paper_formula']}".strip()
            ),
            "Working memory": _plain("working_nbytes", text.nbytes),
            "Peak in fit": _plain("fit_peak_nbytes", text.nbytes),
            "FLOPs, value": _plain("value_flops", text.flops),
            "FLOPs, gradient": _plain("gradient_flops", text.flops),
            "Fit": _plain("fit_seconds", text.seconds),
            "Value": _plain("value_seconds", text.seconds),
            "Value and gradient": _plain("gradient_seconds", text.seconds),
        },
    ),
    "frontier": (
        "state_nbytes",
        {
            "Beside anchor": _plain("state_nbytes", text.nbytes),
            "Factor": _starred(_ranged("factor", text.factor, "min max"), "front_factor_bytes"),
            "Kendall": _plain("kendall", text.correlation),
            "Band Spearman": _plain("band_spearman", text.correlation),
            "Gradient, measuring": _plain("measuring_seconds", text.seconds),
            "Penalty FSD": _starred(
                _ranged("penalty_fsd", text.significant, "min max"), "front_penalty_bytes"
            ),
            "Gradient, penalizing": _plain("gradient_seconds", text.seconds),
        },
    ),
    "figure-4": (
        "name",
        {
            "Spearman": _ranged("spearman", text.correlation),
            "Paper's CIFAR Spearman": _published("spearman"),
            "Kendall": _ranged("kendall", text.correlation),
            "Paper's CIFAR Kendall": _published("kendall"),
            "Factor": _ranged("factor", text.factor),
        },
    ),
}
