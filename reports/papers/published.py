"""The papers' benchmarks and published numbers. They and their sources are in `published.toml`."""

import re
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

CIFAR, WIDE = "split-cifar", "permuted-mnist-wide"
_BENCHMARKS = ["split-mnist", "split-mnist-single-head", "split-fashion", "permuted-mnist", CIFAR]
_STAND_INS = {
    "split-mnist-5k": "split-mnist",
    "split-mnist-single-head-5k": "split-mnist-single-head",
    "permuted-mnist-5k": "permuted-mnist",
    "turned-mnist-5k": "",  # It has the shape of Split CIFAR's tasks, and none of their data.
    "housing-embedded": "",
    "mnist-5k": "",
}


def benchmark_of(dataset: str) -> str:
    """The published benchmark that a data set is, or imitates. Empty for any other data."""
    if is_subset(dataset):
        return CIFAR
    known = {name: name for name in _BENCHMARKS} | _STAND_INS | {WIDE: "permuted-mnist"}
    return known.get(official_name(dataset), "")


def official_name(dataset: str) -> str:
    """All of Split CIFAR is that benchmark, whatever files it came from and in whatever order."""
    return CIFAR if re.fullmatch(rf"{CIFAR}-unofficial-[0-9a-f]+", dataset) else dataset


def dataset_rank(dataset: str) -> tuple[int, bool, str]:
    """A key to sort by: the benchmarks in the papers' order, each before its stand-ins."""
    benchmark = benchmark_of(dataset)
    position = _BENCHMARKS.index(benchmark) if benchmark else len(_BENCHMARKS)
    return position, dataset in _STAND_INS, dataset


def is_subset(dataset: str) -> bool:
    return re.fullmatch(rf"{CIFAR}-subset-[0-9a-f]+", dataset) is not None


def remark_on(dataset: str) -> str:
    """What keeps the data from passing for the real benchmark, if anything."""
    if dataset in _STAND_INS:
        return "a stand-in"
    return "a subset" if is_subset(dataset) else ""


def titled(dataset: str) -> str:
    return f"{dataset} ({remark})" if (remark := remark_on(dataset)) else dataset


_DATA = tomllib.loads((Path(__file__).parent / "published.toml").read_text(encoding="utf-8"))

FIGURE_3A: list[str] = _DATA["figure-3a"]
FIGURE_4: dict[str, dict[str, float]] = _DATA["figure-4"]
TABLE_4: dict[str, dict[str, str]] = _DATA["table-4"]
MEMORY: dict[str, str] = _DATA["memory"]
POSTER: dict[str, dict[str, str]] = _DATA["accuracy"]["poster"]
TABLE_1: dict[str, dict[str, str]] = _DATA["accuracy"]["paper"]
TRANSFER: dict[str, dict[str, str]] = _DATA["backward_transfer"]["paper"]
TABLE_8: list[str] = _DATA["table-8"]
AUTHORS = "[variant=authors]"
"""Ends the label of a method that is run with its authors' protocol."""
STATED: dict[str, float] = _DATA["stated"]


def quote(
    score: str, sources: Sequence[str], label: str, dataset: str, tasks: float | None
) -> tuple[str, list[str]] | None:
    """The value as printed and its footnotes, if a source has this method, data and task count."""
    label, dataset = label.removesuffix(AUTHORS), official_name(dataset)
    printed_as = (
        benchmark_of(WIDE) if dataset == WIDE and label in _DATA["authors_methods"] else dataset
    )
    if tasks not in (None, _DATA["tasks"].get(printed_as)):
        return None
    for source in sources:
        if value := _DATA[score].get(source, {}).get(label, {}).get(printed_as):
            caveats = [
                c for c in _DATA["caveats"] if label in c["methods"] and dataset in c["datasets"]
            ]
            marks = "".join(caveat["mark"] for caveat in caveats)
            return f"{source} {value}{marks}", [f"{c['mark']} {c['text']}" for c in caveats]
    return None


def published_accuracy(source: str, label: str, benchmark: str) -> float:
    return float(_DATA["accuracy"][source][label][benchmark].partition("±")[0])


def published_epochs(estimator: str, label: str, dataset: str) -> float:
    """The epochs a task that the method's authors took on this benchmark; NaN if unknown."""
    schedule = _DATA["epochs"].get(estimator, {}) | _DATA["epochs"].get(label, {})
    return float(schedule.get(benchmark_of(dataset), "nan"))


def reductions(dataset: str, settings: dict[str, Any]) -> Iterator[str]:
    """Where a run's settings fall short of the paper's, such as "5 of 15 epochs for the anchor"."""
    for setting in _DATA["settings"]:
        theirs = setting["paper"].get(benchmark_of(dataset), setting["paper"].get("any"))
        ours: Any = settings
        for key in setting["path"]:
            ours = ours.get(key) if isinstance(ours, dict) else None
        if isinstance(ours, int) and theirs is not None and ours < theirs:
            yield f"{ours} of {theirs} {setting['what']}"
