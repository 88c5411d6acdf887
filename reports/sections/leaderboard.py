"""Fidelity, minimization and cost side by side, and the advice that follows by fixed rules."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from fsdbench.reports.core.chapter import Chapter
from fsdbench.reports.core.paired import BETTER, ONE_ANCHOR, Pairing
from fsdbench.reports.core.section import Output, Section
from fsdbench.reports.folder.origins import on_other_networks
from fsdbench.reports.folder.schema import STUDY
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.papers.published import FIGURE_4
from fsdbench.reports.render import text
from fsdbench.reports.render.methods import REFERENCES
from fsdbench.reports.render.tables import (
    Cell,
    Line,
    Printed,
    ScoreRow,
    Styled,
    TextTable,
    method_table,
    plain,
)
from fsdbench.reports.sections.fidelity import Fidelity
from fsdbench.reports.sections.minimization import Minimization

# By section: the columns of its scores that the leaderboard takes, and their names there.
_TAKEN = {
    "fidelity": {
        **{name: name for name in ("factor", "factor_low", "factor_high")},
        **{name: name for name in ("spearman", "kendall", "band_spearman", "gradient_cosine")},
        "nbytes": "extra_nbytes",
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
_EQUAL_BYTES = 1.15
"""Sizes within this ratio count as equal."""


def leaderboard(study: Study) -> pd.DataFrame:
    """Ranked by calibration factor, then by score as a penalty, then by bytes. References last."""
    ranked = [study.scores[name] for name in _TAKEN if name in study.scores]
    named = pd.concat([scores[["name", "estimator", "label"]] for scores in ranked])
    board = named.drop_duplicates("name").set_index("name")
    for experiment, columns in _TAKEN.items():
        scores = study.scores.get(experiment)
        for column, renamed in columns.items():
            board[renamed] = np.nan if scores is None else scores.set_index("name")[column]
    board["extra_nbytes"] = board["extra_nbytes"].fillna(board["nbytes"] - board["anchor_nbytes"])
    others = on_other_networks(study)
    board["other_networks"] = [
        ", ".join(table for table in _TAKEN if name in others.get(table, ()))
        for name in board.index
    ]
    keeps = {piece["label"]: piece["keeps_examples"] for piece in study.pieces}
    board["keeps_examples"] = pd.Series(map(keeps.get, board["label"]), board.index, dtype=object)
    board["reference"] = board["estimator"].isin(REFERENCES)
    order = ["reference", "factor", "penalty_fsd", "nbytes", "name"]
    return board.reset_index().sort_values(order, ignore_index=True)


def leaderboard_table(study: Study) -> TextTable:
    """Each time follows the scores of its own number of samples."""
    columns: dict[str, Cell] = {}
    if study.scores["leaderboard"]["extra_nbytes"].notna().any():
        columns["Extra bytes"] = plain("extra_nbytes", text.nbytes)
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
    if (study.scores["leaderboard"]["other_networks"] != "").any():
        columns["Other networks"] = _elsewhere
    return method_table(study.scores["leaderboard"], columns)


def _elsewhere(row: ScoreRow) -> str:
    """Which of a row's cells were measured on other networks."""
    words = {"fidelity": "factor", "minimization": "penalty", "cost": "cost"}
    return ", ".join(word for table, word in words.items() if table in row["other_networks"])


def equal_bytes_table(study: Study) -> TextTable | None:
    """A column for each size at which rivals meet, from the leaderboard and the frontier."""
    parts = [study.scores["leaderboard"]]
    if "frontier" in study.scores:
        parts.append(study.scores["frontier"].rename(columns={"state_nbytes": "extra_nbytes"}))
    points = pd.concat(parts).groupby("name", as_index=False).first()
    is_rival = ~points["estimator"].isin(REFERENCES) & (points["extra_nbytes"] > 0)
    points = points[is_rival & points["factor"].notna()].sort_values(["extra_nbytes", "factor"])
    columns = {}
    while len(points):
        is_near = points["extra_nbytes"] <= _EQUAL_BYTES * points["extra_nbytes"].iloc[0]
        near = points[is_near]
        if near["estimator"].nunique() < 2:
            points = points[1:]
            continue
        near = near.sort_values("factor").drop_duplicates("estimator").set_index("estimator")
        if (near["name"] != near.index).any():  # Of defaults, the leaderboard says it all.
            columns[text.nbytes(near["extra_nbytes"].median())] = near
        points = points[~is_near]
    if not columns:
        return None
    others = {name for names in on_other_networks(study).values() for name in names}

    def cell(near: pd.DataFrame, estimator: str) -> str:
        if estimator not in near.index:
            return ""
        row = near.loc[estimator]
        penalty = (
            "" if pd.isna(row["penalty_fsd"]) else f" / {text.significant(row['penalty_fsd'])}"
        )
        return f"{text.factor(row['factor'])}{penalty}{' *' if row['name'] in others else ''}"

    best = pd.concat(columns.values())["factor"].sort_values().index.unique()
    lines = [Line(name, [cell(near, name) for near in columns.values()], False) for name in best]
    is_marked = any(cell.endswith("*") for line in lines for cell in line.cells)
    footnotes = ["* Measured on other networks, at least in part."] if is_marked else []
    return TextTable(list(columns), lines, "At equal bytes", footnotes)


class Leaderboard(Section):
    name, position = "leaderboard", 10
    scores_name, unfolded = name, True
    tables = (
        Output(
            name,
            leaderboard_table,
            "Estimators against the true FSD. Factor: the typical ratio to the truth",
        ),
        Output(
            "equal-bytes",
            equal_bytes_table,
            "Factor / penalty FSD, for rivals whose extra bytes are within 15% of each other",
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
        if (equal := equal_bytes_table(subject)) is not None:
            yield from (replace(equal, corner="Factor / penalty FSD\nat equal bytes"), "")
        table = leaderboard_table(subject)
        yield replace(table, headings=[heading.replace(" ", "\n") for heading in table.headings])


@dataclass(frozen=True)
class Advice:
    question: str
    name: str
    reason: str
    price: str
    close: list[str]
    """Rivals that the paired test does not call it better than."""


def advise(study: Study) -> list[Advice]:
    """The best measure and the best penalty: of all, and of those that keep no examples."""
    rivals, parametric = _contenders(study.scores["leaderboard"])
    answers: list[Advice] = []
    for choose, purpose in ((_best_measure, "To measure FSD"), (_best_penalty, "As a penalty")):
        if (overall := choose(purpose, study, rivals)) is not None:
            answers.append(overall)
            if overall.name not in set(parametric["name"]) and (
                without := choose(f"{purpose}, keeping no examples", study, parametric)
            ):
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


def _best_measure(question: str, study: Study, board: pd.DataFrame) -> Advice | None:
    ranked = board[board["factor"] < math.inf].sort_values("factor", kind="stable")
    if ranked.empty:
        return None
    best = ranked.iloc[0]
    reason = f"Typically within a factor of {text.factor(best['factor'])} of the true FSD."
    doubt, close = _doubts(study, Fidelity(), "factor", list(ranked["name"]))
    price = _price(best, "estimate_seconds", "an estimate")
    return Advice(question, best["name"], f"{reason} {doubt}".strip(), price, close)


def _best_penalty(question: str, study: Study, board: pd.DataFrame) -> Advice | None:
    ranked = board.dropna(subset="penalty_fsd").sort_values("penalty_fsd", kind="stable")
    if ranked.empty:
        return None
    best = ranked.iloc[0]
    reason = (
        f"Holds the true FSD to {text.significant(best['penalty_fsd'])} while task 2 is learned."
    )
    doubt, close = _doubts(study, Minimization(), "penalty_fsd", list(ranked["name"]))
    price = _price(best, "gradient_seconds", "a gradient as a penalty")
    return Advice(question, best["name"], f"{reason} {doubt}".strip(), price, close)


def _doubts(study: Study, section: Section, score: str, ranked: list[str]) -> tuple[str, list[str]]:
    """What limits the paired tests of the first method, and the rivals that it did not beat."""
    best, *rivals = ranked
    pairing = Pairing(study, section)
    paired = {
        rival: row for rival in rivals for row in pairing.rows(best, rival) if row["score"] == score
    }
    tested = {rival: row for rival, row in paired.items() if not math.isnan(row["low"])}
    doubts = []
    if len(tested) < len(paired):
        doubts.append("On one fit of one seed, its lead may be luck.")
    elif {row["seeds"] for row in tested.values()} == {1}:
        doubts.append(ONE_ANCHOR)
    if unpaired := [rival for rival in rivals if rival not in paired]:
        doubts.append(f"It has not met {', '.join(unpaired)} on the same networks.")
    return " ".join(doubts), [rival for rival, row in tested.items() if row["verdict"] != BETTER]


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

    def __init__(self) -> None:
        self._answers: dict[str, list[Advice]] = {}

    def answers(self, study: Study) -> list[Advice]:
        """The page and the terminal both ask, and the tests take a while."""
        if study.slug not in self._answers:
            self._answers[study.slug] = advise(study) if "leaderboard" in study.scores else []
        return self._answers[study.slug]

    def for_terminal(self, subject: Study) -> Iterator[Printed]:
        for advice in self.answers(subject):
            close = f" Not clearly ahead of {', '.join(advice.close)}." if advice.close else ""
            yield Styled(f"{advice.question}: {advice.name}", "bold")
            yield f"  {advice.reason}{close}"
