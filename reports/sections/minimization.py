"""Scoring a penalty: the lowest true FSD at which task 2 reaches the target accuracy."""

import numpy as np
import pandas as pd

from fsdbench.reports.folder.schema import GROUP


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
