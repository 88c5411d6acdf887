"""What the runs recorded about a study's data and anchors."""

from collections.abc import Iterator
from typing import Any

from fsdbench.reports.reductions import as_sentence
from fsdbench.reports.render import text
from fsdbench.reports.studies import Study

# An anchor should close at least this share of the gap between a constant guess and 100%.
_MIN_GAIN = 0.1


def facts_for(study: Study, runs: dict[str, Any]) -> list[str]:
    facts = data_notes(study, runs)
    if anchors := _anchors(study, runs):
        mean = sum(anchor["score"] for anchor in anchors) / len(anchors)
        split = anchors[0]["split"]
        facts.append(f"The anchor's {study.score} on task 1 is {text.percent(mean)} ({split} set).")
    return [*facts, as_sentence(study.reductions)] if study.reductions else facts


def data_notes(study: Study, runs: dict[str, Any]) -> list[str]:
    return list(dict.fromkeys(note for run in _runs(study, runs) for note in run.get("notes", ())))


def weak_anchors(study: Study, runs: dict[str, Any]) -> Iterator[str]:
    for anchor in _anchors(study, runs):
        score, constant = anchor["score"], anchor["constant_score"]
        if score - constant < _MIN_GAIN * (100 - constant):
            yield (
                f"The anchor of seed {anchor['seed']} has hardly learned task 1: its {study.score} "
                f"is {text.percent(score)}, and a constant's is {text.percent(constant)}."
            )


def _runs(study: Study, runs: dict[str, Any]) -> list[dict[str, Any]]:
    return [runs[key] for key in sorted({piece["run"] for piece in study.pieces})]


def _anchors(study: Study, runs: dict[str, Any]) -> list[dict[str, Any]]:
    found = {a["seed"]: a for run in _runs(study, runs) for a in run.get("anchors", ())}
    return [found[seed] for seed in sorted(found)]
