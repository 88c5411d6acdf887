"""What a reader must know before citing numbers, whichever experiment they are from."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd

from fsdbench.reports.folder.reading import unlisted_rows
from fsdbench.reports.folder.studies import Study

_EARLIER_ROWS = " The rows shown are from an earlier run."


@dataclass(frozen=True)
class Note:
    kind: Literal["failed", "skipped", "caution", "note"]
    text: str
    about: frozenset[tuple[str, str | None]] = frozenset()
    """Data sets, each with a label or None for all. Empty: it may be about anything."""

    def concerns(self, datasets: Collection[str], labels: Collection[str]) -> bool:
        return not self.about or any(
            dataset in datasets and label in (None, *labels) for dataset, label in self.about
        )


def unfinished(
    studies: Sequence[Study], place_of: Callable[[dict[str, Any]], str]
) -> Iterator[Note]:
    """One note per message, however many methods, data sets and seeds it hit."""
    seeds = defaultdict(set)
    for piece in (p for study in studies for p in study.pieces if p["status"] != "done"):
        cause = piece["status"], piece["message"], piece["rows"] > 0
        seeds[cause, place_of(piece), piece["label"]].add(piece["seed"])
    hit: dict[tuple[Any, ...], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for (cause, place, label), numbers in seeds.items():
        which = f", seed {', '.join(map(str, sorted(numbers)))}" if cause[0] == "failed" else ""
        hit[cause][place + which].append(label)
    for (status, message, stale), where in sorted(hit.items()):
        yield Note(status, f"{with_places(where)}: {message}{_EARLIER_ROWS * stale}")


def with_places(labels_by_place: dict[str, list[str]]) -> str:
    """Such as `a, b (here); c (here; there)`: each label once, with all its places."""
    places, labels = defaultdict(list), defaultdict(list)
    for place, names in labels_by_place.items():
        for label in dict.fromkeys(names):
            places[label].append(place)
    for label in sorted(places):
        labels["; ".join(places[label])].append(label)
    return "; ".join(f"{', '.join(names)} ({where})" for where, names in labels.items())


def altered_tables(study: Study) -> Iterator[str]:
    for name in sorted({*study.tables, *(piece["experiment"] for piece in study.pieces)}):
        rows = study.tables.get(name, pd.DataFrame()).to_dict("records")
        if fault := unlisted_rows(name, rows, study.pieces):
            yield fault


def mixed_origins(
    study: Study, settings_of: Callable[[Study, dict[str, Any]], object]
) -> Iterator[str]:
    setups, sources = defaultdict(set), defaultdict(set)
    for piece in (piece for piece in study.pieces if piece["rows"]):
        setup = [study.runs[piece["run"]]["data"], settings_of(study, piece)]
        setups[piece["experiment"]].add(json.dumps(setup, sort_keys=True))
        sources[piece["label"], piece["options"], piece["experiment"]].add(piece["source"])
    if mixed := ", ".join(name for name, seen in setups.items() if len(seen) > 1):
        yield f"The rows of {mixed} come from runs with different settings or data."
    for label in sorted({key[0] for key, seen in sources.items() if _is_mixed_code(seen)}):
        yield f"The seeds of {label} were run with different versions of its code."


def _is_mixed_code(sources: set[str]) -> bool:
    """Built-in methods had a hash before they had a version, and "v1" is that same code."""
    hashes = {source for source in sources if not re.fullmatch(r"v\d+", source)}
    versions = {"v1" if source in hashes else source for source in sources}
    return len(hashes) > 1 or len(versions) > 1
