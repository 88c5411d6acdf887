"""Networks that were trained on summaries alone: merged experts, and repaired compressions."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fsdbench.reports.core import verdicts
from fsdbench.reports.core.section import Observed, Output, Section
from fsdbench.reports.core.verdicts import Change, Verdict
from fsdbench.reports.folder.schema import GROUP, RawTable
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.render import text
from fsdbench.reports.render.methods import EXACT, look
from fsdbench.reports.render.scales import log_scale
from fsdbench.reports.render.tables import (
    Cell,
    Printed,
    ScoreRow,
    Styled,
    TextTable,
    method_table,
    plain,
    ranged,
)
from fsdbench.reports.render.theme import display_name, legend_below, stamp, two_panels

_COLUMNS = {
    "task": int,
    **dict.fromkeys(("test_accuracy", "test_loss", "true_fsd", "true_error", "positions"), float),
    **dict.fromkeys(("nbytes", "steps"), int),
    **dict.fromkeys(("fit_seconds", "seconds", "lr", "estimate_before", "estimate_after"), float),
    "keeps_examples": bool,
}
_OPTIONAL = ("test_loss", "true_error", "lr", "estimate_before", "estimate_after", "keeps_examples")
_SCALES = ("scale", "lowest_scale", "highest_scale")
_MEANS = ("test_accuracy", "test_loss", "true_fsd", "nbytes", "steps", "lr")
_ESTIMATES = ("estimate_before", "estimate_after")

_GROUPS = ("On summaries", "On the weights alone", "References")
_GROUP_OF = {
    **dict.fromkeys(("plain-average", "task-arithmetic", "ties"), _GROUPS[1]),
    **dict.fromkeys((EXACT, "experts", "base", "uncompressed", "unrepaired"), _GROUPS[2]),
}
_CEILINGS = ("experts", "uncompressed")
# By whether a method needs examples: its words in the legend, and its marker's face.
_FACES: dict[str, tuple[str, dict[str, Any]]] = {
    "no": ("needs no example", {}),
    "yes": ("keeps examples, or tunes on them", {"mfc": "white"}),
    "no claim": ("makes no claim", {"fillstyle": "left", "markerfacecoloralt": "white"}),
}


def _by_seed(table: pd.DataFrame) -> pd.DataFrame:
    """A row per method and seed, with means over the tasks. `seconds` includes all the fits."""
    groups = table.assign(per_position=table["true_fsd"] / table["positions"])
    runs = groups.groupby([*GROUP, "seed"])
    found = runs[[*_MEANS, *_ESTIMATES, "per_position"]].mean()
    found["seconds"] = runs["seconds"].first() + runs["fit_seconds"].sum()
    return found.reset_index()


def _scores(table: pd.DataFrame) -> pd.DataFrame:
    """A row per method, with means over the seeds."""
    seeds = _by_seed(table).drop(columns="seed").groupby(GROUP)
    scores = seeds.mean().assign(seeds=seeds.size())
    for column in ("test_accuracy", "test_loss", "true_fsd"):
        scores[f"{column}_min"], scores[f"{column}_max"] = seeds[column].min(), seeds[column].max()
    scores["keeps_examples"] = table.groupby(GROUP)["keeps_examples"].first()
    return scores


def _on_same_seeds(table: pd.DataFrame, label: str, column: str) -> pd.Series:
    """For each method, a reference's mean on just that method's seeds. Blank if it lacks one."""
    rows = _by_seed(table)
    theirs = rows[rows["label"] == label].groupby("seed")[column].mean()
    beside = rows.assign(theirs=rows["seed"].map(theirs)).groupby(GROUP)["theirs"]
    return beside.mean().where(beside.count() == beside.size())


def _main_score(table: pd.DataFrame) -> str:
    return "test_loss" if table["test_loss"].notna().any() else "test_accuracy"


def merging_scores(table: pd.DataFrame) -> pd.DataFrame:
    """`gap_closed` is 0% for task arithmetic and 100% for the experts, if those are ahead."""
    scores, column = _scores(table), _main_score(table)
    floor, ceiling = (_on_same_seeds(table, x, column) for x in ("task-arithmetic", "experts"))
    is_gap = ceiling < floor if column == "test_loss" else ceiling > floor
    scores["gap_closed"] = (100 * (scores[column] - floor) / (ceiling - floor)).where(is_gap) + 0.0
    at_edge = table["scale"].eq(table["lowest_scale"]) | table["scale"].eq(table["highest_scale"])
    methods = table.assign(at_edge=at_edge).groupby(GROUP)
    scores["scale"], scores["at_edge"] = methods["scale"].mean(), methods["at_edge"].any()
    for task, rows in table.groupby("task"):
        scores[f"task_{task:g}"] = rows.groupby(GROUP)[column].mean()
    return scores.reset_index()


def repair_scores(table: pd.DataFrame) -> pd.DataFrame:
    scores = _scores(table)
    harm, least = (_on_same_seeds(table, label, "true_fsd") for label in ("unrepaired", EXACT))
    scores["fsd_removed"] = 100 * (1 - scores["true_fsd"] / harm.where(harm > 0))
    scores["over_exact"] = scores["true_fsd"] / least.where(least > 0)
    return scores.reset_index()


def _ranked(scores: pd.DataFrame) -> pd.DataFrame:
    """The best first."""
    column = _main_score(scores)
    return scores.sort_values([column, "name"], ascending=[column == "test_loss", True])


def _table(scores: pd.DataFrame, columns: Mapping[str, Cell]) -> TextTable:
    table, labels = method_table(_ranked(scores), columns), scores.set_index("name")["estimator"]
    lines = [replace(x, group=_GROUP_OF.get(labels[x.name], _GROUPS[0])) for x in table.lines]
    lines = [replace(line, reference=line.group == _GROUPS[2]) for line in lines]
    return replace(
        table, lines=sorted(lines, key=lambda x: _GROUPS.index(x.group)), corner="Method"
    )


def _loss(value: float) -> str:
    return text.correlation(value, 3)


def _accuracy(value: float) -> str:
    return text.BLANK if math.isnan(value) else f"{value:.2f}%"


def _if_summarized(cell: Cell) -> Cell:
    return lambda row: text.BLANK if math.isnan(row["estimate_before"]) else cell(row)


def _examples(row: ScoreRow) -> str:
    return {True: "yes", False: "no"}.get(row["keeps_examples"], "no claim")


def scores_table(name: str, study: Study) -> TextTable:
    scores, columns = study.scores[name], dict[str, Cell]()
    if is_text := _main_score(scores) == "test_loss":
        columns["Test loss"] = ranged("test_loss", _loss, "min max")
    else:
        columns[f"Test {study.score}"] = ranged("test_accuracy", _accuracy, "min max")
    if name == "merging":
        columns["Gap closed"] = plain("gap_closed", text.percent)
    columns["True FSD"] = ranged("true_fsd", text.significant, "min max")
    if is_text:
        columns["FSD a token"] = plain("per_position")
    if name == "repair":
        columns["FSD removed"] = plain("fsd_removed", text.percent)
        columns["FSD ÷ exact"] = plain("over_exact", lambda ratio: text.correlation(ratio, 2))
    columns["Summary"] = _if_summarized(plain("nbytes", text.nbytes))
    table = _table(scores, columns | {"Needs examples": _examples})
    if name == "repair":
        return replace(table, footnotes=[_compression(study.tables[name])])
    return table


def _compression(rows: pd.DataFrame) -> str:
    ways = {
        "pruned": "{:.0%} of each hidden layer's weights are pruned.",
        "quantized": "The hidden layers' weights have {:g} bits.",
    }
    found = rows[["family", "level"]].drop_duplicates().to_numpy()
    return " ".join(ways[family].format(level) for family, level in found if family in ways)


def details_table(name: str, study: Study) -> TextTable:
    scores = study.scores[name]
    show = _loss if _main_score(scores) == "test_loss" else _accuracy
    tasks = [column for column in scores if column.startswith("task_")]
    columns = {task.replace("task_", "Task "): plain(task, show) for task in tasks}
    columns |= {"Estimate before": plain(_ESTIMATES[0]), "Estimate after": plain(_ESTIMATES[1])}
    columns["Steps"] = _if_summarized(plain("steps", "{:.0f}".format))
    columns["Rate"] = plain("lr", partial(text.significant, digits=2))
    if name == "merging":
        columns["λ"] = plain("scale")
    columns["Time"] = lambda row: text.seconds(row["seconds"] or math.nan)
    return _table(scores, columns)


def scores_figure(name: str, study: Study) -> Figure:
    """A line for each method, with its test score and its true FSD."""
    scores = _ranked(study.scores[name])[::-1].reset_index(drop=True)
    column = _main_score(scores)
    figure, (left, right) = two_panels(1.15 + 0.165 * len(scores), sharey=True)
    _dots(left, scores, column)
    _dots(right, scores[scores["true_fsd"] > 0], "true_fsd")
    for ceiling in scores[column][scores["estimator"].isin(_CEILINGS)]:
        left.axvline(ceiling, color="0.6", lw=0.6, ls=":")
    left.set_yticks(scores.index, map(_tick_label, scores.to_dict("records")))
    left.set_ylim(-0.6, len(scores) - 0.4)
    for place, value in scores[column].items():
        words = _loss(value) if column == "test_loss" else _accuracy(value)
        along = left.get_yaxis_transform()
        left.text(1.01, place, words, fontsize="small", va="center", transform=along)
    left.set_xlabel("Test loss (nats)" if column == "test_loss" else f"Test {study.score} (%)")
    ends = scores[["true_fsd_min", "true_fsd_max"]]
    log_scale(right.xaxis, "True FSD", ends, "{:g}".format)
    legend = {
        words: Line2D([], [], color="0.3", marker="o", ls="", ms=4, **face)
        for answer, (words, face) in _FACES.items()
        if answer in map(_examples, scores.to_dict("records"))
    }
    if scores["seeds"].max() > 1:
        legend["range over seeds"] = Line2D([], [], color="0.3", lw=0.9)
    legend_below(figure, legend, 4)
    stamp(figure, study, study.tables[name])
    return figure


def _tick_label(row: ScoreRow) -> str:
    size = "" if math.isnan(row["estimate_before"]) else f", {text.nbytes(row['nbytes'])}"
    return display_name(row["name"], 28) + size


def _dots(axes: Axes, scores: pd.DataFrame, column: str) -> None:
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="y", lw=0.5)
    for place, row in scores.to_dict("index").items():
        color, marker = look(row["estimator"], row["name"])
        _, face = _FACES[_examples(row)]
        axes.plot([row[f"{column}_min"], row[f"{column}_max"]], [place] * 2, color=color, lw=0.9)
        axes.plot(row[column], place, color=color, marker=marker, mew=0.9, **face)


class _OnSummaries(Section):
    """`paired` names the test accuracy, the test loss and the true FSD, in that order."""

    draws_source_only = True

    def for_terminal(self, subject: Study) -> Iterator[Printed]:
        yield Styled(self.title, "bold")
        yield scores_table(self.name, subject)

    def observed(self, rows: pd.DataFrame) -> dict[str, Observed]:
        means = rows[["test_accuracy", "test_loss", "true_fsd"]].mean()
        if _main_score(rows) == "test_loss":
            means["test_accuracy"] = math.nan
        return {name: Observed(np.array([x])) for name, x in zip(self.paired, means, strict=True)}

    def compare(self, change: Change) -> Iterator[Verdict]:
        what, keys = f"{change.title}: in {self.name},", ["task"]
        if _main_score(change.old) == "test_accuracy":
            accuracies = change.matched(keys, "test_accuracy")
            yield verdicts.of_accuracies(f"{what} the test score", *accuracies)
        if (distances := change.matched(keys, "true_fsd")).any():
            yield verdicts.of_distances(f"{what} the true FSD", *distances)
        if (sizes := change.matched(keys, "nbytes")).any():
            yield verdicts.of_counts(f"{what} a summary's bytes", *sizes.mean(1))


_DETAILS = "The estimate is that of the training, on fresh draws. Processor time includes the fits"


class Merging(_OnSummaries):
    name, position = "merging", 85
    title = "Merging: one network from several experts"
    paired = ("merged_accuracy", "merged_loss", "merged_fsd")
    raw_tables = (
        RawTable(name, _COLUMNS | dict.fromkeys(_SCALES, float), ("task",), (*_OPTIONAL, *_SCALES)),
    )
    tables = (
        Output(
            name,
            partial(scores_table, name),
            "Merged experts: means over their tasks, with the range over seeds. The gap runs from "
            "task arithmetic to the experts, and the true FSD is from each task's expert",
        ),
        Output("merging-details", partial(details_table, name), f"Each task's score. {_DETAILS}"),
    )
    figures = (
        Output(
            name,
            partial(scores_figure, name),
            "Means over the tasks, and the bytes of one expert's summary. The best is at the top",
        ),
    )

    def score(self, study: Study) -> pd.DataFrame:
        return merging_scores(study.tables[self.name])

    def flags(self, study: Study) -> dict[str, pd.Series]:
        scores = study.scores[self.name]
        no_gap = scores["gap_closed"].isna() & (scores["label"] == "task-arithmetic")
        return {
            "On some seed, the best λ lies at the edge of those tried": scores["at_edge"],
            "No gap is scored, since the experts are not ahead of": no_gap,
        }


class Repair(_OnSummaries):
    name, position = "repair", 86
    title = "Repair: a compressed network, trained on its summary"
    paired = ("repaired_accuracy", "repaired_loss", "repaired_fsd")
    raw_tables = (RawTable(name, _COLUMNS | {"family": str, "level": float}, (), _OPTIONAL),)
    tables = (
        Output(
            name,
            partial(scores_table, name),
            "The repaired network on the test set, with the range over seeds. The true FSD is "
            "from the uncompressed network",
        ),
        Output("repair-details", partial(details_table, name), _DETAILS),
    )
    figures = (
        Output(
            name,
            partial(scores_figure, name),
            "Each repair, with the bytes of its summary. The best is at the top",
        ),
    )

    def score(self, study: Study) -> pd.DataFrame:
        return repair_scores(study.tables[self.name])
