"""What a reader must know before citing a comparison's numbers. Methods share a note."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd

from fsdbench.reports.comparisons import Comparison
from fsdbench.reports.notes import EARLIER_ROWS, Note, altered_tables, mixed_origins
from fsdbench.reports.studies import Study

# In points of accuracy: less than the tables show.
_ROUNDING = 0.005
# In points of accuracy, below the median method.
_HARDLY_LEARNED = 20

_Flag = Callable[[pd.DataFrame], pd.Series]


def _at_edge(scores: pd.DataFrame) -> pd.Series:
    return scores["at_edge"]


_FLAGS: list[tuple[str, _Flag, str]] = [
    ("continual", lambda s: s["seeds_diverged"] > 0, "Training diverged on at least one seed"),
    ("continual", _at_edge, "The tuned strength lies at the edge of those tried"),
    ("tuning", _at_edge, "The search's best strength lies at its edge"),
    ("tuning", lambda s: s["accuracy"].isna(), "Every trial of the search diverged"),
    *(
        (table, lambda s: s["name"] != s["label"], f"In {table}, unlike settings are shown apart")
        for table in ("continual", "tuning", "toy")
    ),
    (
        "toy",
        lambda s: s[["task1_error", "task2_error"]].isna().any(axis=1),
        "No function after task 2 covers the data, on at least one seed",
    ),
]


def comparison_notes(comparison: Comparison, runs: dict[str, Any]) -> list[Note]:
    notes = list(unfinished(comparison.studies))
    for study in comparison.studies:
        cautions = [
            *((None, caution) for caution in (*altered_tables(study), *_disagreements(study))),
            *_unlearned(study),
            *((None, caution) for caution in mixed_origins(study, runs)),
        ]
        notes += [
            Note("caution", f"On {study.dataset}: {caution}", frozenset({(study.dataset, label)}))
            for label, caution in cautions
        ]
    for table, flag, remark in _FLAGS:
        flagged = {
            study.dataset: _flagged(study, table, flag) for study in comparison.having(table)
        }
        if about := frozenset((place, label) for place, own in flagged.items() for label in own):
            notes.append(Note("caution", f"{remark}: {_listed(flagged)}.", about))
    return notes


def _flagged(study: Study, table: str, flag: _Flag) -> list[str]:
    """A search at its edge goes unmentioned where the method's run says the same."""
    labels = list(study.scores[table]["label"][flag(study.scores[table])])
    if (table, flag) == ("tuning", _at_edge) and "continual" in study.scores:
        return [label for label in labels if label not in _flagged(study, "continual", flag)]
    return labels


def _listed(labels_by_place: dict[str, list[str]]) -> str:
    """Such as `a, b (here); c (here; there)`: each label once, with all its places."""
    places, labels = defaultdict(list), defaultdict(list)
    for place, own in labels_by_place.items():
        for label in dict.fromkeys(own):
            places[label].append(place)
    for label in sorted(places):
        labels["; ".join(places[label])].append(label)
    return "; ".join(f"{', '.join(own)} ({where})" for where, own in labels.items())


def unfinished(studies: list[Study]) -> Iterator[Note]:
    """One note per message, however many methods, data sets and seeds it hit."""
    seeds = defaultdict(set)
    for study in studies:
        for piece in (piece for piece in study.pieces if piece["status"] != "done"):
            cause = piece["status"], piece["message"], piece["rows"] > 0
            place = (
                f"tuning on {study.dataset}" if piece["experiment"] == "tuning" else study.dataset
            )
            seeds[cause, place, piece["label"]].add(piece["seed"])
    hit: dict[tuple[Any, ...], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for (cause, place, label), own in seeds.items():
        which = f", seed {', '.join(map(str, sorted(own)))}" if cause[0] == "failed" else ""
        hit[cause][place + which].append(label)
    for (status, message, stale), where in sorted(hit.items()):
        yield Note(status, f"{_listed(where)}: {message}{EARLIER_ROWS * stale}")


def _disagreements(study: Study) -> Iterator[str]:
    """A run's accuracy is the mean of its matrix's last row."""
    if not {"continual", "continual_matrix"} <= study.tables.keys():
        return
    matrix, runs = study.tables["continual_matrix"], study.tables["continual"]
    final = (
        matrix[matrix["learned"] == matrix["tasks"]].groupby(["name", "seed"])["accuracy"].mean()
    )
    gaps = (runs.set_index(["name", "seed"])["accuracy"] - final).abs()
    if names := sorted({name for name, _ in gaps.index[gaps > _ROUNDING]}):
        yield f"continual.csv and continual_matrix.csv disagree about {', '.join(names)}."


def _unlearned(study: Study) -> Iterator[tuple[str, str]]:
    """Each caution after its label."""
    if (matrix := study.tables.get("continual_matrix")) is None:
        return
    fresh = matrix[matrix["learned"] == matrix["task"]].groupby(["name", "task"])["accuracy"].mean()
    behind = fresh[fresh < fresh.groupby("task").transform("median") - _HARDLY_LEARNED]
    for name, own in behind.reset_index().astype({"task": int}).groupby("name"):
        caution = (
            f"{name} was over {_HARDLY_LEARNED} points behind the median method right after "
            f"learning task{'s' * (len(own) > 1)} {', '.join(map(str, own['task']))}. That lowers "
            "its accuracy, and flatters its backward transfer."
        )
        yield matrix["label"][matrix["name"] == name].iloc[0], caution
