"""The three experiments side by side, a row per method."""

import numpy as np
import pandas as pd

from fsdbench.reports.folder.schema import REFERENCES
from fsdbench.reports.papers.published import FIGURE_4
from fsdbench.reports.studies import Study

_TAKEN = {
    "fidelity": {
        **{name: name for name in ("factor", "factor_low", "factor_high")},
        **{name: name for name in ("spearman", "kendall", "band_spearman")},
        "seeds": "fidelity_seeds",
    },
    "minimization": {
        "true_fsd": "penalty_fsd",
        "true_fsd_min": "penalty_fsd_min",
        "true_fsd_max": "penalty_fsd_max",
        "seeds_reached": "seeds_reached",
    },
    "cost": {name: name for name in ("nbytes", "anchor_nbytes", "fit_seconds", "gradient_seconds")},
}


def has_leaderboard(study: Study) -> bool:
    """Not where the only contest is the one of Figure 4, whose winner would be poor advice."""
    ranked = study.scores.keys() & _TAKEN.keys()
    if ranked == {"fidelity"} and "linearization" in study.scores:
        return not set(study.scores["fidelity"]["name"]) <= FIGURE_4.keys()
    return bool(ranked)


def leaderboard(study: Study) -> pd.DataFrame:
    """Ranked by calibration factor, then by score as a penalty, then by bytes. References last."""
    ranked = [scores for experiment, scores in study.scores.items() if experiment in _TAKEN]
    named = pd.concat([scores[["name", "estimator", "label"]] for scores in ranked])
    board = named.drop_duplicates("name").set_index("name")
    for experiment, columns in _TAKEN.items():
        scores = study.scores.get(experiment)
        for column, renamed in columns.items():
            board[renamed] = np.nan if scores is None else scores.set_index("name")[column]
    keeps = {piece["label"]: piece["keeps_examples"] for piece in study.pieces}
    board["keeps_examples"] = pd.Series(map(keeps.get, board["label"]), board.index, dtype=object)
    board["reference"] = board["estimator"].isin(REFERENCES)
    order = ["reference", "factor", "penalty_fsd", "nbytes", "name"]
    return board.reset_index().sort_values(order, ignore_index=True)
