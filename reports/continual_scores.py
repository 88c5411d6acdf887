"""Scoring continual learning over seeds, and the search for a method's strength."""

import math

import pandas as pd

from fsdbench.reports.folder.schema import CHOICE, GROUP
from fsdbench.reports.papers.published import published_epochs

SETTING = ["scenario", "network", "tasks", "epochs", *CHOICE]
"""Runs that differ in any of these are never averaged together, whatever their options say."""


def continual_scores(table: pd.DataFrame) -> pd.DataFrame:
    """A row per method and setting. Its scores are blank if any seed diverged."""
    keys, rows = [*GROUP, "method", *SETTING, "name"], []
    for key, runs in table.groupby(keys, dropna=False):
        row = dict(zip(keys, key, strict=True))
        finished = runs[~runs["diverged"]]
        scored = finished if len(finished) == len(runs) else finished[:0]
        row |= {
            "chosen_by": " and ".join(sorted(set(runs["chosen_by"]) - {""})),
            "at_edge": bool(runs["at_edge"].any()),
            "seeds": len(runs),
            "seeds_diverged": len(runs) - len(finished),
            **mean_and_deviation(scored[["accuracy", "backward_transfer"]]),
            "nbytes": scored["nbytes"].mean(),
            "finished_accuracy": finished["accuracy"].mean(),
            "published_epochs": published_epochs(row["estimator"], row["label"], row["dataset"]),
        }
        rows.append(row | {"shortened": row["epochs"] < row["published_epochs"]})
    return pd.DataFrame(rows)


def mean_and_deviation(seeds: pd.DataFrame) -> dict[str, float]:
    """Of each column: blank if any seed is. The deviation is the sample's, so one seed has none."""
    return {
        name: value
        for column, values in seeds.items()
        for name, value in (
            (f"{column}", values.mean(skipna=False)),
            (f"{column}_std", values.std(ddof=1, skipna=False)),
        )
    }


def whole_runs(matrix: pd.DataFrame) -> pd.DataFrame:
    """The accuracy matrices of the methods that learned every task, on every seed."""
    tasks = matrix["tasks"].fillna(matrix["learned"].max())
    last = (matrix["learned"] == tasks).groupby([matrix["name"], matrix["seed"]]).transform("sum")
    whole = (last == tasks) & ~matrix["any_diverged"]
    return matrix[whole.groupby(matrix["name"]).transform("all")]


def tuning_scores(table: pd.DataFrame) -> pd.DataFrame:
    """A row per search, with its best trial: the earliest of the most accurate."""
    keys, rows = [*GROUP, "seed", "name"], []
    for key, trials in table.groupby(keys):
        finished = trials[~trials["diverged"]].sort_values("trial")
        shown = ["trial", *CHOICE, "accuracy"]
        row = dict(zip(keys, key, strict=True))
        row |= {"trials": len(trials), "trials_diverged": len(trials) - len(finished)}
        if finished.empty:
            row |= dict.fromkeys(shown, math.nan) | {"penalty_distance": "", "at_edge": False}
        else:
            if not finished["screening"].all():  # Those trials are too short to compare.
                finished = finished[~finished["screening"]]
            best = finished.loc[finished["accuracy"].idxmax()]
            row |= best[shown].to_dict() | {"at_edge": _at_edge(best, trials)}
        rows.append(row)
    return pd.DataFrame(rows)


def _at_edge(best: pd.Series, trials: pd.DataFrame) -> bool:
    """A trial that diverged counts: it shows that the search went far enough."""
    alike = trials.groupby(["penalty_distance", "temperature"], dropna=False).ngroup()
    strengths = trials["strength"][alike == alike[best.name]]
    return best["strength"] in (strengths.min(), strengths.max()) and pd.notna(best["strength"])
