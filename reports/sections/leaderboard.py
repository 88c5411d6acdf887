"""Fidelity, minimization and cost side by side, and the advice that follows by fixed rules."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from fsdbench.reports.core.chapter import Chapter
from fsdbench.reports.core.section import Output, Section
from fsdbench.reports.folder.schema import STUDY
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.papers.published import FIGURE_4
from fsdbench.reports.render import text
from fsdbench.reports.render.methods import REFERENCES
from fsdbench.reports.render.tables import (
    Cell,
    Line,
    Printed,
    Styled,
    TextTable,
    method_table,
    plain,
)

# By section: the columns of its scores that the leaderboard takes, and their names there.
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
    "cost": {
        **{name: name for name in ("nbytes", "anchor_nbytes", "fit_seconds", "gradient_seconds")},
        "estimate_seconds": "estimate_seconds",
    },
}
_CONTESTS = ("of all", "with no stored example")
_ONE_SEED = " With one seed, a small lead may be luck."


def leaderboard(study: Study) -> pd.DataFrame:
    """Ranked by calibration factor, then by score as a penalty, then by bytes. References last."""
    ranked = [study.scores[name] for name in _TAKEN if name in study.scores]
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


def leaderboard_table(study: Study) -> TextTable:
    """Each time follows the scores of its own number of samples."""
    columns: dict[str, Cell] = {}
    if "cost" in study.scores:
        columns["Extra bytes"] = lambda row: text.nbytes(row["nbytes"] - row["anchor_nbytes"])
    if "fidelity" in study.scores:
        columns["Factor"] = plain("factor", text.factor)
        columns["Spearman"] = plain("spearman", text.correlation)
        columns["Band"] = plain("band_spearman", text.correlation)
        if study.scores["leaderboard"]["estimate_seconds"].notna().any():
            columns["Estimate"] = plain("estimate_seconds", text.seconds)
    if "minimization" in study.scores:
        columns["Penalty FSD"] = lambda row: (
            "missed"
            if math.isnan(row["penalty_fsd"]) and not math.isnan(row["seeds_reached"])
            else text.significant(row["penalty_fsd"])
        )
    if "cost" in study.scores and ("minimization" in study.scores or "Factor" not in columns):
        columns["Gradient"] = plain("gradient_seconds", text.seconds)
    return method_table(study.scores["leaderboard"], columns)


class Leaderboard(Section):
    name, position = "leaderboard", 10
    scores_name, unfolded = name, True
    tables = (
        Output(
            name,
            leaderboard_table,
            "Estimators against the true FSD. Factor: the typical ratio to the truth",
        ),
    )

    def rows(self, study: Study) -> list[pd.DataFrame]:
        return list(study.tables.values())

    def score(self, study: Study) -> pd.DataFrame | None:
        """None where the only contest is that of Figure 4, whose winner would be poor advice."""
        ranked = {name for name in _TAKEN if name in study.scores}
        is_figure_4 = ranked == {"fidelity"} and "linearization" in study.scores
        if not ranked or (is_figure_4 and set(study.scores["fidelity"]["name"]) <= FIGURE_4.keys()):
            return None
        board = leaderboard(study)
        return board.assign(**{name: getattr(study, name) for name in STUDY})[[*STUDY, *board]]

    def subjects(self, chapter: Chapter) -> list[Study]:
        return [study for study in chapter.studies if self.name in study.scores]

    def for_terminal(self, subject: Study) -> Iterator[Printed]:
        table = leaderboard_table(subject)
        yield replace(table, headings=[heading.replace(" ", "\n") for heading in table.headings])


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
    rivals, parametric = _contenders(board)
    answers: list[Advice] = []
    for choose, purpose in ((_best_measure, "To measure FSD"), (_best_penalty, "As a penalty")):
        overall = choose(purpose, rivals)
        without = choose(f"{purpose}, keeping no examples", parametric)
        if overall is not None:
            answers.append(overall)
            if without is not None and without.name != overall.name:
                answers.append(without)
    return answers


def overview_table(studies: Iterable[Study]) -> TextTable | None:
    """The winners on each data set, with their scores. None if no study has any."""
    lines, ranked = [], [study for study in studies if "leaderboard" in study.scores]
    for study in ranked:
        cells = [
            _winner(board, column, show)
            for column, show in (("factor", text.factor), ("penalty_fsd", text.significant))
            for board in _contenders(study.scores["leaderboard"])
        ]
        is_alone = sum(other.dataset == study.dataset for other in ranked) == 1
        if set(cells) != {text.BLANK}:
            lines.append(Line(study.dataset if is_alone else study.title, cells, False))
    headings = [f"{aim}\n{how}" for aim in ("To measure", "To penalize") for how in _CONTESTS]
    return TextTable(headings, lines, "Data") if lines else None


def _contenders(board: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """All rivals, and those that keep no examples."""
    rivals = board[~board["reference"]]
    return rivals, rivals[rivals["keeps_examples"].isin([False])]


def _winner(board: pd.DataFrame, column: str, show: Callable[[float], str]) -> str:
    scored = board[board[column] < math.inf]
    if scored.empty:
        return text.BLANK
    best = scored.sort_values(column, kind="stable").iloc[0]
    alone = " (no rival scored)" if len(scored) == 1 else ""
    return f"{best['name']}\n{show(best[column])}{alone}"


def _best_measure(question: str, board: pd.DataFrame) -> Advice | None:
    ranked = board[board["factor"] < math.inf].sort_values("factor", kind="stable")
    if ranked.empty:
        return None
    best, rest = ranked.iloc[0], ranked.iloc[1:]
    reason = f"Typically within a factor of {text.factor(best['factor'])} of the true FSD."
    if best["fidelity_seeds"] == 1:
        reason += _ONE_SEED
    close = rest[rest["factor_low"] <= best["factor_high"]]
    price = _price(best, "estimate_seconds", "an estimate")
    return Advice(question, best["name"], reason, price, list(close["name"]))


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
    price = _price(best, "gradient_seconds", "a gradient as a penalty")
    return Advice(question, best["name"], reason, price, list(close["name"]))


def _price(row: pd.Series, column: str, work: str) -> str:
    if math.isnan(row["nbytes"]):
        return "Run the cost experiment for its memory and time."
    call = "" if math.isnan(row.get(column, math.nan)) else f"{text.seconds(row[column])} {work}, "
    return (
        f"{text.nbytes(row['nbytes'] - row['anchor_nbytes'])} beyond the anchor, {call}"
        f"{text.seconds(row['fit_seconds'])} to fit."
    )


class Recommendation(Section):
    name, position = "advice", -10

    def subjects(self, chapter: Chapter) -> list[Study]:
        return chapter.studies

    def answers(self, study: Study) -> list[Advice]:
        return advise(study.scores["leaderboard"]) if "leaderboard" in study.scores else []

    def for_terminal(self, subject: Study) -> Iterator[Printed]:
        for advice in self.answers(subject):
            close = f" Not clearly ahead of {', '.join(advice.close)}." if advice.close else ""
            yield Styled(f"{advice.question}: {advice.name}", "bold")
            yield f"  {advice.reason}{close}"
