"""The data sets by name."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from fsdbench.datasets.builtin.cifar import few_cifar, split_cifar
from fsdbench.datasets.builtin.mnist import (
    Digits,
    DigitTasks,
    PairedDigits,
    PermutedDigits,
    RotatedDigits,
    embedded_digits,
    full_digits,
    full_fashion,
)
from fsdbench.datasets.builtin.prose import gpt2_text, gpt2_three_texts, text_small, text_tiny
from fsdbench.datasets.builtin.toys import toy_curve, toy_plane
from fsdbench.datasets.builtin.uci import TABLES, embedded_housing, uci_table
from fsdbench.datasets.given import Task, given_tasks
from fsdbench.datasets.tasks import Examples, Loss, Split, TaskSequence
from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.errors import describe
from fsdbench.estimators.basics.registry import Registry, description_of, origin_of

Loader = TypeVar("Loader", bound=Callable[[Path], Task | Sequence[Task] | TaskSequence])


@dataclass(frozen=True)
class RegisteredDataset:
    description: str
    network: str
    load: Callable[[str, str, Path], TaskSequence]
    """Takes the data set's name, its network's name and the data folder."""
    embedded: bool = False
    placeholder: Callable[[str, str], TaskSequence] | None = None
    """Takes the two names, and stands in for data that a dry run would have to download."""
    origin: str = f"{__name__}:RegisteredDataset"


DATASETS: Registry[RegisteredDataset] = Registry("data set", group="fsdbench.datasets")


def register_dataset(
    name: str, *, network: str, loss: Loss | None = None, multi_head: bool = False
) -> Callable[[Loader], Loader]:
    """Decorator for a function that takes the data folder, and gives a `Task` or a list of them.

    It may give a `TaskSequence` instead, which states its own loss and heads.

    Args:
        name: What `--dataset` and `load_dataset` call the data set.
        network: The name of the registered network to train on it.
        loss: By default cross-entropy for integer labels, and squared for others.
        multi_head: Whether each task has outputs of its own.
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
            name,
            RegisteredDataset(description_of(function), network, load, origin=origin_of(function)),
        )
        return function

    return add


def load_dataset(name: str, data_dir: str | os.PathLike[str] | None = None) -> TaskSequence:
    """Read a registered data set. Missing files are downloaded.

    Args:
        name: One of `DATASETS`.
        data_dir: The folder with the files, by default `~/.cache/fsdbench`.
    """
    entry = DATASETS.find(name)
    if data_dir is None:
        data_dir = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fsdbench"
    return entry.load(name, entry.network, Path(data_dir).expanduser())


@dataclass(frozen=True, eq=False)
class Placeholder(TaskSequence):
    """A data set's size without its examples, to plan a run before any download.

    Its examples are zeros, and take no memory. No job may run on it.
    """

    rows: tuple[int, ...]
    """The training examples of task 1, and of each later task if that differs."""

    def examples(self, task: int, split: Split) -> Examples:
        self.require(task, split)
        rows = self.rows[0 if task == 1 else -1] // (1 if split == "train" else 6)
        is_real = self.loss == "squared"
        labels = torch.zeros(rows, 1) if is_real else torch.arange(rows) % self.classes
        return Examples(torch.zeros(()).expand(rows, *self.input_shape), labels)


def _placeholder(
    features: int, classes: int, *rows: int, **settings: Any
) -> Callable[..., TaskSequence]:
    return lambda name, network: Placeholder(name, network, "", features, classes, rows, **settings)


def _on_digits(
    kind: type[DigitTasks],
    description: str,
    network: str,
    read: Callable[[Path], Digits] | None = None,
    *,
    classes: int = 10,
    rows: int = 60_000,
    **settings: Any,
) -> RegisteredDataset:
    """Tasks on the digits from `read`, or else the embedded ones. `rows` is a task's full size."""

    def load(name: str, network: str, data_dir: Path) -> TaskSequence:
        digits = read(data_dir) if read else embedded_digits()
        name += digits.suffix
        return kind(name, network, digits.fingerprint, 28 * 28, classes, digits, **settings)

    size = _placeholder(28 * 28, classes, rows, **settings)
    return RegisteredDataset(description, network, load, read is None, size if read else None)


_permuted = partial(_on_digits, PermutedDigits)
_split = partial(_on_digits, PairedDigits, rows=12_000, classes=2, tasks=5, multi_head=True)
_single_head = partial(_split, classes=10, multi_head=False)
_STAND_IN = "A stand-in from the embedded digits."

DATASETS |= {
    "permuted-mnist": _permuted(
        "All of MNIST, pixels permuted per task.", "mlp-2x100", full_digits
    ),
    "permuted-mnist-wide": _permuted("The same, with a wider network.", "mlp-2x512", full_digits),
    "permuted-mnist-5k": _permuted("A stand-in from 5,000 embedded digits.", "mlp-2x100"),
    "split-mnist": _split("MNIST in five pairs of digits; multi-head.", "mlp-2x256", full_digits),
    "split-mnist-5k": _split(_STAND_IN, "mlp-2x100"),
    "split-mnist-single-head": _single_head(
        "The same pairs, with one head of ten classes.", "mlp-2x256", full_digits
    ),
    "split-mnist-single-head-5k": _single_head(_STAND_IN, "mlp-2x100"),
    "split-fashion": _split(
        "Fashion-MNIST in five pairs of classes; multi-head.", "mlp-2x256", full_fashion
    ),
    "split-cifar": RegisteredDataset(
        "CIFAR-10, then 50 classes of CIFAR-100 in tens; multi-head.",
        "cifar-cnn",
        split_cifar,
        placeholder=_placeholder(
            3072, 10, 50_000, 5000, tasks=6, shape=(3, 32, 32), multi_head=True
        ),
    ),
    "turned-mnist-5k": _on_digits(
        RotatedDigits,
        "A stand-in for it: the embedded digits, turned per task; multi-head.",
        "small-cnn",
        tasks=6,
        shape=(1, 28, 28),
        multi_head=True,
    ),
    "resnet-cifar": RegisteredDataset(
        "Part of Split CIFAR's first two tasks, for a pretrained ResNet-18.",
        "resnet-18",
        few_cifar,
        placeholder=_placeholder(3072, 10, 2000, tasks=2, shape=(3, 32, 32), multi_head=True),
    ),
    "text-tiny": RegisteredDataset(
        "Python's manual, then its code, as bytes.", "transformer-1x32", text_tiny, embedded=True
    ),
    "text-small": RegisteredDataset(
        "WikiText-2, then Shakespeare, as bytes.", "transformer-2x64", text_small
    ),
    "gpt2-text": RegisteredDataset(
        "The same texts, for a pretrained distilgpt2.", "distilgpt2", gpt2_text
    ),
    "gpt2-three-texts": RegisteredDataset(
        "Those two, and sentences from film reviews.", "distilgpt2", gpt2_three_texts
    ),
    "toy-curve": RegisteredDataset(
        "Two stretches of one curve, for regression.", "mlp-2x100", toy_curve, embedded=True
    ),
    "toy-plane": RegisteredDataset(
        "Five pairs of clusters in the plane; one head.", "mlp-2x100", toy_plane, embedded=True
    ),
    **{
        name: RegisteredDataset(
            f"{table.title}; one task.",
            "mlp-2x128",
            uci_table,
            placeholder=_placeholder(table.inputs, 1, table.rows, tasks=1, loss="squared"),
        )
        for name, table in TABLES.items()
    },
    "housing-embedded": RegisteredDataset(
        "A stand-in for those five: the embedded copy of housing.",
        "mlp-2x128",
        embedded_housing,
        embedded=True,
    ),
    "mnist": _permuted("All of MNIST; one task.", "mlp-2x1024", full_digits, tasks=1),
    "mnist-5k": _permuted(_STAND_IN, "mlp-2x100", tasks=1),
}
