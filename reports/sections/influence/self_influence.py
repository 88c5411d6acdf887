"""Self-influence against the PBRF: its chapter, its scores, Table 4 and its figures."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

from fsdbench.reports.core import statistics, verdicts
from fsdbench.reports.core.chapter import Chapter
from fsdbench.reports.core.grid import CellLines, Column, columns_of, grid_table
from fsdbench.reports.core.section import Output, Section
from fsdbench.reports.core.statistics import Values
from fsdbench.reports.folder.schema import GROUP, RawTable
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.papers.published import TABLE_4, titled
from fsdbench.reports.render import text
from fsdbench.reports.render.methods import (
    CONTROLS,
    DASHES,
    RANK_ONLY,
    TRUE_INFLUENCE,
    in_order,
    influence_rank,
    look,
)
from fsdbench.reports.render.tables import Line, Printed, ScoreRow, TextTable
from fsdbench.reports.render.theme import (
    against_truth,
    current_style,
    display_name,
    legend_below,
    literal,
    log_ticks,
    method_panels,
    new_figure,
    stamp_as,
    title_panel,
)

SCORES = ("pearson", "spearman", "factor", "ratio")
_MIN_POINTS = 3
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


class InfluenceChapter(Chapter):
    kind = "influence"

    def facts(self, table: str) -> list[str]:
        """The settings, and the notes on the data: each once, with its data sets unless all."""
        studies = self.having(table)
        places: dict[str, dict[str, None]] = defaultdict(dict)
        for study in studies:
            used = (self.settings_of(study, p)[table] for p in study.pieces_of(table) if p["rows"])
            for fact in filter(None, [*map(_described, used), *study.data_notes]):
                places[fact][study.dataset] = None
        return [
            fact if len(where) == len(studies) else f"{', '.join(where)}: {fact}"
            for fact, where in places.items()
        ]


def _described(settings: Any) -> str:
    try:
        base, response = settings["base"], settings["response"]
        return (
            f"Base networks get {base['epochs']} epochs of SGD, unless their weights were given. "
            f"The response gets {response['epochs']} more, at the rate {response['lr']} with "
            f"batches of {response['batch_size']} and the damping {response['damping']}."
        )
    except (KeyError, TypeError):  # The provenance shows whatever the run did record.
        return ""


def influence_scores(table: pd.DataFrame, intervals: bool = True) -> pd.DataFrame:
    """A row per method and damping: each score per seed, then averaged, and its 95% interval.

    A point is left out where its own solve or the truth's diverged.
    """
    keys, rows = [*GROUP, "method", "damping", "name"], []
    for key, group in table.groupby(keys):
        seeds = [pairs_of(part, "true_influence", "estimate") for _, part in group.groupby("seed")]
        values = np.mean([agreement(*pairs[:, None])[0] for pairs in seeds], axis=0)
        bounds = _bootstrap(seeds) if intervals else np.full((2, len(SCORES)), np.nan)
        row = dict(zip(keys, key, strict=True))
        if row["method"] in RANK_ONLY:
            values[SCORES.index("factor") :] = bounds[:, SCORES.index("factor") :] = np.nan
        row |= {
            "seeds": len(seeds),
            "points": len(group),
            "points_diverged": int(group["diverged"].sum()),
            "truths_diverged": int(group["true_influence"].isna().sum()),
            **statistics.with_intervals(SCORES, values, bounds),
            "seconds": group["seconds"].median(),
            "residual": group["residual"].max(),
        }
        rows.append(row)
    return pd.DataFrame(rows)


def swept(table: pd.DataFrame) -> pd.DataFrame:
    """The rows of those methods and seeds that have several dampings."""
    return table[table.groupby(["name", "seed"])["damping"].transform("nunique") > 1]


def truth_stability(table: pd.DataFrame) -> pd.Series:
    """By damping: Spearman of the PBRF's own scores with those at the least damping."""
    truths = swept(table).drop_duplicates(["seed", "damping", "point"])
    wide = truths.pivot(index=["seed", "point"], columns="damping", values="true_influence")
    by_seed = [part.corr("spearman").iloc[0] for _, part in wide.groupby("seed")]
    return pd.concat(by_seed, axis=1).mean(axis=1, skipna=False)


def pairs_of(rows: pd.DataFrame, true: str, estimate: str) -> Values:
    """Two columns as a (2, points) array, without the points that diverged or are blank."""
    if "diverged" in rows:
        rows = rows[~rows["diverged"]]
    return np.asarray(rows.sort_values("point")[[true, estimate]].dropna().to_numpy(float).T)


def agreement(true: Values, estimate: Values) -> Values:
    """The `SCORES` for each row of two (sets, points) arrays."""
    if true.shape[1] < _MIN_POINTS:
        return np.full((len(true), len(SCORES)), np.nan)
    with np.errstate(all="ignore"):
        correlations = statistics.pearson(true, estimate), statistics.spearman(true, estimate)
        return np.stack([*correlations, *statistics.factor_and_ratio(true, estimate)], axis=1)


def _bootstrap(seeds: list[Values]) -> Values:
    """Percentile bootstrap over the seeds, and the points within each."""
    generator, by_seed = np.random.RandomState(0), []
    for pairs in seeds:
        chosen = generator.randint(
            max(1, pairs.shape[1]), size=(statistics.RESAMPLES, pairs.shape[1])
        )
        by_seed.append(agreement(*pairs[:, chosen]))
    resampled = statistics.over_resampled_seeds(np.stack(by_seed), generator)
    return np.stack([statistics.percentile_bounds(values) for values in resampled.T], axis=1)


def at_main_damping(rows: pd.DataFrame) -> pd.DataFrame:
    """Without the sweep. A variant is never a headline, so its least damping stands for it."""
    lowest = rows["damping"] == rows.groupby("name")["damping"].transform("min")
    return rows[rows["headline"] | (lowest & (rows["label"] != rows["estimator"]))]


def correlation_table(chapter: Chapter, *, short: bool = False) -> TextTable | None:
    """Table 4. The short form has the factor in place of intervals and published values."""

    def cell(row: ScoreRow) -> list[str]:
        both = " / ".join(_correlation(row[score]) for score in ("pearson", "spearman"))
        if short:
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
    def cell(row: ScoreRow) -> list[str]:
        residual = "" if math.isnan(row["residual"]) else f"residual {row['residual']:.0e}"
        return [text.seconds(row["seconds"]), residual]

    return _by_data_set(chapter, cell)


def damping_table(chapter: Chapter) -> TextTable | None:
    """How the ranking of the points changes with the damping, and that of the methods."""
    lines = []
    for study in chapter.having("influence"):
        if len(table := swept(study.tables["influence"])):
            scores, stability = influence_scores(table, intervals=False), truth_stability(table)
            for damping, rows in scores[scores["estimator"] != TRUE_INFLUENCE].groupby("damping"):
                ranked = rows.dropna(subset="spearman").sort_values("spearman", ascending=False)
                cells = [_correlation(stability[damping]), ", ".join(ranked["name"])]
                lines.append(Line(f"{damping:g}", cells, False, titled(study.dataset)))
    headings = [
        "The PBRF's points\nSpearman with the least damping",
        "Methods\nby Spearman, best first",
    ]
    return TextTable(headings, lines, "Damping") if lines else None


def _by_data_set(chapter: Chapter, cell: CellLines) -> TextTable | None:
    def lines(row: ScoreRow) -> list[str]:
        lost = row["points_diverged"]
        return [*cell(row), f"{lost} of {row['points']} diverged" if lost else ""]

    columns = [
        Column(
            c.dataset, c.rows and at_main_damping(pd.DataFrame(c.rows)).to_dict("records"), c.pieces
        )
        for c in columns_of(chapter, "influence")
    ]
    methods = {row["label"]: row["estimator"] for column in columns for row in column.rows}
    labels = sorted(methods, key=lambda label: influence_rank(methods[label], label))
    return grid_table(columns, lines, labels=labels, references=CONTROLS) if labels else None


def _interval(row: ScoreRow, score: str, show: Callable[[float], str], lead: str = "") -> str:
    low, high = row[f"{score}_low"], row[f"{score}_high"]
    return "" if math.isnan(low) else f"{lead}{show(low)} to {show(high)}"


def scatter_figure(chapter: Chapter) -> Figure | None:
    """Each method's scores against the PBRF's: a panel per method, a colour per data set."""
    studies = chapter.having("influence")
    parts = [at_main_damping(study.tables["influence"]) for study in studies]
    if not any(map(len, parts)):
        return None
    table = pd.concat(parts)
    methods = in_order(table.drop_duplicates("name"), influence_rank)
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
        title_panel(axes, name, f"{missing} diverged or\nnot positive" if missing else "")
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
        scores = in_order(influence_scores(table, intervals=False), influence_rank)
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

    def for_terminal(self, subject: Chapter) -> Iterator[Printed]:
        if table := correlation_table(subject, short=True):
            yield from ("Self-influence against the PBRF, as Pearson / Spearman / factor:", table)

    def compare(self, change: verdicts.Change) -> Iterator[verdicts.Verdict]:
        change = change.where_positive("true_influence")
        counts = change.matched(_KEYS, "diverged").sum(1)
        yield verdicts.of_counts(f"{change.title}: the count of diverged points", *counts)
        yield from verdicts.of_estimates(change, "influence", _KEYS, "true_influence")
