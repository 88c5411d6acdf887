"""Whether one method beats another on identical networks: the paired test of the manual.

With several seeds, it is the paired t-test over seeds. With one, it speaks of that seed's anchor
alone, and allows for the luck of the fits and of the training runs.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from difflib import get_close_matches
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit  # Student's quantiles. `scipy.stats` takes a second to import.

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.basics.options import parse_spec
from fsdbench.reports.core.section import Observed, Section, all_sections
from fsdbench.reports.folder.origins import Origin, origins
from fsdbench.reports.folder.schema import STUDY, is_mixed_code
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.render import text
from fsdbench.reports.render.tables import Line, Printed, Styled, TextTable

LEVEL = 0.05
"""How often a score of two equal methods may get a verdict."""

BETTER, WORSE, NOT_SETTLED = "better", "worse", "not settled"
ONE_ANCHOR = "With one seed, a verdict holds for that anchor alone."

_ERRORS = ("factor", "penalty_fsd", "merged_loss", "merged_fsd", "repaired_loss", "repaired_fsd")
"""For these, lower is better, and they vary by ratios: so their logarithms are tested."""
_ROUNDING = 1e-6
_WORST = 1e30


def versus(studies: Iterable[Study], a: str, b: str) -> pd.DataFrame:
    """A row for each score that both have on identical networks, in the first study that has any.

    Args:
        studies: A result folder's, in the page's order. Those with runs of its own come first.
        a: A method's label or name. The verdicts are on it.
        b: Its rival's.
    """
    if _parts(a) == _parts(b):
        raise FsdError(f"{a} cannot be tested against itself. Name a rival.")
    studies = sorted(studies, key=lambda study: all(p.get("published") for p in study.pieces))
    for study in studies:
        if len(found := paired_scores(study, a, b)):
            return found
    raise FsdError(_why_unpaired(studies, a, b))


def paired_scores(study: Study, a: str, b: str) -> pd.DataFrame:
    """`versus` within one study. It may have no rows."""
    rows = [row for section in _sections(study) for row in Pairing(study, section).rows(a, b)]
    columns = ["score", "difference", "low", "high", "verdict", "a", "b", "seeds"]
    where = {column: getattr(study, column) for column in STUDY}
    return pd.DataFrame(rows, columns=columns).assign(**where)


class Pairing:
    """The paired tests of one section's scores. A method is scored once for all its rivals."""

    def __init__(self, study: Study, section: Section) -> None:
        self._section, self._rows = section, study.tables[section.source]
        self._origins = origins(study, section.source)
        self._observed = cache(self._observe)

    def rows(self, a: str, b: str) -> Iterator[dict[str, Any]]:
        """For each score that both have, on the seeds where they met the same networks."""
        names = [_name_in(self._rows, method) for method in (a, b)]
        first, second = map(self._finished, names)
        seeds = [s for s in sorted(first) if s in second and first[s].shares_networks(second[s])]
        if not seeds:
            return
        for score in self._section.paired:
            sides = ([self._observed(name, seed)[score] for seed in seeds] for name in names)
            row = paired_test(score, *sides)
            if not (math.isnan(row["a"]) or math.isnan(row["b"])):
                yield {"score": score, **row, "verdict": _verdict(score, row)}

    def _finished(self, method: str | None) -> dict[int, Origin]:
        """By seed. None count if they are from several versions of the code."""
        found = {
            seed: origin
            for (name, seed), origin in self._origins.items()
            if name == method and origin.piece["status"] == "done"
        }
        return {} if is_mixed_code({one.piece["source"] for one in found.values()}) else found

    def _observe(self, name: str | None, seed: int) -> dict[str, Observed]:
        rows = self._rows
        return self._section.observed(rows[(rows["name"] == name) & (rows["seed"] == seed)])


def paired_test(score: str, a: Sequence[Observed], b: Sequence[Observed]) -> dict[str, float]:
    """The two scores as the tables have them, their difference, and its interval.

    `a` and `b` have an entry for each seed. The interval is NaN if the spread is not known.
    """
    is_error = score in _ERRORS

    def tested(values: np.ndarray) -> np.ndarray:
        return np.log(np.clip(values, 1 / _WORST, _WORST)) if is_error else values

    with np.errstate(all="ignore"):
        by_seed = np.array([[one.fits.mean() for one in side] for side in (a, b)])
        first, second = by_seed.mean(1).tolist()
        if score == "penalty_fsd":
            first, second = np.exp(np.log(by_seed).mean(1)).tolist()
        differences = tested(by_seed[0]) - tested(by_seed[1])
        if (count := len(differences)) > 1:
            reach = _reach([(differences.var(ddof=1) / count, count - 1)])
        elif a[0].over_runs is None or b[0].over_runs is None:
            reach = math.nan
        else:
            over_runs = tested(a[0].over_runs) - tested(b[0].over_runs)
            runs = a[0].runs
            fits = [np.minimum(one.fits, _WORST) for one in (a[0], b[0])]
            reach = _reach_within_a_seed(
                # The spread of a mean's logarithm is that of the mean, as a share of it.
                [values / values.mean() if is_error else values for values in fits],
                (
                    pd.Series(over_runs).var(ddof=0) * runs / (runs - 1) if runs > 1 else math.nan,
                    runs - 1,
                ),
            )
        ends = differences.mean() + np.array([-reach, reach])
        if is_error:  # From a ratio to a difference, with the lower score held as it is.
            ends = np.sign(ends) * min(first, second) * np.expm1(np.abs(ends))
    low, high = ends.tolist()
    found = {"difference": first - second, "low": low, "high": high}
    return found | {"a": first, "b": second, "seeds": count}


def _reach_within_a_seed(fits: list[np.ndarray], of_runs: tuple[float, int]) -> float:
    """By Welch's test or Student's, whichever is wider, with the runs' variance added.

    Scores are skewed, so a few lucky fits also lie close together. That would mislead Welch's.
    """
    random = [values for values in fits if len(values) > 1]
    welch = [(values.var(ddof=1) / len(values), len(values) - 1) for values in random]
    freedom = sum(len(values) - 1 for values in random)
    pooled = sum(len(values) * values.var() for values in random) / max(freedom, 1)
    student = [(pooled * sum(1 / len(values) for values in random), freedom)] if random else []
    return max(_reach([*welch, of_runs]), _reach([*student, of_runs]))


def _reach(parts: Sequence[tuple[float, int]]) -> float:
    """Half the interval, from variances and their degrees of freedom (Satterthwaite)."""
    total = sum(variance for variance, _ in parts)
    if not total > 0:
        return float(total)
    freedom = 1 / sum((variance / total) ** 2 / degrees for variance, degrees in parts)
    return float(stdtrit(freedom, 1 - LEVEL / 2) * math.sqrt(total))


def _verdict(score: str, row: dict[str, float]) -> str:
    rounding = _ROUNDING * min(abs(row["a"]), abs(row["b"]))
    if not (row["low"] > rounding or row["high"] < -rounding):
        return NOT_SETTLED
    return BETTER if (row["high"] < 0) == (score in _ERRORS) else WORSE


def _sections(study: Study) -> list[Section]:
    return [one for one in all_sections() if one.paired and one.source in study.tables]


def _name_in(rows: pd.DataFrame, method: str) -> str | None:
    """A label's options may come in any order. It must stand for one setting."""
    if (rows["name"] == method).any():
        return method
    labels = [label for label in rows["label"].unique() if _parts(label) == _parts(method)]
    names = sorted(set(rows["name"][rows["label"].isin(labels)]))
    if len(names) > 1:
        raise FsdError(f"{method} was run with several settings. Choose one: {'; '.join(names)}.")
    return names[0] if names else None


def _parts(label: str) -> object:
    with suppress(FsdError):
        return parse_spec(label)
    return label


def _why_unpaired(studies: Sequence[Study], a: str, b: str) -> str:
    def present(study: Study) -> list[str]:
        tables = [study.tables[section.source] for section in _sections(study)]
        return [m for m in (a, b) if any(_name_in(rows, m) is not None for rows in tables)]

    if not studies:
        return f"There are no results of {a} or {b}."
    study = max(studies, key=lambda study: (a in present(study), len(present(study))))
    table = next((section.source for section in _sections(study)), "fidelity")
    if lacking := [method for method in (a, b) if method not in present(study)]:
        cause = f"There are no results of {' or '.join(lacking)} on {study.dataset}"
        labels = {piece["label"] for piece in study.pieces} - {a, b}
        if any(_parts(piece["label"]) in map(_parts, lacking) for piece in study.outdated):
            cause += ", but for those of an earlier version of the code"
        elif near := get_close_matches(lacking[0], labels, n=1, cutoff=0.9):
            cause += f", though there are some of {near[0]}"
    else:
        cause = (
            f"{a} and {b} cannot be paired: they were measured on other networks or seeds, with "
            "several versions of their code, or in a run that failed"
        )
    return f"{cause}. Run {study.command(table, [a], '--against', b)}."


def describe_versus(study: Study, a: str, b: str, found: pd.DataFrame) -> Iterator[Printed]:
    """For the terminal: the rows of `paired_scores`, and what they cover."""
    tables = (study.tables[one.source] for one in _sections(study))
    sizes = next((t for t in tables if "nbytes" in t), pd.DataFrame(columns=["name", "nbytes"]))
    extra = [sizes["nbytes"][sizes["name"] == name].mean() for name in (a, b)]
    first, second = (
        name if pd.isna(size) else f"{name} ({text.nbytes(size)})"
        for name, size in zip((a, b), extra, strict=True)
    )
    yield Styled(f"{first} against {second}: {study.title}", "bold")
    lines = []
    for row in found.to_dict("records"):
        interval = (
            "needs seeds" if math.isnan(row["low"]) else "{low:+.3g} to {high:+.3g}".format(**row)
        )
        cells = [f"{row['a']:.4g}", f"{row['b']:.4g}", f"{row['difference']:+.3g}", interval]
        lines.append(Line(row["score"], [*cells, row["verdict"]], False))
    headings = ["It", "Rival", "Difference", f"{1 - LEVEL:.0%} interval", "Verdict"]
    yield TextTable(headings, lines, "Score")
