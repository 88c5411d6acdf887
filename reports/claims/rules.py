"""From a claim's comparisons and the measurements to its verdict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from fsdbench.reports.claims.evidence import Measure, Sample, find_study, sample
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.papers.display_order import is_subset

REPRODUCED, NOT_REPRODUCED, NOT_TESTED = "reproduced", "not reproduced", "not tested at this scale"

ENOUGH_SEEDS = 3


@dataclass(frozen=True)
class Rule:
    """By each measure, each of `ours` is ahead of each of `rivals`."""

    benchmarks: Sequence[str]
    """Several are pooled."""
    measures: Sequence[Measure]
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
        relation = "below" if self.measures[0].is_cost else "above"
        if self.allowance:
            relation = f"at most {self.allowance:g} point{'s' * (self.allowance != 1)} below"
        elif self.share != 1:
            relation = f"below {self.share:.0%} of"
        titles = _listed([measure.title for measure in self.measures])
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
    best = {name: find_study(studies, rule.measures[0], name, labels) for name in rule.benchmarks}
    used = [study for study in best.values() if study is not None]
    if lacking := [name for name, study in best.items() if study is None]:
        reason = f"No standard or paper run on {_listed(lacking)}."
        return Finding(", ".join(rule.benchmarks), "", rule.text, "", NOT_TESTED, reason)
    measured, missing, failed, close, untried = (list[str]() for _ in range(5))
    named = len(rule.measures) > 1
    allowed = f" less {rule.allowance:g}" if rule.allowance else ""
    for measure in rule.measures:
        samples: dict[str | float, Sample] = {}
        for label in labels:
            if (found := sample(used, measure, label, label not in rule.ours)) is None:
                missing.append(label)
            else:
                samples[label] = found
                measured.append(_shown(label, found, measure, named))
        for label in rule.controls:
            if (found := sample(used, measure, label)) is not None:
                measured.append(_shown(f"control {label}", found, measure, named))
        for ours, rival in product(rule.ours, rule.rivals):
            if ours in samples and (rival in samples or not isinstance(rival, str)):
                mine = samples[ours].by_seed
                theirs = samples[rival].by_seed if isinstance(rival, str) else None
                holds = _holds(rule, measure, mine, theirs or dict.fromkeys(mine, float(rival)))
                pair = f"{ours} against {rival}{allowed}"
                if holds is False:
                    counts = samples[ours].authors_settings or not measure.needs_authors
                    (failed if counts else untried).append(pair)
                close += [pair] * (holds is None)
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
    elif close:
        verdict, reason = NOT_TESTED, f"Too close to tell with these seeds: {_listed(close)}."
    else:
        verdict, reason = REPRODUCED, ""
    datasets = ", ".join(study.dataset for study in used)
    profiles = ", ".join(sorted({study.profile for study in used}))
    return Finding(datasets, profiles, rule.text, "; ".join(measured), verdict, reason)


def _holds(
    rule: Rule, measure: Measure, ours: dict[int, float], theirs: dict[int, float]
) -> bool | None:
    """None: the seeds disagree, or they are few and the gap is within the noise."""
    shared = ours.keys() & theirs.keys()
    if len(shared) >= ENOUGH_SEEDS:
        pairs, noise = [(ours[seed], theirs[seed]) for seed in shared], 0.0
    else:
        pairs = list(product(ours.values(), theirs.values()))
        noise = math.log(measure.noise) if measure.is_cost else measure.noise
    handicap = rule.allowance + math.log(rule.share)
    leads = [measure.merit(mine) - measure.merit(other) + handicap for mine, other in pairs]
    if all(lead > noise for lead in leads):
        return True
    return False if all(lead < -noise for lead in leads) else None


def _shown(label: str, found: Sample, measure: Measure, named: bool) -> str:
    values = list(found.by_seed.values())
    mean = "no score" if any(map(math.isnan, values)) else measure.show(measure.mean(values))
    label += " (authors' settings)" * found.authors_settings
    return f"{label}{f', {measure.title}' * named} {mean} ({len(values)}){'†' * found.shortened}"


def _listed(items: Sequence[str]) -> str:
    *rest, last = dict.fromkeys(items)
    return f"{', '.join(rest)} and {last}" if rest else last
