"""Split CIFAR: CIFAR-10, then CIFAR-100's first 50 fine labels in tens, with a head for each."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fsdbench.datasets.builtin.cifar import Cifar, Images, read_cifar
from fsdbench.datasets.tasks import Examples, Split, TaskSequence, fingerprint, from_bytes
from fsdbench.estimators import FsdError

_CLASSES = 10
_FEW = {"train": 2000, "test": 500}
_OFFICIAL_IMAGES = 60_000 + 30_000


@dataclass(frozen=True, eq=False)
class SplitImages(TaskSequence):
    """Pixels lie in [0, 1], with no augmentation."""

    parts: list[dict[Split, Images]]

    def examples(self, task: int, split: Split) -> Examples:
        self.require(task, split)
        return from_bytes(*self.parts[task - 1][split])


def split_cifar(name: str, network: str, data_dir: Path) -> SplitImages:
    """Results on anything but the official files get another name."""
    ten, hundred = read_cifar(10, data_dir), read_cifar(100, data_dir)
    parts = [_task(ten, 0), *(_task(hundred, first) for first in range(0, 50, _CLASSES))]
    groups = [images for part in parts for images in part.values()]
    content = fingerprint(*(array for images in groups for array in images))
    count = sum(len(images.labels) for images in groups)
    notes: tuple[str, ...] = ()
    if not (ten.official and hundred.official):
        name += f"-{'subset' if count < _OFFICIAL_IMAGES else 'unofficial'}-{content[:8]}"
        notes = (
            f"Read {count:,} images from {ten.path.name} and {hundred.path.name}, "
            f"{len(groups[0].labels):,} of them for training on task 1. "
            f"The official files have {_OFFICIAL_IMAGES:,} and 50,000.",
        )
    return SplitImages(
        name,
        network,
        content,
        3 * 32 * 32,
        _CLASSES,
        parts,
        tasks=len(parts),
        shape=(3, 32, 32),
        multi_head=True,
        notes=notes,
    )


def few_cifar(name: str, network: str, data_dir: Path) -> SplitImages:
    """Some images of the first two tasks, for a network that is dear to run."""
    whole = split_cifar(name, network, data_dir)
    parts = [
        {split: _some(images, _FEW[split]) for split, images in part.items()}
        for part in whole.parts[:2]
    ]
    note = (
        f"Each of two tasks has {_FEW['train']:,} training images and {_FEW['test']} test images."
    )
    return replace(whole, parts=parts, tasks=2, notes=(note,))


def _some(images: Images, count: int) -> Images:
    rows = np.random.RandomState(0).permutation(len(images.labels))[:count]
    return Images(images.pixels[rows], images.labels[rows])


def _task(cifar: Cifar, first: int) -> dict[Split, Images]:
    def pick(images: Images, split: Split) -> Images:
        if len(absent := np.setdiff1d(range(first, first + _CLASSES), images.labels)):
            raise FsdError(
                f"{cifar.path} has no {split} image with the label {absent[0]}. Split CIFAR needs "
                "all ten labels of CIFAR-10, and CIFAR-100's fine labels 0 to 49."
            )
        rows = (first <= images.labels) & (images.labels < first + _CLASSES)
        return Images(np.ascontiguousarray(images.pixels[rows]), images.labels[rows] - first)

    return {"train": pick(cifar.train, "train"), "test": pick(cifar.test, "test")}
