"""What more bytes and more time buy. In its figures, lower left is better."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.basics.options import split_options
from fsdbench.reports.core.section import Output, Section
from fsdbench.reports.folder.schema import GROUP, RawTable
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.render import text
from fsdbench.reports.render.methods import EXACT, REFERENCES, overlaid_looks
from fsdbench.reports.render.scales import bytes_scale, log_scale, ratio_scale
from fsdbench.reports.render.tables import Cell, TextTable, method_table, plain, ranged
from fsdbench.reports.render.theme import (
    current_style,
    display_name,
    legend_below,
    new_figure,
    stamp,
)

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
PANELS = {
    "factor-bytes": ("state_nbytes", "factor"),
    "factor-time": ("measuring_seconds", "factor"),
    "penalty-bytes": ("state_nbytes", "penalty_fsd"),
    "penalty-time": ("gradient_seconds", "penalty_fsd"),
}
"""By name, the cost and the score that a panel trades."""
_TIMES = {"measuring_seconds": "Time as a measure", "gradient_seconds": "Time as a penalty"}
# The axis of factors is linear up to an error of this share.
_LINEAR_WITHIN = 0.02


def pareto_front(points: pd.DataFrame) -> pd.DataFrame:
    """The rows that no other row matches in both columns and beats in one. Lower is better."""
    points = points.dropna()
    point, other = points.to_numpy()[:, None], points.to_numpy()[None]
    return points[~((other <= point).all(2) & (other < point).any(2)).any(1)]


def frontier_figure(study: Study) -> Figure:
    """Factor and minimization score, against bytes and against time."""
    panel, scores = current_style().panel, study.scores["frontier"]
    if panel not in (None, *PANELS):
        raise FsdError.unknown("panel", str(panel), PANELS)
    bars = "range over seeds" if scores["seeds"].max() > 1 else ""
    figure = _trade_offs(_ranges_as_bars(scores), [panel] if panel else list(PANELS), bars)
    stamp(figure, study, study.tables["frontier"])
    return figure


def factor_bytes_figure(study: Study) -> Figure | None:
    """Every measured factor against its bytes. Unless it is chosen, one method gets no figure.

    Without the sizes that only `frontier` has, a method could seem to lead where it does not.
    """
    if "fidelity" not in study.tables:
        return None
    scores = study.scores["fidelity"]
    sizes = scores.reindex(columns=["nbytes"])["nbytes"].astype(float)
    for name in ("cost", "frontier"):  # They have the bytes that older tables of fidelity lack.
        if (rows := study.tables.get(name)) is not None:
            extra = (rows["nbytes"] - rows["anchor_nbytes"]).groupby(rows["name"]).median()
            sizes = sizes.fillna(scores["name"].map(extra))
    scores, table = scores.assign(state_nbytes=sizes), study.tables["fidelity"]
    bars = ["95% interval"] if scores["factor_low"].notna().any() else []
    if (sweep := study.scores.get("frontier")) is not None:
        sweep = sweep[~sweep["name"].isin(scores["name"])]
        rows = study.tables["frontier"]
        table = pd.concat([table, rows[rows["name"].isin(sweep["name"])]])
        scores = pd.concat([scores, _ranges_as_bars(sweep)], ignore_index=True)
        if (sweep["seeds"] > 1).any():
            bars.append("range over seeds")
    known = scores["state_nbytes"][~scores["estimator"].isin(REFERENCES)].count()
    if known < (2 if current_style().estimators is None else 1):
        return None
    figure = _trade_offs(scores, ["factor-bytes"], " or\n".join(bars))
    stamp(figure, study, table)
    return figure


def _ranges_as_bars(scores: pd.DataFrame) -> pd.DataFrame:
    return scores.rename(columns=lambda c: c.replace("_min", "_low").replace("_max", "_high"))


def line_names(rows: pd.DataFrame) -> pd.Series:
    """For one estimator's rows, the line that each is on.

    Along a line only one option varies: that which changes the bytes most.
    """
    options = pd.DataFrame([dict(split_options(text)) for text in rows["options"]], rows.index)
    if not any("samples=" in label for label in rows["label"]):  # Each experiment sets its own.
        options = options.drop(columns="samples", errors="ignore")
    varied = [key for key in options if options[key].nunique(dropna=False) > 1]
    estimator, sizes = rows["estimator"].iloc[0], np.log1p(rows["state_nbytes"])

    def along(option: str) -> pd.Series:
        others = options[[key for key in varied if key != option]].to_dict("index").values()
        listed = (",".join(f"{key}={value}" for key, value in row.items()) for row in others)
        return pd.Series([f"{estimator}[{x}]" if x else estimator for x in listed], rows.index)

    def spread(lines: pd.Series) -> float:
        return float((sizes.groupby(lines).max() - sizes.groupby(lines).min()).sum())

    best = max(map(along, varied), key=spread, default=rows["name"])
    # An option that leaves the bytes as they are would hide its values in one stack of points.
    return best if spread(best) else rows["name"]


def _trade_offs(scores: pd.DataFrame, panels: list[str], bars: str) -> Figure:
    """`bars` says what the columns that end in `_low` and `_high` hold."""
    rivals = scores[~scores["estimator"].isin(REFERENCES)].sort_values("state_nbytes")
    lines = [line_names(rows) for _, rows in rivals.groupby("estimator")]
    rivals = rivals.assign(name=pd.concat(lines)) if lines else rivals
    is_narrow, side = current_style().is_narrow, 1 if len(panels) == 1 else 2
    height = {1: (3.2, 2.5), 2: (5.2, 4)}[side][is_narrow]
    height += 0.4 if is_narrow and current_style().stamp else 0
    legend_height = 0.13 * (rivals["name"].nunique() + 3) / (3 if is_narrow else 2 + 2 * side)
    figure = new_figure(height + legend_height, 4.6 if side == 1 else 7)
    grid = figure.subplots(side, side, squeeze=False)
    # By hand, as matplotlib would leave out a name that starts with an underscore.
    legend: dict[str, Artist] = {}
    for axes, panel in zip(grid.flat, panels, strict=True):
        across, up = PANELS[panel]
        axes.set_label(panel)
        levels = scores[up][(scores["label"] == EXACT) & (up == "penalty_fsd")].dropna()
        _scale(axes, rivals.dropna(subset=across), across, up, levels)
        legend = _points(axes, rivals, across, up, 3 if is_narrow and side == 2 else 4.5) | legend
        for level in levels:
            legend[display_name(EXACT)] = axes.axhline(level, color="0", lw=0.6, ls="--")
        if is_narrow and side == 2:
            axes.set_xlabel(axes.get_xlabel().replace(" (", "\n("))
            axes.set_ylabel(axes.get_ylabel().replace(" (", "\n("))
    for axes in grid[:, 1:].flat:
        axes.set_ylabel("")
        axes.tick_params(labelleft=False)
    keys = {"Pareto front": Line2D([], [], color="0.85", lw=3, marker="o", mfc="none", mec="0.2")}
    if bars:
        keys[bars] = Line2D([], [], color="0.4", ls="", marker="|", ms=7, mew=0.8)
    legend_below(figure, legend | keys, 6)
    return figure


def _scale(axes: Axes, rivals: pd.DataFrame, across: str, up: str, levels: pd.Series) -> None:
    if across == "state_nbytes":
        bytes_scale(axes.xaxis, "Extra bytes", rivals[across])
    else:
        log_scale(axes.xaxis, _TIMES[across], rivals[across], lambda time: f"{1e3 * time:g} ms")
    values = np.append(rivals[[up, f"{up}_low", f"{up}_high"]], levels)
    if up == "factor":
        ratio_scale(axes.yaxis, "Factor (stretched near 1)", values, _LINEAR_WITHIN)
    else:
        log_scale(axes.yaxis, "Penalty FSD", values, "{:g}".format)
    axes.grid()


def _points(
    axes: Axes, rivals: pd.DataFrame, across: str, up: str, size: float
) -> dict[str, Artist]:
    """Each line with its bars, and the front of them all. Returns the legend's entries."""
    legend: dict[str, Artist] = {}
    is_shown = np.isfinite(rivals[[across, up]].astype(float)).all(axis=1)
    for name, style in overlaid_looks(rivals.drop_duplicates("name")).items():
        on_line = rivals["name"] == name
        points = rivals[on_line & is_shown]
        if across != "state_nbytes" or len(points) < 2:
            style["ls"] = ""
        (line,) = axes.plot(points[across], points[up], lw=0.8, ms=size, mew=0, **style)
        high = points[f"{up}_high"].clip(upper=axes.get_ylim()[1])
        axes.vlines(points[across], points[f"{up}_low"], high, style["color"], lw=0.7, alpha=0.7)
        lost = (on_line & ~is_shown).sum()
        legend[display_name(name, 28) + (f", {lost} not shown" if lost else "")] = line
    best = pareto_front(rivals[is_shown][[across, up]]).sort_values(across)
    axes.step(best[across], best[up], where="post", color="0.85", lw=0.66 * size, zorder=1)
    axes.scatter(best[across], best[up], 3 * size**2, fc="none", ec="0.2", lw=0.5)
    return legend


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


class Sizes(Section):
    """The frontier's first panel, which needs only `fidelity`."""

    name, position, source = "sizes", 22, "fidelity"
    method_column = "estimator"
    figures = (Output("factor-bytes", factor_bytes_figure),)

    def rows(self, study: Study) -> list[pd.DataFrame]:
        found = super().rows(study)
        return [*found, study.tables["frontier"]] if found and "frontier" in study.tables else found


class Frontier(Section):
    name, position = "frontier", 50
    draws_source_only = True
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
        for panel, columns in PANELS.items():
            front = pareto_front(rivals[list(columns)])
            scores[f"front_{panel.replace('-', '_')}"] = scores.index.isin(front.index)
        return scores

    def flags(self, study: Study) -> dict[str, pd.Series]:
        scores, lead = study.scores[self.name], "In frontier, on some seed,"
        return {
            f"{lead} the best strength lies at the edge of those tried": scores["at_edge"],
            f"{lead} no strength reached the target accuracy": scores["penalty_fsd"].isna(),
            f"{lead} the factor is infinite": scores["factor"].isna(),
        }
