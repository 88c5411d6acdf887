"""Figure 6: how soon a ranking by self-influence finds the corrupted labels."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from fsdbench.reports.core.section import Output, Section
from fsdbench.reports.core.statistics import Values
from fsdbench.reports.folder.schema import GROUP, RawTable
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.papers.published import titled
from fsdbench.reports.render import text
from fsdbench.reports.render.methods import CONTROLS, DASHES, in_order, influence_rank, look
from fsdbench.reports.render.tables import Line, Printed, ScoreRow, TextTable
from fsdbench.reports.render.theme import display_name, stamp, two_panels, wrapped
from fsdbench.reports.sections.influence.self_influence import (
    SCORES,
    InfluenceChapter,
    agreement,
    pairs_of,
)

_RANKS = {
    "method": str,
    "examples": int,
    "chains": int,
    "steps": int,
    "diverged": bool,
    "point": int,
    "rank": int,
}
_CHECKS = {"point": int, "corrupted": bool, "first_order": float, "full": float}


def mislabel_scores(table: pd.DataFrame, checks: pd.DataFrame | None) -> pd.DataFrame:
    """A row per method. Its scores are blank if any seed diverged."""
    keys, rows = [*GROUP, "method", "name"], []
    for key, group in table.groupby(keys):
        row = dict(zip(keys, key, strict=True))
        seeds = pd.DataFrame([_found(ranks) for _, ranks in group.groupby("seed")])
        row |= {"seeds": len(seeds), "diverged": bool(group["diverged"].any())}
        row |= seeds.mean(skipna=False).to_dict() | {"area_std": seeds["area"].std(skipna=False)}
        row |= {name: group[name].max() for name in ("examples", "chains", "steps")}
        sampled = None if checks is None else checks[checks["name"] == row["name"]]
        pairs = np.empty((2, 0)) if sampled is None else pairs_of(sampled, "full", "first_order")
        checked = dict(zip(SCORES, agreement(*pairs[:, None])[0], strict=True))
        row |= {
            "checks": pairs.shape[1],
            "checks_diverged": 0 if sampled is None else len(sampled) - pairs.shape[1],
        }
        rows.append(row | {f"check_{name}": checked[name] for name in ("spearman", "factor")})
    return pd.DataFrame(rows)


def found_curve(rows: pd.DataFrame, inspected: Values) -> Values:
    """The share of the corrupted labels within each share of the ranking, over all seeds."""
    places = np.sort(rows["rank"] / rows["examples"])
    return np.asarray(np.searchsorted(places, inspected + 1e-12) / len(places), np.float64)


def _found(rows: pd.DataFrame) -> dict[str, float]:
    """The area is that under `found_curve`, with a straight rise across each example."""
    if rows["diverged"].any():
        return dict.fromkeys(("area", "best_area", "found_in_10", "found_in_20"), math.nan)
    examples = rows["examples"].iloc[0]
    tenth, fifth = found_curve(rows, np.array([0.1, 0.2]))
    return {
        "area": 1 - (rows["rank"].mean() - 0.5) / examples,
        "best_area": 1 - len(rows) / (2 * examples),
        "found_in_10": 100 * tenth,
        "found_in_20": 100 * fifth,
    }


def mislabel_table(study: Study) -> TextTable:
    def cells(row: ScoreRow) -> list[str]:
        spread = "" if math.isnan(row["area_std"]) else f" ± {row['area_std']:.3f}"
        area = "diverged" if row["diverged"] else f"{row['area']:.3f}{spread}"
        found = (text.percent(row[f"found_in_{share}"]) for share in (10, 20))
        return [area, *found, _check(row), str(row["seeds"])]

    lines = [
        Line(row["name"], cells(row), row["estimator"] in CONTROLS)
        for row in in_order(study.scores["mislabels"], influence_rank).to_dict("records")
    ]
    headings = ["Area", "Found in 10%", "Found in 20%", "Check\nSpearman / factor", "Seeds"]
    return TextTable(headings, lines, "Method")


def _check(row: ScoreRow) -> str:
    if not row["checks"] + row["checks_diverged"]:
        return text.BLANK
    diverged = f", {row['checks_diverged']} more diverged" if row["checks_diverged"] else ""
    scores = f"{text.correlation(row['check_spearman'])} / {text.factor(row['check_factor'])}"
    return f"{scores}\n{row['checks']} examples{diverged}"


def figure_6(study: Study) -> Figure:
    """The share of the corrupted labels found, against the share of the examples inspected."""
    table, scores = study.tables["mislabels"], in_order(study.scores["mislabels"], influence_rank)
    figure, (whole, start) = two_panels(3.1, sharey=True)
    inspected = np.linspace(0, 1, 501)
    for method in scores.to_dict("records"):
        area = "diverged" if method["diverged"] else f"{method['area']:.3f}"
        rows = table[table["name"] == method["name"]]
        found = inspected * np.nan if method["diverged"] else found_curve(rows, inspected)
        estimator = method["estimator"]
        line: dict[str, Any] = {"color": look(estimator).color, "ls": DASHES.get(estimator, "-")}
        whole.plot(
            inspected, found, lw=1, label=f"{display_name(method['name'], 32)}: {area}", **line
        )
        start.plot(inspected, found, lw=1, **line)
    whole.set(xlim=(0, 1), ylim=(0, 1.01), ylabel="Share of the corrupted labels found")
    whole.set_xlabel("Share of the examples inspected")
    start.set(xlim=(0, 0.25), xlabel="The same, for the first quarter")
    whole.legend(loc="lower right", title="Area under the curve", frameon=False, fontsize="small")
    figure.supxlabel(wrapped(figure, _how_ranked(scores)), fontsize=6.5, color="0.25")
    stamp(figure, study, table)
    return figure


def _how_ranked(scores: pd.DataFrame) -> str:
    def listed(column: str) -> str:
        return " or ".join(f"{value:,.0f}" for value in sorted(set(scores[column].dropna())))

    ranked = f"All {listed('examples')} examples are ranked."
    if scores["chains"].isna().all():
        return ranked
    return (
        f"{ranked} Self-influence is the first-order limit of {listed('steps')} steps on the PBRF "
        f"objective, from {listed('chains')} random chains."
    )


class Mislabels(Section):
    name, chapter, position = "mislabels", InfluenceChapter, 220
    raw_tables = (
        RawTable(name, _RANKS, ["rank"], ("chains", "steps"), blank_if_diverged=("point", "rank")),
        RawTable("mislabel_checks", _CHECKS, ["point"], optional=["full"]),
    )
    tables = (Output("figure-6", mislabel_table, "Finding corrupted labels"),)
    figures = (Output("figure-6", figure_6),)

    def score(self, study: Study) -> pd.DataFrame:
        return mislabel_scores(study.tables[self.name], study.tables.get("mislabel_checks"))

    def heading(self, study: Study) -> str:
        return f"Finding corrupted labels in {titled(study.dataset)}"

    def for_terminal(self, subject: Study) -> Iterable[Printed]:
        return f"{self.heading(subject)}:", mislabel_table(subject)
