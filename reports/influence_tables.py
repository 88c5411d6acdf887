"""Table 4 and its companions as text: a row per method, a column per data set."""

import math
from collections.abc import Callable
from typing import Any

import pandas as pd

from fsdbench.reports.influence_scores import influence_scores, swept, truth_stability
from fsdbench.reports.papers import display_order as lineup
from fsdbench.reports.papers.published import TABLE_4
from fsdbench.reports.removals import CONTROLS, Removals, at_main_damping, in_order, method_rank
from fsdbench.reports.render import text
from fsdbench.reports.studies import Study
from fsdbench.reports.tables import Line, TextTable

_Row = dict[str, Any]


def correlation_table(removals: Removals, *, brief: bool = False) -> TextTable | None:
    """Table 4. In brief, it has the factor in place of intervals and published values."""

    def cell(row: _Row) -> list[str]:
        both = " / ".join(_correlation(row[score]) for score in ("pearson", "spearman"))
        if brief:
            return [f"{both} / {text.factor(row['factor'])}"]
        published = TABLE_4.get(row["label"], {}).get(row["dataset"])
        return [
            f"{both} ({row['seeds']})",
            *(
                _interval(row, name, _correlation, f"{name[0].upper()} ")
                for name in ("pearson", "spearman")
            ),
            f"paper {published}" if published else "",
        ]

    return _by_data_set(removals, cell)


def factor_table(removals: Removals) -> TextTable | None:
    return _by_data_set(
        removals, lambda row: [text.factor(row["factor"]), _interval(row, "factor", text.factor)]
    )


def time_table(removals: Removals) -> TextTable | None:
    def cell(row: _Row) -> list[str]:
        residual = "" if math.isnan(row["residual"]) else f"residual {row['residual']:.0e}"
        return [text.seconds(row["seconds"]), residual]

    return _by_data_set(removals, cell)


def damping_table(removals: Removals) -> TextTable | None:
    """How the ranking of the points changes with the damping, and that of the methods."""
    lines = []
    for study in removals.having("influence"):
        if len(table := swept(study.tables["influence"])):
            scores, stability = influence_scores(table, intervals=False), truth_stability(table)
            for damping, own in scores[scores["estimator"] != "pbrf"].groupby("damping"):
                ranked = own.dropna(subset="spearman").sort_values("spearman", ascending=False)
                cells = [_correlation(stability[damping]), ", ".join(ranked["name"])]
                lines.append(Line(f"{damping:g}", cells, False, lineup.titled(study.dataset)))
    headings = [
        "The PBRF's points\nSpearman with the least damping",
        "Methods\nby Spearman, best first",
    ]
    return TextTable(headings, lines, "Damping") if lines else None


def mislabel_table(study: Study) -> TextTable:
    def cells(row: _Row) -> list[str]:
        spread = "" if math.isnan(row["area_std"]) else f" ± {row['area_std']:.3f}"
        area = "diverged" if row["diverged"] else f"{row['area']:.3f}{spread}"
        found = (text.percent(row[f"found_in_{share}"]) for share in (10, 20))
        return [area, *found, _check(row), str(row["seeds"])]

    lines = [
        Line(row["name"], cells(row), row["estimator"] in CONTROLS)
        for row in in_order(study.scores["mislabels"]).to_dict("records")
    ]
    headings = ["Area", "Found in 10%", "Found in 20%", "Check\nSpearman / factor", "Seeds"]
    return TextTable(headings, lines, "Method")


def _by_data_set(removals: Removals, cell: Callable[[_Row], list[str]]) -> TextTable | None:
    columns = []
    for study in removals.studies:
        pieces = [piece for piece in study.pieces if piece["experiment"] == "influence"]
        scores = study.scores.get("influence", pd.DataFrame())
        rows = at_main_damping(scores).to_dict("records") if len(scores) else []
        if rows or pieces:
            columns.append((study.dataset, {row["name"]: row for row in rows}, pieces))
    methods = {name: row for _, rows, _ in columns for name, row in rows.items()}
    lines = []
    for name in sorted(
        methods, key=lambda n: method_rank(methods[n]["estimator"], methods[n]["label"])
    ):
        cells = []
        for _, rows, pieces in columns:
            if name in rows:
                cells.append("\n".join(filter(None, [*cell(rows[name]), _left_out(rows[name])])))
            else:
                statuses = {p["status"] for p in pieces if p["label"] == name} - {"done"}
                cells.append(", ".join(sorted(statuses)) or text.NOT_RUN)
        lines.append(Line(name, cells, methods[name]["estimator"] in CONTROLS))
    headings = [f"{name}\n{lineup.remark_on(name)}".strip() for name, _, _ in columns]
    return TextTable(headings, lines, "Method") if lines else None


def _left_out(row: _Row) -> str:
    count = row["points_diverged"]
    return f"{count} of {row['points']} diverged" if count else ""


def _correlation(value: float) -> str:
    return text.BLANK if math.isnan(value) else f"{value:.3f}"


def _interval(row: _Row, score: str, show: Callable[[float], str], lead: str = "") -> str:
    low, high = row[f"{score}_low"], row[f"{score}_high"]
    return "" if math.isnan(low) else f"{lead}{show(low)} to {show(high)}"


def _check(row: _Row) -> str:
    if not row["checks"] + row["checks_diverged"]:
        return text.BLANK
    diverged = f", {row['checks_diverged']} more diverged" * (row["checks_diverged"] > 0)
    agreement = f"{text.correlation(row['check_spearman'])} / {text.factor(row['check_factor'])}"
    return f"{agreement}\n{row['checks']} examples{diverged}"
