"""Looking up published numbers. They and their sources are in `published.toml`."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fsdbench.reports.papers.display_order import WIDE, benchmark_of

_DATA = tomllib.loads((Path(__file__).parents[1] / "published.toml").read_text(encoding="utf-8"))

FIGURE_4: dict[str, dict[str, float]] = _DATA["figure-4"]
TABLE_4: dict[str, dict[str, str]] = _DATA["table-4"]
MEMORY: dict[str, str] = _DATA["memory"]
POSTER: dict[str, dict[str, str]] = _DATA["accuracy"]["poster"]
TABLE_1: dict[str, dict[str, str]] = _DATA["accuracy"]["paper"]
TRANSFER: dict[str, dict[str, str]] = _DATA["backward_transfer"]["paper"]
TABLE_8: list[str] = _DATA["table-8"]
STATED: dict[str, float] = _DATA["stated"]
SETTINGS: list[dict[str, Any]] = _DATA["settings"]


@dataclass(frozen=True)
class Quote:
    text: str
    """The source, the value as printed, and the marks of its caveats."""
    caveats: list[str]


def quote(
    score: str, sources: Sequence[str], label: str, dataset: str, tasks: float | None
) -> Quote | None:
    """From the first source that has this very method on this very data, with all its tasks."""
    printed_as = benchmark_of(WIDE) if dataset == WIDE and _is_authors(label) else dataset
    if tasks not in (None, _DATA["tasks"].get(printed_as)):
        return None
    for source in sources:
        if value := _DATA[score].get(source, {}).get(label, {}).get(printed_as):
            own = [
                c for c in _DATA["caveats"] if label in c["methods"] and dataset in c["datasets"]
            ]
            marks = "".join(caveat["mark"] for caveat in own)
            return Quote(f"{source} {value}{marks}", [f"{c['mark']} {c['text']}" for c in own])
    return None


def published_accuracy(source: str, label: str, benchmark: str) -> float:
    return float(_DATA["accuracy"][source][label][benchmark].partition("±")[0])


def published_epochs(estimator: str, label: str, dataset: str) -> float:
    """The epochs a task that the method's authors took on this benchmark; NaN if unknown."""
    schedule = _DATA["epochs"].get(estimator, {}) | _DATA["epochs"].get(label, {})
    return float(schedule.get(benchmark_of(dataset), "nan"))


def _is_authors(label: str) -> bool:
    return label in _DATA["authors_methods"]
