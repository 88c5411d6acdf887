"""What a reader must know before citing a study's numbers."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd

from fsdbench.reports.folder.reading import unlisted_rows
from fsdbench.reports.folder.schema import MEASURED
from fsdbench.reports.render import text
from fsdbench.reports.studies import Study
from fsdbench.reports.subject import weak_anchors

EARLIER_ROWS = " The rows shown are from an earlier run."

# The most that the reference pass's time may vary between estimators without a note.
_STEADY = 1.3


@dataclass(frozen=True)
class Note:
    kind: Literal["failed", "skipped", "caution"]
    text: str
    about: frozenset[tuple[str, str | None]] = frozenset()
    """Data sets, each with a label or None for all. Empty: it may be about anything."""

    def concerns(self, datasets: Collection[str], labels: Collection[str]) -> bool:
        return not self.about or any(
            dataset in datasets and label in (None, *labels) for dataset, label in self.about
        )


def notes_for(study: Study, runs: dict[str, Any]) -> list[Note]:
    cautions = [
        *altered_tables(study),
        *mixed_origins(study, runs),
        *weak_anchors(study, runs),
        *_timings(study),
        *_uneven_seeds(study),
        *_sweeps(study),
        *_frontier_sweeps(study),
    ]
    return [*_unfinished(study), *(Note("caution", caution) for caution in cautions)]


def _unfinished(study: Study) -> Iterator[Note]:
    """One note per method and message, however many experiments and seeds it hit."""
    hit: dict[tuple[Any, ...], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for piece in study.pieces:
        if piece["status"] != "done":
            key = piece["status"], piece["label"], piece["message"], piece["rows"] > 0
            hit[key][piece["experiment"]].append(str(piece["seed"]))
    for (status, label, message, stale), where in sorted(hit.items()):
        places = "; ".join(f"{name}, seed {', '.join(seeds)}" for name, seeds in where.items())
        yield Note(status, f"{label} ({places}): {message}{EARLIER_ROWS * stale}")


def altered_tables(study: Study) -> Iterator[str]:
    for name in sorted({*study.tables, *(piece["experiment"] for piece in study.pieces)}):
        rows = study.tables.get(name, pd.DataFrame()).to_dict("records")
        if fault := unlisted_rows(name, rows, study.pieces):
            yield fault


def mixed_origins(study: Study, runs: dict[str, Any]) -> Iterator[str]:
    setups, sources = defaultdict(set), defaultdict(set)
    for piece in (piece for piece in study.pieces if piece["rows"]):
        run, experiment = runs[piece["run"]], piece["experiment"]
        anchor = run["settings"].get("anchor") if experiment in MEASURED else None
        setup = [run["data"], anchor, run["settings"].get(experiment)]
        setups[experiment].add(json.dumps(setup, sort_keys=True))
        sources[piece["label"], piece["options"], experiment].add(piece["source"])
    for experiment in (name for name, seen in setups.items() if len(seen) > 1):
        yield f"The {experiment} rows come from runs with different settings or data."
    for label in sorted({key[0] for key, seen in sources.items() if len(seen) > 1}):
        yield f"The seeds of {label} were run with different versions of its code."


def _timings(study: Study) -> Iterator[str]:
    timed = [name for name in ("cost", "frontier") if name in study.tables]
    if any(study.tables[name]["processor"].nunique() > 1 for name in timed):
        yield "The timings come from different processors, and cannot be compared."
        return
    by_processor = defaultdict(list)
    for name in timed:
        by_processor[study.tables[name]["processor"].iloc[0]].append(name)
    if len(by_processor) > 1:
        yield (
            "Cost and the frontier were timed on different processors: "
            "compare times only within one of the two."
        )
    for names in by_processor.values():
        reference = pd.concat([study.scores[name]["reference_seconds"] for name in names])
        if reference.max() > _STEADY * reference.min():
            yield (
                f"The machine's speed varied during the {' and '.join(names)} timings: the same "
                f"reference pass took from {text.seconds(reference.min())} to "
                f"{text.seconds(reference.max())}."
            )


def _uneven_seeds(study: Study) -> Iterator[str]:
    for experiment, table in study.tables.items():
        counts = table.groupby("name")["seed"].nunique()
        if short := list(counts.index[counts < table["seed"].nunique()]):
            yield f"In {experiment}, {', '.join(short)} lack seeds that other methods have."


def _sweeps(study: Study) -> Iterator[str]:
    if "minimization" not in study.scores:
        return
    scores = study.scores["minimization"]
    for flagged, remark in (
        (scores["at_edge"], "The best strength lies at the edge of those tried"),
        (scores["seeds_reached"] < scores["seeds"], "No strength reached the target accuracy"),
        (scores["diverged_runs"] > 0, "Training diverged at some strength"),
    ):
        if flagged.any():
            yield f"{remark}, on at least one seed: {', '.join(scores['name'][flagged])}."


def _frontier_sweeps(study: Study) -> Iterator[str]:
    if "frontier" not in study.scores:
        return
    scores = study.scores["frontier"]
    for flagged, remark in (
        (scores["at_edge"], "the best strength lies at the edge of those tried"),
        (scores["penalty_fsd"].isna(), "no strength reached the target accuracy"),
        (scores["factor"].isna(), "the factor is infinite"),
    ):
        if flagged.any():
            names = ", ".join(scores["name"][flagged])
            yield f"In frontier, {remark}, on at least one seed: {names}."
