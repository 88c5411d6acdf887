"""What an estimator costs in memory and time."""

import math
from collections import defaultdict
from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from fsdbench.reports.core import verdicts
from fsdbench.reports.core.chapter import Chapter, Note
from fsdbench.reports.core.section import Output, Section
from fsdbench.reports.folder.origins import timed_elsewhere, timed_tables
from fsdbench.reports.folder.schema import GROUP, RawTable
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.render import text
from fsdbench.reports.render.methods import look, ranked_by
from fsdbench.reports.render.tables import Cell, TextTable, method_table, plain
from fsdbench.reports.render.theme import current_style, display_name, log_ticks, new_figure, stamp

_COST = RawTable(
    "cost",
    {
        "nbytes": int,
        "anchor_nbytes": int,
        "paper_formula": str,
        "paper_nbytes": int,
        "cache_nbytes": int,
        "working_nbytes": int,
        "fit_peak_nbytes": int,
        "value_flops": int,
        "gradient_flops": int,
        "fit_seconds": float,
        "value_seconds": float,
        "gradient_seconds": float,
        "reference_seconds": float,
        "threads": int,
        "processor": str,
    },
    keys=(),
    optional=("paper_formula", "paper_nbytes"),
    added={"estimate_seconds": float, "measuring_seconds": float},
)
_ROUND = {"work": str, "round": int, "seconds": float, "reference_seconds": float}
# The most that the reference pass's time may vary between estimators without a note.
_MAX_SPEED_RATIO = 1.3


def cost_table(study: Study) -> TextTable:
    columns: dict[str, Cell] = {
        "Stored": plain("nbytes", text.nbytes),
        "Paper's formula": lambda row: (
            f"{text.nbytes(row['paper_nbytes'])}\n{row['paper_formula']}".strip()
        ),
        "Working memory": plain("working_nbytes", text.nbytes),
        "Peak in fit": plain("fit_peak_nbytes", text.nbytes),
        "FLOPs, value": plain("value_flops", text.flops),
        "FLOPs, gradient": plain("gradient_flops", text.flops),
        "Fit": plain("fit_seconds", text.seconds),
        "Value": plain("value_seconds", text.seconds),
        "Value and gradient": plain("gradient_seconds", text.seconds),
        "÷ the network's pass": plain("gradient_passes"),
    }
    return method_table(study.scores["cost"], columns, by="nbytes")


def cost_figure(study: Study) -> Figure:
    """Stored bytes beside the paper's formula, working memory, and times."""
    scores = ranked_by(study.scores["cost"], "nbytes").reset_index(drop=True)
    rows = 2 if current_style().is_narrow else 1
    figure = new_figure(0.5 + rows * (0.7 + 0.17 * len(scores)))
    panels = figure.subplots(rows, 4 // rows, sharey=True).flatten()
    shown = {
        "nbytes": ("Stored, with\nthe anchor (MB)", 1e-6),
        "working_nbytes": ("Working\nmemory (MB)", 1e-6),
        "fit_seconds": ("Fit (s)", 1),
        "gradient_seconds": ("Value and\ngradient (ms)", 1e3),
    }
    for axes, (column, (title, scale)) in zip(panels, shown.items(), strict=True):
        for row, method in scores.iterrows():
            style = look(method["estimator"], method["name"])
            axes.scatter(scale * method[column], row, 18, **style._asdict())
        axes.set(xscale="log", xlabel=title, axisbelow=True)
        axes.grid(axis="y")
    paper = 1e-6 * scores["paper_nbytes"]
    panels[0].scatter(
        paper, scores.index, 70, "0.2", marker="|", lw=0.8, label="the paper's formula"
    )
    floor = 1e3 * scores["reference_seconds"].median()
    panels[3].axvline(floor, color="0.4", lw=0.7, ls="--", label="a forward and backward pass")
    for axes in panels:
        low, high = axes.get_xlim()
        axes.set_xlim(10 ** math.floor(math.log10(low)), 10 ** math.ceil(math.log10(high)))
        log_ticks(axes.xaxis, 4)
    panels[0].set_yticks(scores.index, [display_name(name, 32) for name in scores["name"]])
    panels[0].set_ylim(len(scores) - 0.4, -0.6)
    figure.legend(loc="outside lower center", ncols=2 // rows, frameon=False)
    stamp(figure, study, study.tables["cost"])
    return figure


def _timing_cautions(study: Study) -> Iterator[str]:
    by_processor = defaultdict(list)
    for name in timed_tables(study):
        rows, elsewhere = study.tables[name], timed_elsewhere(study, name)
        by_processor[rows["processor"][~elsewhere].iloc[0]].append(name)
        if elsewhere.any():
            yield (
                f"The {name} timings come from different processors or machines, so they are "
                "compared as ratios to the network's own pass. These are shown as what that ratio "
                f"comes to here: {', '.join(rows['name'][elsewhere].unique())}."
            )
    if len(by_processor) > 1:
        yield (
            "Cost and the frontier were timed on different processors: "
            "compare times only within one of the two."
        )
    for names in by_processor.values():
        reference = pd.concat([study.scores[name]["reference_seconds"] for name in names])
        if reference.max() > _MAX_SPEED_RATIO * reference.min():
            yield (
                f"The machine's speed varied during the {' and '.join(names)} timings: the same "
                f"reference pass took from {text.seconds(reference.min())} to "
                f"{text.seconds(reference.max())}."
            )


def _distinct(values: pd.Series) -> str:
    return "; ".join(sorted(set(values)))


class Cost(Section):
    name, position = "cost", 40
    draws_source_only = True
    raw_tables = (_COST,)
    tables = (Output(name, cost_table, "Memory and time"),)
    figures = (Output(name, cost_figure),)

    def score(self, study: Study) -> pd.DataFrame:
        """A row per method, with the median of each measurement. Seeds serve as repeats."""
        groups = study.tables[self.name].groupby(GROUP)
        columns = {**_COST.columns, **_COST.added}.items()
        rules = {name: (name, _distinct if kind is str else "median") for name, kind in columns}
        scores = groups.agg(seeds=("seed", "nunique"), **rules).reset_index()
        for work in ("fit", "value", "gradient", "estimate"):
            scores[f"{work}_passes"] = scores[f"{work}_seconds"] / scores["reference_seconds"]
        return scores

    def notes(self, chapter: Chapter) -> Iterator[Note]:
        """These are about the frontier's timings too, with or without a table of costs."""
        for study in chapter.studies:
            yield from (chapter.caution(study, line) for line in _timing_cautions(study))

    def compare(self, change: verdicts.Change) -> Iterator[verdicts.Verdict]:
        for column in ("nbytes", "working_nbytes", "value_flops", "gradient_flops"):
            old, new = change.matched([], column).mean(1)
            yield verdicts.of_counts(f"{change.title}: {column}", old, new)


class Timings(Section):
    """Single rounds of the cost experiment, which only `fsdbench compare` reads."""

    name, position = "timings", 41
    raw_tables = (RawTable(name, _ROUND, reported=False),)

    def compare(self, change: verdicts.Change) -> Iterator[verdicts.Verdict]:
        for work in sorted(set(change.old["work"]) & set(change.new["work"])):
            old, new = (
                (rows["seconds"] / rows["reference_seconds"])[rows["work"] == work].to_numpy()
                for rows in (change.old, change.new)
            )
            yield verdicts.of_times(f"{change.title}: the {work}", old, new, change.slowdown)
