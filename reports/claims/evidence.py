"""The scores that claims are judged by, seed by seed, from the real benchmarks only."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import NamedTuple

import pandas as pd

from fsdbench.reports.folder.studies import Study
from fsdbench.reports.papers.published import AUTHORS, CIFAR, is_subset, official_name
from fsdbench.reports.render import text
from fsdbench.reports.sections.continual.toy import toy_scores
from fsdbench.reports.sections.fidelity import scores_of_seed
from fsdbench.reports.sections.influence.mislabels import mislabel_scores
from fsdbench.reports.sections.influence.self_influence import influence_scores
from fsdbench.reports.sections.minimization import minimization_scores

PROFILES = ("paper", "standard")
"""The profiles that count as evidence, the fuller one first."""

AUTHORS_SETTINGS = {
    "permuted-mnist": {
        "s-fsvi": "s-fsvi[batch_size=128,decay=none,lr=0.0005,strength=1.0]",
        "fromp": "fromp[batch_size=128,decay=none,lr=0.001,strength=1.0]",
        "vcl-coreset": "vcl-coreset[strength=1.0]",
    }
}
"""Labels that earlier releases gave to the authors' settings."""


@dataclass(frozen=True)
class Metric:
    """A score that claims are judged by, and how to compare its values."""

    title: str
    table: str
    of_seed: Callable[[pd.DataFrame], float]
    """From one method's rows of one seed. NaN if it diverged or missed its target."""
    show: Callable[[float], str]
    noise: float
    """The least lead that counts where seeds are few. For a cost, a ratio."""
    is_cost: bool = False
    """Lower is better, and values are compared by their ratio."""
    mean: Callable[[Sequence[float]], float] = fmean
    """The mean over seeds, as the tables take it."""
    pool: Callable[[Sequence[float]], float] = fmean
    """Makes one value of those of several data sets."""
    distance: str | None = None
    needs_authors: bool = False
    """A method fails a claim by it only if it was run with its authors' protocol."""
    needs_a_finish: bool = False
    """A run that diverged says nothing of it, and so counts as not run."""

    def merit(self, value: float) -> float:
        """Higher is better, and differences can be compared."""
        if math.isnan(value):
            return -math.inf
        if not self.is_cost:
            return value
        return -math.log(value) if value > 0 else math.inf


class SeedValues(NamedTuple):
    """One method's value of a metric on each seed."""

    by_seed: dict[int, float]
    shortened: bool = False
    authors_settings: bool = False


def find_study(
    studies: Sequence[Study], metric: Metric, benchmark: str, labels: Sequence[str]
) -> Study | None:
    """The run with the most of these methods, then the fullest. Split CIFAR may be a subset."""

    def rank(study: Study) -> tuple[int, bool, int, str]:
        lacking = sum(not len(_rows(study, metric, label)) for label in labels)
        return lacking, is_subset(study.dataset), PROFILES.index(study.profile), study.dataset

    fitting = [
        study
        for study in studies
        if study.profile in PROFILES
        and metric.table in study.tables
        and metric.distance in (None, study.distance)
        and benchmark == (CIFAR if is_subset(study.dataset) else official_name(study.dataset))
    ]
    return min(fitting, key=rank, default=None)


def _rows(study: Study, metric: Metric, label: str, is_rival: bool = False) -> pd.DataFrame:
    """The authors' protocol speaks for a method. A rival's search that also tried it does too."""
    table = study.tables[metric.table]
    headline = table[(table["label"] == label) & table["headline"]]
    if is_rival and "rate_searched" in table and headline["rate_searched"].any():
        return headline
    labels = label + AUTHORS, AUTHORS_SETTINGS.get(study.dataset, {}).get(label)
    found = (table[table["label"] == theirs] for theirs in labels)
    return next((rows for rows in found if len(rows)), headline)


def seed_values(
    studies: Sequence[Study], metric: Metric, label: str, is_rival: bool = False
) -> SeedValues | None:
    """Pooled over the studies. None unless each has that method, with one setting."""
    each, shortened, is_theirs = [], False, False
    for study in studies:
        rows = _rows(study, metric, label, is_rival)
        if rows["name"].nunique() != 1:
            return None
        is_theirs |= bool((rows["label"] != label).any())
        each.append({seed: float(metric.of_seed(part)) for seed, part in rows.groupby("seed")})
        if metric.table == "continual" and not metric.is_cost:
            scores = study.scores["continual"]
            shortened |= bool(scores["shortened"][scores["label"].isin(rows["label"])].any())
    seeds = sorted(set.intersection(*map(set, each)))
    by_seed = {seed: _pooled(metric, [part[seed] for part in each]) for seed in seeds}
    if metric.needs_a_finish and any(map(math.isnan, by_seed.values())):
        return None
    return SeedValues(by_seed, shortened, is_theirs) if by_seed else None


def _pooled(metric: Metric, values: list[float]) -> float:
    return math.nan if any(map(math.isnan, values)) else metric.pool(values)


def _column(
    name: str, scores: Callable[[pd.DataFrame], pd.DataFrame] = lambda rows: rows
) -> Callable[[pd.DataFrame], float]:
    return lambda rows: float(scores(rows)[name].iloc[0])


def _fidelity(name: str) -> Callable[[pd.DataFrame], float]:
    return lambda rows: scores_of_seed(rows)[name]


def _influence(name: str) -> Callable[[pd.DataFrame], float]:
    of_finished = _column(name, lambda rows: influence_scores(rows, intervals=False))
    return lambda rows: math.nan if rows["diverged"].any() else of_finished(rows)


def _last_datapoints(matrix: pd.DataFrame) -> float:
    return float(matrix["datapoints"][matrix["learned"] == matrix["tasks"]].max())


def _geometric_mean(values: Sequence[float]) -> float:
    return float(math.prod(values) ** (1 / len(values)))


_two, _three = "{:z.2f}".format, "{:.3f}".format
_Learned = partial(Metric, distance="tuned")
_Stored = partial(_Learned, noise=1, is_cost=True, needs_a_finish=True)

FACTOR = Metric(
    "factor", "fidelity", _fidelity("factor"), text.factor, 1.1, True, distance="euclidean"
)
RANKING = Metric("Spearman", "fidelity", _fidelity("spearman"), _three, 0.05, distance="euclidean")
PENALTY_FSD = Metric(
    "true FSD under the penalty",
    "minimization",
    _column("true_fsd", minimization_scores),
    text.significant,
    noise=3,
    is_cost=True,
    mean=_geometric_mean,
    distance="euclidean",
)
ACCURACY = _Learned("accuracy", "continual", _column("accuracy"), _two, 0.5, needs_authors=True)
TRANSFER = _Learned(
    "backward transfer", "continual", _column("backward_transfer"), _two, 0.5, needs_authors=True
)
BYTES = _Stored("stored bytes", "continual", _column("nbytes"), text.nbytes)
DATAPOINTS = _Stored("datapoints", "continual_matrix", _last_datapoints, "{:,.0f}".format)
TOY_ERROR = _Learned(
    "error on task 1",
    "toy",
    _column("task1_error", toy_scores),
    text.significant,
    1.5,
    is_cost=True,
)
PEARSON = Metric("mean Pearson", "influence", _influence("pearson"), _three, 0.01)
SPEARMAN = Metric("mean Spearman", "influence", _influence("spearman"), _three, 0.01)
MIN_PEARSON = Metric("least Pearson", "influence", _influence("pearson"), _three, 0.01, pool=min)
AREA = Metric(
    "area", "mislabels", _column("area", lambda rows: mislabel_scores(rows, None)), _three, 0.01
)
