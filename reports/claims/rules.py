"""From a claim's comparisons and the measurements to its verdict, and the table of verdicts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import pandas as pd

from fsdbench.reports.claims import evidence as by
from fsdbench.reports.claims.evidence import Metric, SeedValues, find_study, seed_values
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.papers.published import is_subset
from fsdbench.reports.render import text
from fsdbench.reports.render.tables import SHORTENED, Line, TextTable

REPRODUCED, NOT_REPRODUCED, NOT_TESTED = "reproduced", "not reproduced", "not tested at this scale"
LEVEL = "level"

ENOUGH_SEEDS = 3

HOW_JUDGED = (
    f"A comparison is settled if it comes out the same way on each of {ENOUGH_SEEDS} or more "
    "shared seeds. With fewer, every seed must be clear of the other method's by "
    f"{by.ACCURACY.noise} points of accuracy, {by.PEARSON.noise} in influence's scores, "
    f"{by.RANKING.noise} in fidelity's Spearman, or a ratio of {by.FACTOR.noise} in the factor, "
    f"{by.TOY_ERROR.noise} in the toy's error and {by.PENALTY_FSD.noise} in the true FSD. A run "
    "that diverged loses. A claim is not reproduced if any comparison is settled against it, and "
    "reproduced if all are settled for it. If the seeds leave one unsettled, it is level, and if "
    "a run is lacking, it is not tested at this scale. Values are "
    "means, with the count of seeds in brackets. A claim about accuracy or forgetting can fail "
    "only with the authors' protocol. That counts wherever it was run, though a rival whose search "
    "included it counts at its best. Controls are "
    "not judged: none has no FSD term at all, and loss is the example's training loss."
)


@dataclass(frozen=True)
class Rule:
    """By each metric, each of `ours` is ahead of each of `rivals`."""

    benchmarks: Sequence[str]
    """Several are pooled."""
    metrics: Sequence[Metric]
    ours: Sequence[str]
    rivals: Sequence[str | float]
    """Labels, or a published value."""
    allowance: float = 0
    """The points by which ours may be behind."""
    share: float = 1
    """For a cost: ours must be below this share of a rival's."""
    subset_counts: bool = False
    controls: Sequence[str] = ()
    """Shown beside the others, and not judged."""

    @property
    def text(self) -> str:
        rivals = _listed([r if isinstance(r, str) else f"the published {r:g}" for r in self.rivals])
        relation = "below" if self.metrics[0].is_cost else "above"
        if self.allowance:
            relation = f"at most {self.allowance:g} {text.plural('point', self.allowance)} below"
        elif self.share != 1:
            relation = f"below {self.share:.0%} of"
        titles = _listed([metric.title for metric in self.metrics])
        return f"{titles[0].upper()}{titles[1:]}: {_listed(self.ours)} {relation} {rivals}."


class Finding(NamedTuple):
    """The columns of `claims.csv` that a rule fills."""

    dataset: str
    profile: str
    rule: str
    measured: str
    verdict: str
    reason: str


def judge(rule: Rule, studies: Sequence[Study]) -> Finding:
    labels = [label for label in (*rule.ours, *rule.rivals) if isinstance(label, str)]
    best = {name: find_study(studies, rule.metrics[0], name, labels) for name in rule.benchmarks}
    used = [study for study in best.values() if study is not None]
    if lacking := [name for name, study in best.items() if study is None]:
        reason = f"No standard or paper run on {_listed(lacking)}."
        return Finding(", ".join(rule.benchmarks), "", rule.text, "", NOT_TESTED, reason)
    measured, missing, failed, close, untried, unscored = (list[str]() for _ in range(6))
    named = len(rule.metrics) > 1
    allowed = f" less {rule.allowance:g}" if rule.allowance else ""
    for metric in rule.metrics:
        values: dict[str | float, SeedValues] = {}
        for label in labels:
            if (found := seed_values(used, metric, label, label not in rule.ours)) is None:
                missing.append(label)
            else:
                values[label] = found
                measured.append(_shown(label, found, metric, named))
        for label in rule.controls:
            if (found := seed_values(used, metric, label)) is not None:
                measured.append(_shown(f"control {label}", found, metric, named))
        for ours, rival in product(rule.ours, rule.rivals):
            if ours in values and (rival in values or not isinstance(rival, str)):
                mine = values[ours].by_seed
                theirs = values[rival].by_seed if isinstance(rival, str) else None
                holds = _holds(rule, metric, mine, theirs or dict.fromkeys(mine, float(rival)))
                pair = f"{ours} against {rival}{allowed}"
                if holds is False:
                    counts = values[ours].authors_settings or not metric.needs_authors
                    (failed if counts else untried).append(pair)
                elif holds is None:
                    scores = [*mine.values(), *(theirs or {}).values()]
                    (unscored if any(map(math.isnan, scores)) else close).append(pair)
    if not rule.subset_counts and any(is_subset(study.dataset) for study in used):
        verdict, reason = NOT_TESTED, "Only a subset of the data was run."
    elif failed:
        verdict, reason = NOT_REPRODUCED, f"Fails for {_listed(failed)}."
    elif untried:
        verdict = NOT_TESTED
        reason = f"The authors' protocol was not run. Ours falls short for {_listed(untried)}."
    elif missing:
        verdict = NOT_TESTED
        reason = f"No single result with the default options: {_listed(missing)}."
    elif unscored:
        verdict, reason = NOT_TESTED, f"Some runs have no score: {_listed(unscored)}."
    elif close:
        verdict, reason = LEVEL, f"These seeds cannot separate {_listed(close)}."
    else:
        verdict, reason = REPRODUCED, ""
    datasets = ", ".join(study.dataset for study in used)
    profiles = ", ".join(sorted({study.profile for study in used}))
    return Finding(datasets, profiles, rule.text, "; ".join(measured), verdict, reason)


def _holds(
    rule: Rule, metric: Metric, ours: dict[int, float], theirs: dict[int, float]
) -> bool | None:
    """None: the seeds disagree, or they are few and the gap is within the noise."""
    shared = ours.keys() & theirs.keys()
    if len(shared) >= ENOUGH_SEEDS:
        pairs, noise = [(ours[seed], theirs[seed]) for seed in shared], 0.0
    else:
        pairs = list(product(ours.values(), theirs.values()))
        noise = math.log(metric.noise) if metric.is_cost else metric.noise
    handicap = rule.allowance + math.log(rule.share)
    leads = [metric.merit(mine) - metric.merit(other) + handicap for mine, other in pairs]
    if all(lead > noise for lead in leads):
        return True
    return False if all(lead < -noise for lead in leads) else None


def _shown(label: str, found: SeedValues, metric: Metric, named: bool) -> str:
    values = list(found.by_seed.values())
    mean = "no score" if any(map(math.isnan, values)) else metric.show(metric.mean(values))
    if found.authors_settings:
        label += " (authors' settings)"
    if named:
        label += f", {metric.title}"
    return f"{label} {mean} ({len(values)}){'†' if found.shortened else ''}"


def _listed(items: Sequence[str]) -> str:
    *rest, last = dict.fromkeys(items)
    return f"{', '.join(rest)} and {last}" if rest else last


def claims_table(claims: pd.DataFrame) -> TextTable:
    lines = [
        Line(
            "\n".join(filter(None, [row["dataset"], row["profile"]])),
            [
                row["rule"],
                row["measured"].replace("; ", "\n"),
                "\n".join(filter(None, [row["verdict"], row["reason"]])),
            ],
            False,
            f"{row['statement']} ({row['source']})",
        )
        for row in claims.to_dict("records")
    ]
    footnotes = [SHORTENED] if claims["measured"].str.contains("†").any() else []
    return TextTable(["Rule", "Measured", "Verdict"], lines, "Data", footnotes, prose=True)


def verdict_counts(claims: pd.DataFrame) -> str:
    counts = claims["verdict"].value_counts().sort_index(ascending=False)
    return ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
