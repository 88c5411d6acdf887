"""Which estimator to use, worked out from a leaderboard by fixed rules."""

import math
from dataclasses import dataclass

import pandas as pd

from fsdbench.reports.render import text

_ONE_SEED = " With one seed, a small lead may be luck."


@dataclass(frozen=True)
class Advice:
    question: str
    name: str
    reason: str
    price: str
    close: list[str]
    """Rivals that the measurements do not clearly separate from the winner."""


def advise(board: pd.DataFrame) -> list[Advice]:
    """The best measure and the best penalty: of all, and of those that keep no examples."""
    rivals = board[~board["reference"]]
    parametric = rivals[rivals["keeps_examples"].isin([False])]
    answers: list[Advice] = []
    for choose, purpose in ((_best_measure, "To measure FSD"), (_best_penalty, "As a penalty")):
        overall = choose(purpose, rivals)
        without = choose(f"{purpose}, keeping no examples", parametric)
        if overall is not None:
            answers.append(overall)
            if without is not None and without.name != overall.name:
                answers.append(without)
    return answers


def _best_measure(question: str, board: pd.DataFrame) -> Advice | None:
    ranked = board[board["factor"] < math.inf].sort_values("factor", kind="stable")
    if ranked.empty:
        return None
    best, rest = ranked.iloc[0], ranked.iloc[1:]
    reason = f"Typically within a factor of {text.factor(best['factor'])} of the true FSD."
    if best["fidelity_seeds"] == 1:
        reason += _ONE_SEED
    close = rest[rest["factor_low"] <= best["factor_high"]]
    return Advice(question, best["name"], reason, _price(best), list(close["name"]))


def _best_penalty(question: str, board: pd.DataFrame) -> Advice | None:
    ranked = board.dropna(subset="penalty_fsd").sort_values("penalty_fsd", kind="stable")
    if ranked.empty:
        return None
    best, rest = ranked.iloc[0], ranked.iloc[1:]
    reason = (
        f"Holds the true FSD to {text.significant(best['penalty_fsd'])} while task 2 is learned."
    )
    if best["seeds_reached"] == 1:
        reason += _ONE_SEED
    close = rest[rest["penalty_fsd_min"] <= best["penalty_fsd_max"]]
    return Advice(question, best["name"], reason, _price(best), list(close["name"]))


def _price(row: pd.Series) -> str:
    if math.isnan(row["nbytes"]):
        return "Run the cost experiment for its memory and time."
    return (
        f"{text.nbytes(row['nbytes'] - row['anchor_nbytes'])} beside the anchor, "
        f"{text.seconds(row['gradient_seconds'])} a gradient as a penalty, "
        f"{text.seconds(row['fit_seconds'])} to fit."
    )
