"""Estimates against the true FSD: rank correlations, calibration, and Figure 3a in three views."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, NullLocator
from numpy.typing import ArrayLike, NDArray

from fsdbench.reports.core import statistics, verdicts
from fsdbench.reports.core.chapter import Chapter
from fsdbench.reports.core.section import Output, Section
from fsdbench.reports.core.statistics import Values
from fsdbench.reports.folder.schema import GROUP, RawTable
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.papers.published import FIGURE_3A
from fsdbench.reports.render import text
from fsdbench.reports.render.methods import look, ranked_by
from fsdbench.reports.render.tables import TextTable, method_table, plain, ranged
from fsdbench.reports.render.theme import (
    against_truth,
    current_style,
    display_name,
    log_limits,
    method_panels,
    new_figure,
    stamp,
    title_panel,
)

SCORES = ("spearman", "kendall", "band_spearman", "factor", "ratio")
BANDS = 6

PAIR = {"task": int, "lr": float, "steps": int, "true_fsd": float, "estimate": float}
PAIR_KEYS = ("task", "lr", "steps", "family", "level")
PAIR_ADDED = {"family": str, "level": float, "true_error": float}
_FAMILIES = {
    "finetuned": "Fine-tuned",
    "lora": "LoRA",
    "quantized": "Quantized",
    "pruned": "Pruned",
}
_LINEAR_WITHIN = 0.08
"""The axis of ratios is linear in log(estimate ÷ truth) up to here, and compresses the rest."""
_RATIO_TICKS = (1.1, 1.5, 5, 1e3)


def with_families(table: pd.DataFrame) -> pd.DataFrame:
    """In a table that names no family, every pair comes from fine-tuning."""
    given = table.reindex(columns=list(PAIR_ADDED))
    return table.assign(
        family=given["family"].astype(object).replace("", None).fillna("finetuned"),
        level=given["level"].astype(float).fillna(0),
        true_error=given["true_error"].astype(float),
    )


def fidelity_scores(table: pd.DataFrame) -> pd.DataFrame:
    """A row per method: each score per seed, then averaged, and its 95% interval."""
    rows = []
    for key, group in with_families(table).groupby(GROUP):
        seeds = [pairs.sort_values(list(PAIR_KEYS)) for _, pairs in group.groupby("seed")]
        each = [list(scores_of(pairs["true_fsd"], pairs["estimate"]).values()) for pairs in seeds]
        means = np.mean(each, axis=0)
        row = dict(zip(GROUP, key, strict=True)) | {"seeds": len(seeds), "pairs": len(group)}
        rows.append(row | statistics.with_intervals(SCORES, means, _interval(seeds, means)))
    return pd.DataFrame(rows)


def family_scores(table: pd.DataFrame) -> pd.DataFrame:
    """A row per method and family of pairs, with means over the seeds."""
    rows = []
    for key, group in with_families(table).groupby([*GROUP, "family"]):
        each = [scores_of(p["true_fsd"], p["estimate"]) for _, p in group.groupby("seed")]
        means = pd.DataFrame(each)[["factor", "ratio", "spearman"]].mean(skipna=False)
        rows.append(
            dict(zip([*GROUP, "family"], key, strict=True))
            | {"pairs": len(group), **means, "true_error": _relative_error(group)}
        )
    return pd.DataFrame(rows)


def _relative_error(pairs: pd.DataFrame) -> float:
    """The truth's typical standard error, as a share of it."""
    shares = (pairs["true_error"] / pairs["true_fsd"]).dropna()
    return float(shares.median()) if len(shares) else math.nan


def scores_of(true: ArrayLike, estimate: ArrayLike) -> dict[str, float]:
    """`score` for one set of pairs, by name."""
    pairs = np.array([true, estimate], np.float64)[:, None]
    return dict(zip(SCORES, score(*pairs)[0].tolist(), strict=True))


def score(true: Values, estimate: Values) -> Values:
    """The `SCORES` for each row of two (sets, pairs) arrays. NaN where one is undefined.

    `factor` is exp(median |log(estimate / true)|), and `ratio` is exp(median log(estimate / true)).
    An estimate that is not positive is infinitely far off.
    """
    order = true.argsort(axis=1, kind="stable")
    true, estimate = (np.take_along_axis(values, order, axis=1) for values in (true, estimate))
    with np.errstate(divide="ignore", invalid="ignore"):
        bands = [
            statistics.spearman(true[:, band], estimate[:, band])
            for band in np.array_split(np.arange(true.shape[1]), BANDS)
        ]
        scores = [
            statistics.spearman(true, estimate),
            statistics.kendall(true, estimate),
            np.mean(bands, axis=0),
            *statistics.factor_and_ratio(true, estimate),
        ]
    return np.stack(scores, axis=1)


def _interval(seeds: list[pd.DataFrame], scores: Values) -> Values:
    """Percentile bootstrap: resample the seeds, then whole training runs within each.

    Pairs along one run are not independent, and a seed's runs share an anchor and a summary.
    Every method gets the same resamples.
    """
    generator = np.random.RandomState(0)
    by_seed = np.stack([_resampled_scores(pairs, generator) for pairs in seeds])
    bounds = np.full((2, len(SCORES)), np.nan)
    for index, values in enumerate(statistics.over_resampled_seeds(by_seed, generator).T):
        if SCORES[index] == "band_spearman" and not np.isnan(values).all():
            # A repeated pair agrees with itself, which lifts the correlation within a narrow band.
            values = (values - np.nanmedian(values) + scores[index]).clip(-1, 1)
        bounds[:, index] = statistics.percentile_bounds(values)
    return bounds


def _resampled_scores(pairs: pd.DataFrame, generator: np.random.RandomState) -> Values:
    runs = list(pairs.groupby(["task", "lr", "family"]).indices.values())
    scores = np.full((statistics.RESAMPLES, len(SCORES)), np.nan)
    if len(runs) < 2:
        return scores
    by_length: dict[int, dict[int, NDArray[np.intp]]] = defaultdict(dict)
    for number, chosen in enumerate(
        generator.randint(len(runs), size=(statistics.RESAMPLES, len(runs)))
    ):
        rows = np.concatenate([runs[run] for run in chosen])
        by_length[len(rows)][number] = rows
    true, estimate = pairs["true_fsd"].to_numpy(), pairs["estimate"].to_numpy()
    for resamples in by_length.values():
        rows = np.stack(list(resamples.values()))
        scores[list(resamples)] = score(true[rows], estimate[rows])
    return scores


def fidelity_table(study: Study) -> TextTable:
    columns = {
        "Factor": ranged("factor", text.factor),
        "Estimate ÷ truth": ranged("ratio", text.factor),
        "Spearman": ranged("spearman", text.correlation),
        "Kendall": ranged("kendall", text.correlation),
        "Band Spearman": ranged("band_spearman", text.correlation),
        "Pairs": plain("pairs", str),
        "Seeds": plain("seeds", str),
    }
    return method_table(study.scores["fidelity"], columns, by="factor")


def families_table(study: Study) -> TextTable:
    scores = study.scores["families"]
    factors = scores.pivot(index="name", columns="family", values="factor")
    board = study.scores["fidelity"].join(factors, on="name")
    titles = {family: title for family, title in _FAMILIES.items() if family in factors}
    titles |= {family: family for family in factors if family not in titles}
    columns = {title: plain(family, text.factor) for family, title in titles.items()}
    return method_table(board, {"All": plain("factor", text.factor), **columns}, by="factor")


def figure_3a(study: Study) -> Figure:
    """Estimated against true FSD, a panel per method, on common axes."""
    table = study.tables["fidelity"]
    figure, panels = method_panels(len(study.scores["fidelity"]), "True FSD", "Estimated FSD")
    for axes, (method, pairs, left_out) in zip(panels, _methods(study), strict=True):
        against_truth(axes, table, "true_fsd", y_ticks=5)
        style = look(method["estimator"])._asdict()
        axes.scatter(pairs["true_fsd"], pairs["estimate"], 7, alpha=0.6, lw=0, **style)
        remark = f"factor {text.factor(method['factor'])}\n{left_out}"
        title_panel(axes, method["name"], remark.strip())
    stamp(figure, study, table)
    return figure


def ratio_figure(study: Study) -> Figure:
    """Estimate ÷ truth for every pair, in a row per method. The colour is the pair's true FSD."""
    table, methods = study.tables["fidelity"], list(_methods(study))
    figure = new_figure(1.3 + 0.2 * len(methods))
    axes = figure.subplots()
    axes.set_xscale("function", functions=(_stretched, _unstretched))
    shades, reach = LogNorm(*log_limits(table["true_fsd"])), [1 / 1.2, 1.2]
    for row, (_, pairs, _) in enumerate(methods):
        ratios, truths = pairs["estimate"] / pairs["true_fsd"], pairs["true_fsd"]
        heights = row + 0.6 * (0.5 - truths.rank(pct=True))
        dots = axes.scatter(ratios, heights, 5, c=truths, norm=shades, cmap="viridis", lw=0)
        axes.plot(ratios.median(), row, "|", ms=11, mew=1.2, color="#D55E00")
        reach += list(ratios)
    low, high = _stretched(np.array([min(reach), max(reach)]))
    ticks = _RATIO_TICKS[1::2] if current_style().is_narrow and high - low > 4 else _RATIO_TICKS
    axes.xaxis.set(
        major_locator=FixedLocator(sorted([1, *ticks, *(1 / tick for tick in ticks)])),
        minor_locator=NullLocator(),
    )
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:g}" if x >= 1 else f"1/{1 / x:g}")
    names = [f"{display_name(m['name'], 28)}\n{left_out}".strip() for m, _, left_out in methods]
    axes.set_yticks(range(len(methods)), names)
    axes.set_xlim(*_unstretched(np.array([low - 0.15, high + 0.15])))
    axes.set(ylim=(len(methods) - 0.4, -0.6), axisbelow=True)
    axes.set_xlabel("Estimate ÷ truth; a bar is the median")
    axes.axvline(1, color="0.25", lw=0.6, zorder=0.9)
    axes.grid(axis="x")
    figure.colorbar(dots, label="True FSD", aspect=30, pad=0.02).minorticks_off()
    stamp(figure, study, table)
    return figure


def one_panel_figure(study: Study) -> Figure | None:
    """As the paper draws it: its methods together, or those that the user chose."""
    methods = list(_methods(study))
    if current_style().estimators is None:
        methods = [each for each in methods if each[0]["name"] in FIGURE_3A]
        if len(methods) < len(FIGURE_3A):
            return None
    figure = new_figure(3.3 if current_style().is_narrow else 4, 4.6)
    axes, table = figure.subplots(), study.tables["fidelity"]
    table = table[table["name"].isin([method["name"] for method, _, _ in methods])]
    against_truth(axes, table, "true_fsd", y_ticks=5)
    handles, names = [axes.lines[0]], ["estimate = truth"]
    for method, pairs, left_out in methods:
        style = look(method["estimator"])._asdict()
        handles += axes.plot(pairs["true_fsd"], pairs["estimate"], ls="", ms=3, mew=0, **style)
        handles[-1].set_alpha(0.7)
        names.append(", ".join(filter(None, [display_name(method["name"], 32), left_out])))
    axes.legend(handles, names, frameon=False, loc="upper left")
    axes.set(xlabel="True FSD", ylabel="Estimated FSD")
    stamp(figure, study, table)
    return figure


def _methods(study: Study) -> Iterator[tuple[pd.Series, pd.DataFrame, str]]:
    """Best first: scores, the pairs that a logarithmic axis can show, and words for the rest."""
    table = study.tables["fidelity"]
    for _, method in ranked_by(study.scores["fidelity"], "factor").iterrows():
        pairs = table[table["name"] == method["name"]]
        shown = pairs[(pairs["estimate"] > 0) & (pairs["true_fsd"] > 0)]
        left_out = len(pairs) - len(shown)
        yield method, shown, f"{left_out} not positive" if left_out else ""


def _stretched(ratios: np.ndarray) -> np.ndarray:
    return np.asarray(np.arcsinh(np.log(np.maximum(ratios, 1e-300)) / _LINEAR_WITHIN))


def _unstretched(places: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(np.clip(_LINEAR_WITHIN * np.sinh(places), -690, 690)))


class Fidelity(Section):
    name, position = "fidelity", 20
    raw_tables = (RawTable(name, PAIR, PAIR_KEYS, added=PAIR_ADDED),)
    tables = (Output(name, fidelity_table, "Estimates against the true FSD, with 95% intervals"),)
    figures = (
        Output("figure-3a", figure_3a),
        Output("figure-3a-ratio", ratio_figure),
        Output("figure-3a-paper", one_panel_figure),
    )

    def score(self, study: Study) -> pd.DataFrame:
        return fidelity_scores(study.tables[self.name])

    def true_error(self, study: Study) -> str:
        """The truth's relative standard error, for the page. Empty if the table lacks it."""
        share = _relative_error(with_families(study.tables[self.name]))
        return "" if math.isnan(share) else f"{share:.1%}"

    def subjects(self, chapter: Chapter) -> list[Study]:
        """A study with no leaderboard has only Figure 4's methods, which that section shows."""
        return [study for study in chapter.having(self.name) if "leaderboard" in study.scores]

    def compare(self, change: verdicts.Change) -> Iterator[verdicts.Verdict]:
        change = replace(change, old=with_families(change.old), new=with_families(change.new))
        return verdicts.of_estimates(
            change.where_positive("true_fsd"), "fidelity", PAIR_KEYS, "true_fsd"
        )


class Families(Section):
    name, position, source = "families", 21, "fidelity"
    title = "The factor for each way of changing the anchor"
    tables = (Output(name, families_table, "The factor for each family of pairs"),)

    def score(self, study: Study) -> pd.DataFrame | None:
        scores = family_scores(study.tables[self.source])
        return scores if scores["family"].nunique() > 1 else None

    def subjects(self, chapter: Chapter) -> list[Study]:
        return [study for study in chapter.studies if self.name in study.scores]
