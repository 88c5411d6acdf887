"""The data sets by name."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fsdbench.datasets.mnist import OFFICIAL_FINGERPRINT, embedded_digits, full_digits
from fsdbench.datasets.permuted import permuted
from fsdbench.datasets.split_cifar import split_cifar
from fsdbench.datasets.tasks import TaskSequence
from fsdbench.datasets.turned import turned
from fsdbench.estimators import FsdError


@dataclass(frozen=True)
class Entry:
    description: str
    network: str
    load: Callable[[str, str, Path], TaskSequence]
    """Takes the data set's name, its network's name and the data folder."""
    embedded: bool = False


def _permuted_full(name: str, network: str, data_dir: Path) -> TaskSequence:
    digits = full_digits(data_dir)
    if digits.fingerprint != OFFICIAL_FINGERPRINT:
        # Fashion-MNIST has the same file names. Results on other data must not pass for MNIST's.
        name = f"{name}-unofficial-{digits.fingerprint[:8]}"
    return permuted(name, network, digits)


def _permuted_embedded(name: str, network: str, data_dir: Path) -> TaskSequence:
    return permuted(name, network, embedded_digits())


def _turned_embedded(name: str, network: str, data_dir: Path) -> TaskSequence:
    return turned(name, network, embedded_digits())


DATASETS = {
    "permuted-mnist": Entry("All of MNIST, pixels permuted per task.", "mlp-2x100", _permuted_full),
    "permuted-mnist-wide": Entry("The same, with a wider network.", "mlp-2x512", _permuted_full),
    "permuted-mnist-5k": Entry(
        "A stand-in from 5,000 embedded digits.", "mlp-2x100", _permuted_embedded, embedded=True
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
}


def load_dataset(name: str, data_dir: str | os.PathLike[str] | None = None) -> TaskSequence:
    """A data set from `data_dir`, by default `~/.cache/fsdbench`. Missing files are downloaded."""
    if name not in DATASETS:
        raise FsdError.unknown("data set", name, DATASETS)
    if data_dir is None:
        data_dir = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fsdbench"
    entry = DATASETS[name]
    return entry.load(name, entry.network, Path(data_dir).expanduser())
