"""An estimator as a penalty: the lowest true FSD at which task 2 is learned, and Figure 3b."""

import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fsdbench.reports.core.section import Output, Section
from fsdbench.reports.folder.schema import GROUP, RawTable
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.render import text
from fsdbench.reports.render.methods import EXACT, NO_PENALTY, REFERENCES, look, ranked_by
from fsdbench.reports.render.tables import Cell, TextTable, method_table, plain, ranged
from fsdbench.reports.render.theme import (
    legend_below,
    log_limits,
    log_ticks,
    method_panels,
    stamp,
    title_panel,
)

_COLUMNS = {
    "strength": float,
    "steps": int,
    "true_fsd": float,
    "accuracy": float,
    "test_accuracy": float,
    "diverged": bool,
    "target_accuracy": float,
}
# Figure 3b shows this many points of accuracy below the target.
_ACCURACY_WINDOW = 6.0
# Each reference's words in the legend, and its dashes.
_REFERENCE_LINES = {NO_PENALTY: ("no penalty", "--"), EXACT: (EXACT, "-")}


def minimization_scores(table: pd.DataFrame) -> pd.DataFrame:
    """A row per method. `true_fsd` is the geometric mean over seeds; blank if any seed misses."""
    rows = []
    for key, group in table.groupby(GROUP):
        best, seeds = best_points(group), group.groupby("seed")
        tried = seeds["strength"].agg(["min", "max", "nunique"]).loc[best["seed"]]
        on_edge = (tried[["min", "max"]].to_numpy() == best[["strength"]].to_numpy()).any(axis=1)
        scored = best if len(best) == len(seeds) else best[:0]
        rows.append(
            dict(zip(GROUP, key, strict=True))
            | {
                "seeds": len(seeds),
                "seeds_reached": len(best),
                "target_accuracy": seeds["target_accuracy"].first().mean(),
                "true_fsd": _geometric_mean(scored["true_fsd"]),
                "true_fsd_min": scored["true_fsd"].min(),
                "true_fsd_max": scored["true_fsd"].max(),
                "strength": _geometric_mean(scored["strength"]),
                "accuracy": scored["accuracy"].mean(),
                "test_accuracy": scored["test_accuracy"].mean(),
                "at_edge": bool((on_edge & (tried["nunique"].to_numpy() > 1)).any()),
                "diverged_runs": int(group["diverged"].sum()),
                "old_accuracy": scored.reindex(columns=["old_accuracy"])["old_accuracy"].mean(),
            }
        )
    return pd.DataFrame(rows)


def best_points(rows: pd.DataFrame) -> pd.DataFrame:
    """One method's scoring checkpoint for each seed that reaches the target."""
    reached = rows[rows["accuracy"] >= rows["target_accuracy"]]
    return reached.loc[reached.groupby("seed")["true_fsd"].idxmin()]


def front(rows: pd.DataFrame) -> pd.DataFrame:
    """The checkpoints of one method and seed that no other beats in both accuracy and true FSD."""
    ranked = rows[~rows["diverged"]].sort_values(["accuracy", "true_fsd"], ascending=[False, True])
    lowest_so_far = ranked["true_fsd"].cummin().shift(fill_value=np.inf)
    return ranked[ranked["true_fsd"] < lowest_so_far][::-1]


def _geometric_mean(values: pd.Series) -> float:
    with np.errstate(divide="ignore"):
        return float(np.exp(np.log(values).mean()))


def minimization_table(study: Study) -> TextTable:
    columns: dict[str, Cell] = {
        "True FSD": ranged("true_fsd", text.significant, "min max"),
        "Strength": plain("strength"),
        "Target": plain("target_accuracy", text.percent),
        "Validation": plain("accuracy", text.percent),
        "Test": plain("test_accuracy", text.percent),
        "Seeds on target": lambda row: f"{row['seeds_reached']} of {row['seeds']}",
    }
    if study.scores["minimization"]["old_accuracy"].notna().any():
        columns["Task 1, test"] = plain("old_accuracy", text.percent)
    return method_table(study.scores["minimization"], columns, by="true_fsd")


def figure_3b(study: Study) -> Figure:
    """True FSD against task-2 accuracy: each seed's best trade-offs, beside the references'."""
    table = study.tables["minimization"]
    scores = ranked_by(study.scores["minimization"], "true_fsd")
    references = table[table["label"].isin(REFERENCES)]
    methods = scores[~scores["label"].isin(REFERENCES)]
    methods = methods if len(methods) else scores
    # Each seed has a target of its own, so accuracy is shown from there.
    table, references = (
        rows.assign(gain=rows["accuracy"] - rows["target_accuracy"]) for rows in (table, references)
    )
    figure, panels = method_panels(
        len(methods),
        f"Task-2 validation {study.score}, in points\nfrom the target "
        f"({text.percent(scores['target_accuracy'].mean())} on average)",
        "True FSD on task 1",
        legend_lines=2,
    )
    window = _ACCURACY_WINDOW
    if study.score == "likelihood":  # Its points are far larger than those of an accuracy.
        window = 3 * max(table["gain"].max(), 0.01)
    near = table[table["gain"] >= -window]
    across = (-window, max(table["gain"].max(), 0) + window / 12)
    low, high = log_limits(near["true_fsd"])
    for axes, (_, method) in zip(panels, methods.iterrows(), strict=True):
        axes.set(yscale="log", xlim=across, ylim=(low, 4 * high))
        log_ticks(axes.yaxis, 5)
        axes.axvline(0, color="0.75", lw=0.6, ls=":")
        for (label, _), rows in references.groupby(["label", "seed"]):
            _, dashes = _REFERENCE_LINES[label]
            _staircase(axes, rows, color=look(label).color, lw=0.6, ls=dashes, alpha=0.6)
        runs, style = table[table["name"] == method["name"]], look(method["estimator"])
        for _, rows in runs.groupby("seed"):
            _staircase(axes, rows, color=style.color, lw=1.1)
        best = best_points(runs)
        axes.scatter(
            best["gain"], best["true_fsd"], 16, lw=0.4, ec="white", zorder=4, **style._asdict()
        )
        missed = math.isnan(method["true_fsd"])
        score = "missed the target" if missed else f"score {text.significant(method['true_fsd'])}"
        title_panel(axes, method["name"], score)
    _reference_legend(figure, scores)
    stamp(figure, study, table)
    return figure


def _staircase(axes: Axes, rows: pd.DataFrame, **line: object) -> None:
    """The lowest true FSD found at each accuracy or above."""
    points = front(rows)
    if len(points):
        gains = [min(points["gain"].iloc[0], axes.get_xlim()[0]), *points["gain"]]
        levels = [points["true_fsd"].iloc[0], *points["true_fsd"]]
        axes.step(gains, levels, where="pre")[0].set(**line)


def _reference_legend(figure: Figure, scores: pd.DataFrame) -> None:
    handles = {}
    for label, (words, dashes) in _REFERENCE_LINES.items():
        for score in scores["true_fsd"][scores["label"] == label]:
            line = Line2D([], [], color=look(label).color, lw=0.8, ls=dashes)
            handles[f"{words}: score {text.significant(score)}"] = line
    legend_below(figure, handles, 2)


class Minimization(Section):
    name, position = "minimization", 30
    raw_tables = (
        RawTable(
            name,
            _COLUMNS,
            ("strength", "steps"),
            blank_if_diverged=("true_fsd", "accuracy", "test_accuracy"),
            added={"old_accuracy": float},
        ),
    )
    tables = (
        Output(
            name,
            minimization_table,
            "The lowest true FSD at which task 2 was learned, with the range over seeds",
        ),
    )
    figures = (Output("figure-3b", figure_3b),)

    def score(self, study: Study) -> pd.DataFrame:
        return minimization_scores(study.tables[self.name])

    def flags(self, study: Study) -> dict[str, pd.Series]:
        scores = study.scores[self.name]
        missed = scores["seeds_reached"] < scores["seeds"]
        return {
            "On some seed, the best strength lies at the edge of those tried": scores["at_edge"],
            "On some seed, no strength reached the target accuracy": missed,
            "On some seed, training diverged at some strength": scores["diverged_runs"] > 0,
        }
