"""Split CIFAR: CIFAR-10, then CIFAR-100's first 50 fine labels in tens, with a head for each."""

import re
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fsdbench.datasets.builtin.downloads import downloading
from fsdbench.datasets.readers.arrays import read_named_array
from fsdbench.datasets.tasks import Examples, Split, TaskSequence, fingerprint, from_bytes
from fsdbench.estimators import FsdError

_CLASSES = 10
_FEW = {"train": 2000, "test": 500}
_OFFICIAL_IMAGES = 60_000 + 30_000
# Of each class, in each task's training and test split.
_OFFICIAL_COUNTS = [5000, 1000, *[500, 100] * 5]


class Images(NamedTuple):
    pixels: NDArray[np.uint8]
    """N×3×32×32."""
    labels: NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Cifar:
    train: Images
    test: Images
    path: Path
    official: bool
    """Whether the files have the published checksums."""


def _read_cifar(classes: Literal[10, 100], data_dir: Path) -> Cifar:
    """The official folder, else its archive, else a `cifar10*.npz` or `cifar100*.npz` file.

    With none of them, the official files are downloaded. A damaged source is an error: the next
    one is never tried in its place.
    """
    from torchvision import datasets

    kind = getattr(datasets, f"CIFAR{classes}")
    if (data_dir / kind.base_folder).exists():
        return _from_folder(kind, data_dir, data_dir / kind.base_folder)
    if (data_dir / kind.filename).exists():
        return _from_archive(kind, data_dir / kind.filename)
    pattern = re.compile(rf"cifar[-_]?{classes}(\D.*)?\.npz", re.IGNORECASE)
    found = sorted(path for path in data_dir.glob("*") if pattern.fullmatch(path.name))
    if len(found) > 1:
        names = " and ".join(path.name for path in found)
        raise FsdError(f"{names} in {data_dir} could each be CIFAR-{classes}. Leave one there.")
    if found:
        train, test = (_from_npz(found[0], split, classes) for split in ("train", "test"))
        return Cifar(train, test, found[0], official=False)
    files = [kind.filename, f"{kind.base_folder}/", f"cifar{classes}.npz"]
    with downloading(f"CIFAR-{classes}", data_dir, "one of these there", files) as scratch:
        kind(scratch, download=True)
        (scratch / kind.base_folder).rename(data_dir / kind.base_folder)
    return _from_folder(kind, data_dir, data_dir / kind.base_folder)


def _from_folder(kind: Any, root: Path, shown: Path) -> Cifar:
    """The files are pickles. torchvision opens them only once their checksums are right."""
    from torchvision.datasets.utils import check_integrity

    meta = (kind.meta["filename"], kind.meta["md5"])
    for name, md5 in (*kind.train_list, *kind.test_list, meta):
        if not check_integrity(root / kind.base_folder / name, md5):
            raise FsdError(
                f"{shown / name} is missing, or is not the official file. "
                f"Replace it, or remove {shown} to have it downloaded."
            )
    train, test = (
        Images(part.data.transpose(0, 3, 1, 2), np.array(part.targets, np.int64))
        for part in (kind(root, train=True), kind(root, train=False))
    )
    return Cifar(train, test, shown, official=True)


def _from_archive(kind: Any, archive: Path) -> Cifar:
    from torchvision.datasets.utils import check_integrity, extract_archive

    if not check_integrity(archive, kind.tgz_md5):
        raise FsdError(
            f"{archive} is damaged, or is not the official archive. "
            "Replace it, or remove it to have it downloaded."
        )
    # Unpacked elsewhere, since the data folder may be read-only.
    with tempfile.TemporaryDirectory() as scratch:
        extract_archive(archive, scratch)
        return _from_folder(kind, Path(scratch), archive)


def _from_npz(path: Path, split: str, classes: int) -> Images:
    pixels, labels = (read_named_array(path, f"{part}_{split}") for part in "xy")
    if pixels.dtype != np.uint8 or pixels.shape[1:] not in ((32, 32, 3), (3, 32, 32)):
        raise FsdError(
            f"x_{split} in {path} must be uint8, N×32×32×3 or N×3×32×32, "
            f"but is {pixels.dtype} of shape {pixels.shape}."
        )
    if labels.dtype.kind not in "iu" or labels.shape not in ((len(pixels),), (len(pixels), 1)):
        raise FsdError(
            f"y_{split} in {path} must hold an integer for each of {len(pixels)} images, "
            f"but is {labels.dtype} of shape {labels.shape}."
        )
    if len(outside := labels[(labels < 0) | (labels >= classes)]):
        raise FsdError(
            f"y_{split} in {path} holds the label {outside[0]}, "
            f"but CIFAR-{classes} has labels 0 to {classes - 1}."
        )
    channels_first = pixels if pixels.shape[1] == 3 else pixels.transpose(0, 3, 1, 2)
    return Images(channels_first, labels.ravel().astype(np.int64))


@dataclass(frozen=True, eq=False)
class SplitImages(TaskSequence):
    """Pixels lie in [0, 1], with no augmentation."""

    parts: list[dict[Split, Images]]

    def examples(self, task: int, split: Split) -> Examples:
        self.require(task, split)
        return from_bytes(*self.parts[task - 1][split])


def split_cifar(name: str, network: str, data_dir: Path) -> SplitImages:
    """Results on anything but the official files get another name.

    It says `unofficial` only if each class of each split has the official number of images.
    """
    ten, hundred = _read_cifar(10, data_dir), _read_cifar(100, data_dir)
    parts = [_task(ten, 0), *(_task(hundred, first) for first in range(0, 50, _CLASSES))]
    groups = [images for part in parts for images in part.values()]
    content = fingerprint(*(array for images in groups for array in images))
    count = sum(len(images.labels) for images in groups)
    notes: tuple[str, ...] = ()
    if not (ten.official and hundred.official):
        counts = zip(groups, _OFFICIAL_COUNTS, strict=True)
        is_whole = all((np.bincount(images.labels) == each).all() for images, each in counts)
        name += f"-{'unofficial' if is_whole else 'subset'}-{content[:8]}"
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
