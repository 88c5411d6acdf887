"""Self-influence against the PBRF: Table 4, its companions and their figures."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

from fsdbench.reports.core import verdicts
from fsdbench.reports.core.chapter import Chapter
from fsdbench.reports.core.grid import CellLines, Column, columns_of, grid_table
from fsdbench.reports.core.section import Output, Section
from fsdbench.reports.folder.schema import RawTable
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.papers.display_order import in_order, titled
from fsdbench.reports.papers.published import TABLE_4
from fsdbench.reports.render import text
from fsdbench.reports.render.panels import (
    against_truth,
    legend_below,
    log_ticks,
    method_panels,
    title_panel,
)
from fsdbench.reports.render.style import current_style
from fsdbench.reports.render.tables import Line, Printed, Row, TextTable
from fsdbench.reports.render.theme import display_name, literal, look, new_figure, stamp_as
from fsdbench.reports.sections.influence.chapter import CONTROLS, DASHES, InfluenceChapter, rank_of
from fsdbench.reports.sections.influence.scores import (
    at_main_damping,
    influence_scores,
    swept,
    truth_stability,
)

_COLUMNS = {
    "method": str,
    "damping": float,
    "point": int,
    "true_influence": float,
    "estimate": float,
    "diverged": bool,
    "residual": float,
    "seconds": float,
    "base_lr": float,
}
_KEYS = ("damping", "point")
_MAX_RESIDUAL = 1e-3
"""The relative residual above which conjugate gradients did not converge."""
_correlation = partial(text.correlation, places=3)
_DATA_COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#000000")


def correlation_table(chapter: Chapter, *, brief: bool = False) -> TextTable | None:
    """Table 4. In brief, it has the factor in place of intervals and published values."""

    def cell(row: Row) -> list[str]:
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

    return _by_data_set(chapter, cell)


def factor_table(chapter: Chapter) -> TextTable | None:
    return _by_data_set(
        chapter, lambda row: [text.factor(row["factor"]), _interval(row, "factor", text.factor)]
    )


def time_table(chapter: Chapter) -> TextTable | None:
    def cell(row: Row) -> list[str]:
        residual = "" if math.isnan(row["residual"]) else f"residual {row['residual']:.0e}"
        return [text.seconds(row["seconds"]), residual]

    return _by_data_set(chapter, cell)


def damping_table(chapter: Chapter) -> TextTable | None:
    """How the ranking of the points changes with the damping, and that of the methods."""
    lines = []
    for study in chapter.having("influence"):
        if len(table := swept(study.tables["influence"])):
            scores, stability = influence_scores(table, intervals=False), truth_stability(table)
            for damping, rows in scores[scores["estimator"] != "pbrf"].groupby("damping"):
                ranked = rows.dropna(subset="spearman").sort_values("spearman", ascending=False)
                cells = [_correlation(stability[damping]), ", ".join(ranked["name"])]
                lines.append(Line(f"{damping:g}", cells, False, titled(study.dataset)))
    headings = [
        "The PBRF's points\nSpearman with the least damping",
        "Methods\nby Spearman, best first",
    ]
    return TextTable(headings, lines, "Damping") if lines else None


def _by_data_set(chapter: Chapter, cell: CellLines) -> TextTable | None:
    def lines(row: Row) -> list[str]:
        lost = row["points_diverged"]
        return [*cell(row), f"{lost} of {row['points']} diverged" * (lost > 0)]

    columns = [
        Column(
            c.dataset, c.rows and at_main_damping(pd.DataFrame(c.rows)).to_dict("records"), c.pieces
        )
        for c in columns_of(chapter, "influence")
    ]
    methods = {row["label"]: row["estimator"] for column in columns for row in column.rows}
    labels = sorted(methods, key=lambda label: rank_of(methods[label], label))
    return grid_table(columns, lines, labels=labels, references=CONTROLS) if labels else None


def _interval(row: Row, score: str, show: Callable[[float], str], lead: str = "") -> str:
    low, high = row[f"{score}_low"], row[f"{score}_high"]
    return "" if math.isnan(low) else f"{lead}{show(low)} to {show(high)}"


def scatter_figure(chapter: Chapter) -> Figure | None:
    """Each method's scores against the PBRF's: a panel per method, a colour per data set."""
    studies = chapter.having("influence")
    parts = [at_main_damping(study.tables["influence"]) for study in studies]
    if not any(map(len, parts)):
        return None
    table = pd.concat(parts)
    methods = in_order(table.drop_duplicates("name"), rank_of)
    figure, panels = method_panels(
        len(methods), "Self-influence by the PBRF", "Estimate", legend_lines=2
    )
    colors = {s.dataset: _DATA_COLORS[i % len(_DATA_COLORS)] for i, s in enumerate(studies)}
    for axes, name in zip(panels, methods["name"], strict=True):
        rows = table[table["name"] == name]
        shown = rows[(rows["estimate"] > 0) & (rows["true_influence"] > 0)]
        against_truth(axes, table, "true_influence", y_ticks=4)
        shades = [colors[dataset] for dataset in shown["dataset"]]
        points = shown["true_influence"], shown["estimate"]
        axes.scatter(*points, s=4, c=shades, lw=0, alpha=0.6, rasterized=True)
        missing = len(rows) - len(shown)
        title_panel(axes, name, f"{missing} diverged or\nnot positive" * (missing > 0))
    handles = [Line2D([], [], ls="", marker="o", ms=3, color=color) for color in colors.values()]
    labels = [literal(titled(dataset), 32) for dataset in colors]
    legend_below(figure, dict(zip(labels, handles, strict=True)), 5)
    stamp_as(figure, chapter.title, table, studies)
    return figure


def damping_figure(chapter: Chapter) -> Figure | None:
    """Each method's agreement with the PBRF of the same damping: a column per data set."""
    studies = chapter.having("influence")
    tables = [rows for study in studies if len(rows := swept(study.tables["influence"]))]
    if not tables:
        return None
    if is_narrow := current_style().is_narrow:
        figure = new_figure(1 + 1.3 * len(tables))
        grid = figure.subplots(len(tables), 2, squeeze=False, sharex=True, sharey="col").T
    else:
        figure = new_figure(3.8, max(4.6, 1 + 2 * len(tables)))
        grid = figure.subplots(2, len(tables), squeeze=False, sharex=True, sharey="row")
    handles = {}
    for (upper, lower), table in zip(grid.T, tables, strict=True):
        scores = in_order(influence_scores(table, intervals=False), rank_of)
        for name, rows in scores.groupby("name", sort=False):
            estimator, rows = rows["estimator"].iloc[0], rows.sort_values("damping")
            line = look(estimator)._asdict() | {
                "ls": DASHES.get(estimator, "-"),
                "ms": 3,
                "lw": 0.8,
            }
            (handles[display_name(name, 24)],) = upper.plot(
                rows["damping"], rows["spearman"], **line
            )
            lower.plot(rows["damping"], rows["factor"].replace(np.inf, np.nan), **line)
        upper.set_title(literal(titled(table["dataset"].iloc[0]), 32), loc="left", pad=3)
        lower.set_xscale("log")
        log_ticks(lower.xaxis, 5)
    for upper, lower in grid.T[: None if is_narrow else 1]:
        upper.set_ylabel("Spearman")
        lower.set(ylabel="Factor", yscale="log")
    for axes in grid[:, -1] if is_narrow else grid[1]:
        axes.set_xlabel("Damping")
    grid[1, 0].yaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)),
        major_formatter=ScalarFormatter(),
        minor_formatter=NullFormatter(),
    )
    legend_below(figure, handles, 7)
    stamp_as(figure, chapter.title, pd.concat(tables), studies)
    return figure


class SelfInfluence(Section):
    name, chapter, position = "influence", InfluenceChapter, 210
    across_datasets = unfolded = True
    raw_tables = (
        RawTable(name, _COLUMNS, _KEYS, ("true_influence", "residual", "base_lr"), ["estimate"]),
    )
    tables = (
        Output(
            "table-4",
            correlation_table,
            "Pearson / Spearman with the PBRF (seeds), and 95% intervals. Values after “paper” "
            "are quoted, not measured",
        ),
        Output(
            "table-4-factor",
            factor_table,
            "The typical ratio between self-influence and the PBRF's, with 95% intervals",
        ),
        Output("table-4-time", time_table, "Time for each removed point"),
        Output("damping", damping_table),
    )
    figures = (Output(name, scatter_figure), Output("damping", damping_figure))

    def score(self, study: Study) -> pd.DataFrame:
        return influence_scores(study.tables[self.name])

    def flags(self, study: Study) -> dict[str, pd.Series]:
        scores = study.scores[self.name]
        no_truth = scores["truths_diverged"] > 0
        return {
            "Some solves diverged, and enter no score": scores["points_diverged"] > 0,
            "Conjugate gradients did not converge": scores["residual"] > _MAX_RESIDUAL,
            "The PBRF itself diverged for some points, which enter no score": no_truth,
        }

    def brief(self, subject: Chapter) -> Iterator[Printed]:
        if table := correlation_table(subject, brief=True):
            yield from ("Self-influence against the PBRF, as Pearson / Spearman / factor:", table)

    def compare(self, change: verdicts.Change) -> Iterator[verdicts.Verdict]:
        change = change.where_positive("true_influence")
        counts = change.matched(_KEYS, "diverged").sum(1)
        yield verdicts.of_counts(f"{change.title}: the count of diverged points", *counts)
        yield from verdicts.of_estimates(change, "influence", _KEYS, "true_influence")
