"""The data sets by name."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from fsdbench.datasets.builtin.mnist import (
    FASHION_FINGERPRINT,
    OFFICIAL_FINGERPRINT,
    Digits,
    embedded_digits,
    full_digits,
    full_fashion,
)
from fsdbench.datasets.builtin.paired import paired
from fsdbench.datasets.builtin.permuted import permuted
from fsdbench.datasets.builtin.split_cifar import split_cifar
from fsdbench.datasets.builtin.toys import toy_curve, toy_plane
from fsdbench.datasets.builtin.turned import turned
from fsdbench.datasets.builtin.uci import KNOWN, embedded_housing, uci_table
from fsdbench.datasets.given import Task, given_tasks
from fsdbench.datasets.tasks import Loss, TaskSequence
from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.errors import describe
from fsdbench.estimators.basics.registry import Registry, description_of, origin_of

Loader = TypeVar("Loader", bound=Callable[[Path], Task | Sequence[Task] | TaskSequence])


@dataclass(frozen=True)
class Entry:
    description: str
    network: str
    load: Callable[[str, str, Path], TaskSequence]
    """Takes the data set's name, its network's name and the data folder."""
    embedded: bool = False
    origin: str = f"{__name__}:Entry"


DATASETS: Registry[Entry] = Registry("data set", group="fsdbench.datasets")


def register_dataset(
    name: str, *, network: str, loss: Loss | None = None, multi_head: bool = False
) -> Callable[[Loader], Loader]:
    """Decorator for a function that takes the data folder, and gives a `Task` or a list of them.

    It may give a `TaskSequence` instead, which states its own loss and heads.
    """
    DATASETS.require_name(name)

    def add(function: Loader) -> Loader:
        def load(name: str, network: str, data_dir: Path) -> TaskSequence:
            try:
                found: object = function(data_dir)
            except (Exception, SystemExit) as error:
                raise FsdError(f"The data set {name} failed to load: {describe(error)}") from error
            if isinstance(found, TaskSequence):
                if loss not in (None, found.loss) or (multi_head and not found.multi_head):
                    raise FsdError(f"Set the loss and heads of {name} on its TaskSequence.")
                return dataclasses.replace(found, name=name, network=network)
            tasks = [found] if isinstance(found, Task) else found
            if not (isinstance(tasks, Sequence) and tasks and all(type(t) is Task for t in tasks)):
                raise FsdError(
                    f"The data set {name} must return Task(inputs, labels) or a list of such, "
                    f"not this {type(found).__name__}."
                )
            return given_tasks(name, network, tasks, loss=loss, multi_head=multi_head)

        DATASETS.add(
            name, Entry(description_of(function), network, load, origin=origin_of(function))
        )
        return function

    return add


def load_dataset(name: str, data_dir: str | os.PathLike[str] | None = None) -> TaskSequence:
    """A data set from `data_dir`, by default `~/.cache/fsdbench`. Missing files are downloaded."""
    entry = DATASETS.find(name)
    if data_dir is None:
        data_dir = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fsdbench"
    return entry.load(name, entry.network, Path(data_dir).expanduser())


def _permuted_full(name: str, network: str, data_dir: Path) -> TaskSequence:
    digits = full_digits(data_dir)
    return permuted(_true_name(name, digits, OFFICIAL_FINGERPRINT), network, digits)


def _split_full(name: str, network: str, data_dir: Path, multi_head: bool) -> TaskSequence:
    digits = full_digits(data_dir)
    return paired(_true_name(name, digits, OFFICIAL_FINGERPRINT), network, digits, multi_head)


def _split_fashion(name: str, network: str, data_dir: Path) -> TaskSequence:
    clothes = full_fashion(data_dir)
    return paired(_true_name(name, clothes, FASHION_FINGERPRINT), network, clothes, True)


def _split_embedded(name: str, network: str, data_dir: Path, multi_head: bool) -> TaskSequence:
    return paired(name, network, embedded_digits(), multi_head)


def _true_name(name: str, digits: Digits, official: str) -> str:
    """MNIST and Fashion-MNIST share file names. Results on one must not pass for the other's."""
    return name if digits.fingerprint == official else f"{name}-unofficial-{digits.fingerprint[:8]}"


def _permuted_embedded(name: str, network: str, data_dir: Path) -> TaskSequence:
    return permuted(name, network, embedded_digits())


def _unpermuted(
    load: Callable[[str, str, Path], TaskSequence], name: str, network: str, data_dir: Path
) -> TaskSequence:
    return dataclasses.replace(load(name, network, data_dir), tasks=1)


def _turned_embedded(name: str, network: str, data_dir: Path) -> TaskSequence:
    return turned(name, network, embedded_digits())


DATASETS |= {
    "permuted-mnist": Entry("All of MNIST, pixels permuted per task.", "mlp-2x100", _permuted_full),
    "permuted-mnist-wide": Entry("The same, with a wider network.", "mlp-2x512", _permuted_full),
    "permuted-mnist-5k": Entry(
        "A stand-in from 5,000 embedded digits.", "mlp-2x100", _permuted_embedded, embedded=True
    ),
    "split-mnist": Entry(
        "MNIST in five pairs of digits; multi-head.",
        "mlp-2x256",
        partial(_split_full, multi_head=True),
    ),
    "split-mnist-5k": Entry(
        "A stand-in from the embedded digits.",
        "mlp-2x100",
        partial(_split_embedded, multi_head=True),
        embedded=True,
    ),
    "split-mnist-single-head": Entry(
        "The same pairs, with one head of ten classes.",
        "mlp-2x256",
        partial(_split_full, multi_head=False),
    ),
    "split-mnist-single-head-5k": Entry(
        "A stand-in from the embedded digits.",
        "mlp-2x100",
        partial(_split_embedded, multi_head=False),
        embedded=True,
    ),
    "split-fashion": Entry(
        "Fashion-MNIST in five pairs of classes; multi-head.", "mlp-2x256", _split_fashion
    ),
    "split-cifar": Entry(
        "CIFAR-10, then 50 classes of CIFAR-100 in tens; multi-head.", "cifar-cnn", split_cifar
    ),
    "turned-mnist-5k": Entry(
        "A stand-in for it: the embedded digits, turned per task; multi-head.",
        "small-cnn",
        _turned_embedded,
        embedded=True,
    ),
    "toy-curve": Entry(
        "Two stretches of one curve, for regression.", "mlp-2x100", toy_curve, embedded=True
    ),
    "toy-plane": Entry(
        "Five pairs of clusters in the plane; one head.", "mlp-2x100", toy_plane, embedded=True
    ),
    **{
        name: Entry(f"{known.title}; one task.", "mlp-2x128", uci_table)
        for name, known in KNOWN.items()
    },
    "housing-embedded": Entry(
        "A stand-in for those five: the embedded copy of housing.",
        "mlp-2x128",
        embedded_housing,
        embedded=True,
    ),
    "mnist": Entry("All of MNIST; one task.", "mlp-2x1024", partial(_unpermuted, _permuted_full)),
    "mnist-5k": Entry(
        "A stand-in from the embedded digits.",
        "mlp-2x100",
        partial(_unpermuted, _permuted_embedded),
        embedded=True,
    ),
}
