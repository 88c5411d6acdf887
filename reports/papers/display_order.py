"""The papers' benchmarks, the data sets that imitate them, and their order in a table."""

import re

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
    return known.get(dataset, "")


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
