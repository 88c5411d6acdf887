"""The papers' methods and data sets: what each is, and their order in a table."""

import re
from collections.abc import Callable
from typing import Any

import pandas as pd

REFERENCES = ("exact", "none")
"""What estimators are compared with: all the data, and no penalty."""

BOUNDS, PLUGINS, VARIANTS = "Bounds", "Plugins", "Variants"
_GROUPS = {
    BOUNDS: ["finetune", "none", "joint", "exact"],
    "Parametric": [
        *("weights", "ewc", "online-ewc", "si", "kfac", "ekfac", "layerwise"),
        *("osla", "vcl", "lwf", "new-inputs", "self-sample"),
    ],
    "Stored examples": [
        *("coreset", "ntk", "laftr", "replay", "der"),
        *("vcl-coreset", "frcl", "fromp", "var-gp", "s-fsvi"),
    ],
    "BGLN": ["bgln-s", "bgln-d", "bgln-s-cw", "bgln-d-cw"],
    "BGLN's ablations": ["bgln-s-var", "bgln-d-var", "bgln-s-coreset"],
    "Ours": ["mixture", "balanced", "synthetic", "ngram"],
}
_GROUP_OF = {name: group for group, names in _GROUPS.items() for name in names}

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


def group_of(estimator: str, label: str) -> str:
    return _GROUP_OF.get(estimator, PLUGINS) if label == estimator else VARIANTS


def method_rank(estimator: str, label: str) -> tuple[bool, int, str]:
    return label != estimator, _position(list(_GROUP_OF), estimator), label


def in_order(rows: pd.DataFrame, rank: Callable[[str, str], Any] = method_rank) -> pd.DataFrame:
    ranks = list(zip(map(rank, rows["estimator"], rows["label"]), rows["name"], strict=True))
    return rows.iloc[sorted(range(len(rows)), key=ranks.__getitem__)]


def ranked_by(scores: pd.DataFrame, column: str) -> pd.DataFrame:
    """Lowest first, and the references last."""
    last = scores["estimator"].isin(REFERENCES)
    return scores.assign(last=last).sort_values(["last", column, "name"])


def benchmark_of(dataset: str) -> str:
    """The published benchmark that a data set is, or imitates. Empty for any other data."""
    if is_subset(dataset):
        return CIFAR
    known = {name: name for name in _BENCHMARKS} | _STAND_INS | {WIDE: "permuted-mnist"}
    return known.get(dataset, "")


def dataset_rank(dataset: str) -> tuple[int, bool, str]:
    return _position(_BENCHMARKS, benchmark_of(dataset)), dataset in _STAND_INS, dataset


def is_subset(dataset: str) -> bool:
    return re.fullmatch(rf"{CIFAR}-subset-[0-9a-f]+", dataset) is not None


def remark_on(dataset: str) -> str:
    """What keeps the data from passing for the real benchmark, if anything."""
    return "a stand-in" if dataset in _STAND_INS else "a subset" if is_subset(dataset) else ""


def titled(dataset: str) -> str:
    return f"{dataset} ({remark})" if (remark := remark_on(dataset)) else dataset


def _position(names: list[str], name: str) -> int:
    return names.index(name) if name in names else len(names)
