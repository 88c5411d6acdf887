"""An estimator as a penalty: the lowest true FSD at which task 2 is learned, and Figure 3b."""

import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fsdbench.reports.core.section import Observed, Output, Section
from fsdbench.reports.folder.schema import GROUP, RawTable
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.render import text
from fsdbench.reports.render.methods import (
    EXACT,
    NO_PENALTY,
    REFERENCES,
    look,
    overlaid_looks,
    ranked_by,
)
from fsdbench.reports.render.scales import log_scale
from fsdbench.reports.render.tables import Cell, TextTable, method_table, plain, ranged
from fsdbench.reports.render.theme import (
    current_style,
    display_name,
    legend_below,
    log_limits,
    log_ticks,
    method_panels,
    new_figure,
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
# The methods that the paper compares in its Figure 3b.
_FIGURE_3B = ("ewc", "ntk", "bgln-d", "bgln-d-cw")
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
    table, scores = _with_gains(study), ranked_by(study.scores["minimization"], "true_fsd")
    references = table[table["label"].isin(REFERENCES)]
    methods = scores[~scores["label"].isin(REFERENCES)]
    methods = methods if len(methods) else scores
    figure, panels = method_panels(
        len(methods), _gain_label(study), "True FSD on task 1", legend_lines=2
    )
    across = _gain_limits(study, table)
    near = table[table["gain"] >= across[0]]
    low, high = log_limits(near["true_fsd"])
    for axes, (_, method) in zip(panels, methods.iterrows(), strict=True):
        axes.set(yscale="log", xlim=across, ylim=(low, 4 * high))
        log_ticks(axes.yaxis, 5)
        axes.axvline(0, color="0.75", lw=0.6, ls=":")
        for (label, _), rows in references.groupby(["label", "seed"]):
            _, dashes = _REFERENCE_LINES[label]
            _staircase(axes, rows, color=look(label).color, lw=0.6, ls=dashes, alpha=0.6)
        runs = table[table["name"] == method["name"]]
        style = look(method["estimator"], method["name"])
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


def overlay_figure(study: Study) -> Figure | None:
    """As the paper draws it: its methods in one panel, or those that the user chose."""
    table, scores = _with_gains(study), ranked_by(study.scores["minimization"], "true_fsd")
    if current_style().estimators is None:
        scores = scores[scores["name"].isin(_FIGURE_3B)]
        if len(scores) < len(_FIGURE_3B):
            return None
        table = table[table["name"].isin(_FIGURE_3B)]
    figure = new_figure((2.9 if current_style().is_narrow else 3.4) + 0.06 * len(scores), 4.6)
    axes, across = figure.subplots(), _gain_limits(study, table)
    looks, legend, shown = overlaid_looks(scores), {}, []
    for name in scores["name"]:
        levels = levels_by_seed(table[table["name"] == name], across[0])
        mean, low, high = (
            np.exp(np.log(levels).mean(axis=1)),
            levels.min(axis=1),
            levels.max(axis=1),
        )
        on_target = list(np.flatnonzero(levels.index == 0))
        line = looks[name]
        words = display_name(name, 32) + ("" if on_target else ", missed the target")
        (legend[words],) = axes.step(levels.index, mean, where="pre", **line)
        legend[words].set(markevery=on_target, mec="white", mew=0.4, ms=5.5)
        axes.fill_between(levels.index, low, high, step="pre", fc=line["color"], alpha=0.13, lw=0)
        shown += [*low, *high]
    if table["seed"].nunique() > 1:
        legend["range over seeds"] = Line2D([], [], color="0.88", lw=6, solid_capstyle="butt")
    axes.axvline(0, color="0.75", lw=0.6, ls=":")
    axes.set(xlim=across, xlabel=_gain_label(study))
    log_scale(axes.yaxis, "True FSD on task 1", shown, "{:g}".format)
    legend_below(figure, legend, 6)
    stamp(figure, study, table)
    return figure


def levels_by_seed(rows: pd.DataFrame, start: float) -> pd.DataFrame:
    """By gain and seed, one method's lowest true FSD at that gain or above.

    It runs from `start` as far as all seeds get, and has the target if they reach that.
    """
    finished = rows[~rows["diverged"]]
    lowest = finished.groupby(["gain", "seed"])["true_fsd"].min().unstack()
    lowest = lowest.reindex(index=sorted({start, 0, *lowest.index}), columns=rows["seed"].unique())
    return lowest[::-1].cummin().ffill()[::-1].dropna().loc[start:]


def _with_gains(study: Study) -> pd.DataFrame:
    """Each seed has a target of its own, so accuracy is shown from there."""
    table = study.tables["minimization"]
    return table.assign(gain=table["accuracy"] - table["target_accuracy"])


def _gain_label(study: Study) -> str:
    target = text.percent(study.scores["minimization"]["target_accuracy"].mean())
    return f"Task-2 validation {study.score}, in points\nfrom the target ({target} on average)"


def _gain_limits(study: Study, table: pd.DataFrame) -> tuple[float, float]:
    window = _ACCURACY_WINDOW
    if study.score == "likelihood":  # Its points are far larger than those of an accuracy.
        window = 3 * max(0.01, table["gain"].max())
    return -window, max(0, table["gain"].max()) + window / 12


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
    draws_source_only = True
    paired = ("penalty_fsd",)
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
    figures = (Output("figure-3b", figure_3b), Output("figure-3b-paper", overlay_figure))

    def score(self, study: Study) -> pd.DataFrame:
        return minimization_scores(study.tables[self.name])

    def observed(self, rows: pd.DataFrame) -> dict[str, Observed]:
        best = best_points(rows)["true_fsd"].to_numpy(float)
        return {"penalty_fsd": Observed(best if len(best) else np.array([np.nan]))}

    def flags(self, study: Study) -> dict[str, pd.Series]:
        scores = study.scores[self.name]
        missed = scores["seeds_reached"] < scores["seeds"]
        return {
            "On some seed, the best strength lies at the edge of those tried": scores["at_edge"],
            "On some seed, no strength reached the target accuracy": missed,
            "On some seed, training diverged at some strength": scores["diverged_runs"] > 0,
        }
