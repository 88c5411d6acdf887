"""The chapter on influence, and the order of its methods."""

from collections import defaultdict
from typing import Any

from fsdbench.reports.core.chapter import Chapter
from fsdbench.reports.papers.display_order import method_rank

CONTROLS = ("pbrf", "none", "loss", "random")
"""The noise ceiling and the floors. They come last in a table."""
DASHES = {"loss": "--", "random": ":", "none": "-."}


class InfluenceChapter(Chapter):
    kind = "influence"

    def facts(self, table: str) -> list[str]:
        """The settings, and the notes on the data: each once, with its data sets unless all."""
        studies = self.having(table)
        places: dict[str, dict[str, None]] = defaultdict(dict)
        for study in studies:
            used = (self.settings_of(study, p)[table] for p in study.pieces_of(table) if p["rows"])
            for fact in filter(None, [*map(_described, used), *study.data_notes]):
                places[fact][study.dataset] = None
        return [
            fact if len(where) == len(studies) else f"{', '.join(where)}: {fact}"
            for fact, where in places.items()
        ]


def _described(settings: Any) -> str:
    try:
        base, response = settings["base"], settings["response"]
        return (
            f"Base networks get {base['epochs']} epochs of SGD, unless their weights were given. "
            f"The response gets {response['epochs']} more, at the rate {response['lr']} with "
            f"batches of {response['batch_size']} and the damping {response['damping']}."
        )
    except (KeyError, TypeError):  # The provenance shows whatever the run did record.
        return ""


def rank_of(estimator: str, label: str) -> tuple[object, ...]:
    control = CONTROLS.index(estimator) if estimator in CONTROLS else -1
    return control, estimator != "cg", method_rank(estimator, label)
