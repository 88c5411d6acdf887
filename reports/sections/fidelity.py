"""Estimates against the true FSD: rank correlations, calibration, and Figure 3a in three views."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from fsdbench.reports.core import statistics, verdicts
from fsdbench.reports.core.chapter import Chapter
from fsdbench.reports.core.section import Output, Section
from fsdbench.reports.core.statistics import Values
from fsdbench.reports.folder.schema import GROUP, RawTable
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.render import text
from fsdbench.reports.render.tables import TextTable, method_table, plain, ranged
from fsdbench.reports.sections.fidelity_figures import figure_3a, one_panel_figure, ratio_figure

SCORES = ("spearman", "kendall", "band_spearman", "factor", "ratio")
BANDS = 6

PAIR = {"task": int, "lr": float, "steps": int, "true_fsd": float, "estimate": float}
PAIR_KEYS = ("task", "lr", "steps", "family", "level")
PAIR_ADDED = {"family": str, "level": float, "true_error": float, "nbytes": int}
_FAMILIES = {
    "finetuned": "Fine-tuned",
    "lora": "LoRA",
    "quantized": "Quantized",
    "pruned": "Pruned",
}


def with_families(table: pd.DataFrame) -> pd.DataFrame:
    """In a table that names no family, every pair comes from fine-tuning."""
    given = table.reindex(columns=list(PAIR_ADDED))
    return table.assign(
        family=given["family"].astype(object).replace("", None).fillna("finetuned"),
        level=given["level"].astype(float).fillna(0),
        true_error=given["true_error"].astype(float),
        nbytes=given["nbytes"].astype(float),
    )


def fidelity_scores(table: pd.DataFrame) -> pd.DataFrame:
    """A row per method: each score per seed, then averaged, and its 95% interval."""
    rows = []
    for key, group in with_families(table).groupby(GROUP):
        seeds = [pairs.sort_values(list(PAIR_KEYS)) for _, pairs in group.groupby("seed")]
        each = [list(scores_of(pairs["true_fsd"], pairs["estimate"]).values()) for pairs in seeds]
        means = np.mean(each, axis=0)
        row = dict(zip(GROUP, key, strict=True)) | {"seeds": len(seeds), "pairs": len(group)}
        row |= statistics.with_intervals(SCORES, means, _interval(seeds, means))
        rows.append(row | {"nbytes": group["nbytes"].mean()})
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
