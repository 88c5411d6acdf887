"""What `--against` prints: the paired test of each of the user's methods with each rival."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from fsdbench.harness.options import RunOptions
from fsdbench.harness.planning.selection import choose_methods
from fsdbench.harness.runs.plans import Plan
from fsdbench.reports.core.paired import ONE_ANCHOR, describe_versus, paired_scores
from fsdbench.reports.core.scoring import read_chapters
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.render.tables import Printed


def describe_verdicts(
    plans: Sequence[Plan], options: RunOptions, plugins: Sequence[Path]
) -> Iterator[Printed]:
    """In each study that these plans are about."""
    mine, rivals = (
        [method.label for method in choose_methods(given, plugins, learners=True)]
        for given in (options.estimators, options.against)
    )
    requests = [plan.request for plan in plans]
    asked = {(r.profile.name, r.data.name, d) for r in requests for d in (r.distance, "tuned")}
    studies = [
        study
        for chapter in read_chapters(options.out)
        for study in chapter.studies
        if (study.profile, study.dataset, study.distance) in asked
    ]
    has_one_seed = False
    if len({*mine, *rivals}) == 1:
        yield f"No verdict: {mine[0]} is its own only rival. Name another with --against."
    for a, b in (pair for pair in product(mine, rivals) if pair[0] != pair[1]):
        is_paired = False
        for study in studies:
            names = _name(study, a, plans), _name(study, b, plans)
            if len(found := paired_scores(study, *names)):
                yield from ("", *describe_versus(study, *names, found))
                is_paired, has_one_seed = True, has_one_seed or (found["seeds"] == 1).any()
        if not is_paired:
            yield (
                f"No verdict on {a} against {b}: it needs both to finish fidelity, minimization, "
                "merging, repair or continual."
            )
    if has_one_seed:
        yield f"{ONE_ANCHOR} For a claim about the method, add --seeds, such as 20,21,22,23,24."


def _name(study: Study, label: str, plans: Sequence[Plan]) -> str:
    """The folder may also have the label with other options, from before a default was edited."""
    options = {
        plan.columns(entry, seed)["options"]
        for plan in plans
        for (_, seed, its_label), entry in plan.entries.items()
        if its_label == label
    }
    for rows in study.tables.values():
        for name in rows["name"][(rows["label"] == label) & rows["options"].isin(options)]:
            return str(name)
    return label
