"""Estimates against the true FSD: rank correlations, calibration, and Figure 3a in three views."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from fsdbench.reports.core import statistics, verdicts
from fsdbench.reports.core.chapter import Chapter
from fsdbench.reports.core.section import Observed, Output, Section
from fsdbench.reports.core.statistics import Values
from fsdbench.reports.folder.schema import GROUP, RawTable
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.papers.published import FIGURE_4
from fsdbench.reports.render import text
from fsdbench.reports.render.tables import TextTable, method_table, plain, ranged
from fsdbench.reports.sections.fidelity_figures import figure_3a, one_panel_figure, ratio_figure

SCORES = ("spearman", "kendall", "band_spearman", "factor", "ratio")
_AVERAGED = (*SCORES, "gradient_cosine")
BANDS = 6

PAIR = {"task": int, "lr": float, "steps": int, "true_fsd": float, "estimate": float}
PAIR_KEYS = ("task", "lr", "steps", "family", "level")
PAIR_ADDED = {
    "family": str,
    "level": float,
    "true_error": float,
    "fit": int,
    "nbytes": int,
    "gradient_cosine": float,
}
_LEAST_RUN_RESAMPLES = 100
_FAMILIES = {
    "finetuned": "Fine-tuned",
    "lora": "LoRA",
    "quantized": "Quantized",
    "pruned": "Pruned",
}


def with_families(table: pd.DataFrame) -> pd.DataFrame:
    """With all of today's columns. Earlier tables have one fit, and only fine-tuned pairs."""
    given = table.reindex(columns=list(PAIR_ADDED))
    numbers = given.drop(columns="family").astype(float).fillna({"level": 0, "fit": 0})
    family = given["family"].astype(object).replace("", None).fillna("finetuned")
    return table.assign(family=family, **numbers)


def fidelity_scores(table: pd.DataFrame) -> pd.DataFrame:
    """A row per method: each score per fit, averaged over fits and seeds, and its 95% interval."""
    rows = []
    for key, group in with_families(table).groupby(GROUP):
        seeds = [_Fits.of(pairs) for _, pairs in group.groupby("seed")]
        means = np.mean([fits.scores().mean(0) for fits in seeds], axis=0)
        row = dict(zip(GROUP, key, strict=True))
        row |= {"seeds": len(seeds), "pairs": sum(len(fits.true[0]) for fits in seeds)}
        row |= statistics.with_intervals(_AVERAGED, means, _interval(seeds, means))
        rows.append(
            row | {"fits": min(len(f.true) for f in seeds), "nbytes": group["nbytes"].mean()}
        )
    return pd.DataFrame(rows)


def scores_of_seed(rows: pd.DataFrame) -> dict[str, float]:
    """The `SCORES` of one method's rows of one seed: means over the fits."""
    return dict(zip(SCORES, _Fits.of(with_families(rows)).scores().mean(0).tolist(), strict=False))


@dataclass(frozen=True)
class _Fits:
    """One method's rows of one seed, as (fits, pairs) arrays."""

    true: Values
    estimate: Values
    cosine: Values
    runs: list[NDArray[np.intp]]
    """The pairs of each training run."""

    @classmethod
    def of(cls, rows: pd.DataFrame) -> Self:
        fits = [pairs for _, pairs in rows.sort_values(list(PAIR_KEYS)).groupby("fit")]
        # A table that has lost rows, which the notes say, is scored on its fullest fits.
        fits = [pairs for pairs in fits if len(pairs) == max(map(len, fits))]
        columns = ["true_fsd", "estimate", "gradient_cosine"]
        true, estimate, cosine = (
            np.stack([f[name].to_numpy(float) for f in fits]) for name in columns
        )
        return cls(
            true, estimate, cosine, [*fits[0].groupby(["task", "lr", "family"]).indices.values()]
        )

    def scores(self, pairs: NDArray[np.intp] | slice = slice(None)) -> Values:
        """(fits, scores); or (fits, sets, scores), for (sets, pairs) numbers of pairs."""
        true, estimate, cosine = (
            each[:, pairs] for each in (self.true, self.estimate, self.cosine)
        )
        *shape, count = true.shape
        scores = score(true.reshape(-1, count), estimate.reshape(-1, count)).reshape(*shape, -1)
        with np.errstate(invalid="ignore"):
            mean_cosine = np.nansum(cosine, -1) / np.isfinite(cosine).sum(-1)
        return np.concatenate([scores, mean_cosine[..., None]], axis=-1)

    def over_resampled_runs(self, count: int, generator: np.random.RandomState) -> Values:
        """(fits, count, scores). Pairs along one run are not independent, so they stay together."""
        scores = np.full((len(self.true), count, len(_AVERAGED)), np.nan)
        if len(self.runs) < 2:
            return scores
        by_length: dict[int, dict[int, NDArray[np.intp]]] = defaultdict(dict)
        for number, chosen in enumerate(
            generator.randint(len(self.runs), size=(count, len(self.runs)))
        ):
            pairs = np.concatenate([self.runs[run] for run in chosen])
            by_length[len(pairs)][number] = pairs
        for resamples in by_length.values():
            scores[:, list(resamples)] = self.scores(np.stack(list(resamples.values())))
        return scores

    def resampled(self, generator: np.random.RandomState) -> Values:
        """(resamples, scores): means over fits that are drawn anew, on runs that are drawn anew.

        Scoring is slow, so that with many fits each draw of the runs serves several resamples.
        """
        fits, total = len(self.true), statistics.RESAMPLES
        count = max(total // fits, _LEAST_RUN_RESAMPLES)
        scores = self.over_resampled_runs(count, generator)
        chosen = generator.randint(fits, size=(fits, total))
        return np.asarray(scores[chosen, np.arange(total) % count].mean(0))


def family_scores(table: pd.DataFrame) -> pd.DataFrame:
    """A row per method and family of pairs, with means over the seeds."""
    rows = []
    for key, group in with_families(table).groupby([*GROUP, "family"]):
        each = [scores_of_seed(pairs) for _, pairs in group.groupby("seed")]
        means = pd.DataFrame(each)[["factor", "ratio", "spearman"]].mean(skipna=False)
        rows.append(
            dict(zip([*GROUP, "family"], key, strict=True))
            | {
                "pairs": int((group["fit"] == 0).sum()),
                **means,
                "true_error": _relative_error(group),
            }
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


def _interval(seeds: list[_Fits], scores: Values) -> Values:
    """Percentile bootstrap: resample the seeds, which have an anchor each, then runs and fits."""
    generator = np.random.RandomState(0)
    by_seed = np.stack([fits.resampled(generator) for fits in seeds])
    bounds = np.full((2, len(_AVERAGED)), np.nan)
    for index, values in enumerate(statistics.over_resampled_seeds(by_seed, generator).T):
        if _AVERAGED[index] == "band_spearman" and not np.isnan(values).all():
            # A repeated pair agrees with itself, which lifts the correlation within a narrow band.
            values = (values - np.nanmedian(values) + scores[index]).clip(-1, 1)
        bounds[:, index] = statistics.percentile_bounds(values)
    return bounds


def fidelity_table(study: Study) -> TextTable:
    columns = {
        "Factor": ranged("factor", text.factor),
        "Estimate ÷ truth": ranged("ratio", text.factor),
        "Spearman": ranged("spearman", text.correlation),
        "Kendall": ranged("kendall", text.correlation),
        "Band Spearman": ranged("band_spearman", text.correlation),
    }
    if study.scores["fidelity"]["gradient_cosine"].notna().any():
        columns["Gradient cosine"] = ranged("gradient_cosine", text.correlation)
    if study.scores["fidelity"]["nbytes"].notna().any():
        columns["Extra bytes"] = plain("nbytes", text.nbytes)
    columns |= {name.capitalize(): plain(name, str) for name in ("pairs", "fits", "seeds")}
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
    draws_source_only = True
    paired = ("factor", "spearman", "kendall", "band_spearman", "gradient_cosine")
    raw_tables = (RawTable(name, PAIR, (*PAIR_KEYS, "fit"), added=PAIR_ADDED),)
    tables = (Output(name, fidelity_table, "Estimates against the true FSD, with 95% intervals"),)
    figures = (
        Output("figure-3a", figure_3a),
        Output("figure-3a-ratio", ratio_figure),
        Output("figure-3a-paper", one_panel_figure),
    )

    def score(self, study: Study) -> pd.DataFrame:
        return fidelity_scores(study.tables[self.name])

    def observed(self, rows: pd.DataFrame) -> dict[str, Observed]:
        fits = _Fits.of(with_families(rows))
        over_runs = fits.over_resampled_runs(2 * _LEAST_RUN_RESAMPLES, np.random.RandomState(0))
        scores, means = fits.scores(), over_runs.mean(0)
        # Earlier releases scored one fit, whether or not the estimator is random.
        is_known = rows["fit"].notna().all()
        return {
            name: Observed(scores[:, at], means[:, at] if is_known else None, len(fits.runs))
            for name in self.paired
            for at in [_AVERAGED.index(name)]
        }

    def true_error(self, study: Study) -> str:
        """The truth's relative standard error, for the page. Empty if the table lacks it."""
        share = _relative_error(with_families(study.tables[self.name]))
        return "" if math.isnan(share) else f"{share:.1%}"

    def subjects(self, chapter: Chapter) -> list[Study]:
        """A study with no leaderboard has only Figure 4's methods, which that section shows."""
        return [
            study
            for study in chapter.having(self.name)
            # The names settle most studies, without the scoring that a leaderboard takes.
            if set(study.tables[self.name]["name"]) - FIGURE_4.keys()
            or "leaderboard" in study.scores
        ]

    def compare(self, change: verdicts.Change) -> Iterator[verdicts.Verdict]:
        """By the first fit, which has the same random numbers in every release."""
        old, new = (with_families(rows).query("fit == 0") for rows in (change.old, change.new))
        change = replace(change, old=old, new=new)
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
