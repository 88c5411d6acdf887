"""From stored labels to class numbers, or to real-valued targets."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from fsdbench.datasets.readers.reading import Array, listed
from fsdbench.estimators import FsdError


def convert_labels(
    path: Path, splits: list[Array], dtype: DTypeLike, known: Sequence[str] = ()
) -> tuple[list[Array], list[str], list[str]]:
    """Each split's labels, the names of the classes, and notes for the user.

    Whole numbers and names become int64, and other numbers `dtype`. The splits are converted
    together, so that a class has one number in all of them. `known` are the classes of an earlier
    file, which keep their numbers if this one has any of them.
    """
    if len({(split.shape[1:], split.dtype.kind in "US") for split in splits}) > 1:
        raise FsdError(f"The training and test labels in {path} differ in shape or type.")
    labels, names, notes = np.concatenate(splits), [], []
    if labels.shape[1:] == (1,):
        labels = labels[:, 0]
    if labels.dtype.kind in "US":
        found, places = np.unique(labels, return_inverse=True)
        here = [
            n.decode(errors="backslashreplace") if isinstance(n, bytes) else str(n) for n in found
        ]
        names = here if set(here).isdisjoint(known) else list(dict.fromkeys([*known, *here]))
        numbers = {name: number for number, name in enumerate(names)}
        labels = np.array([numbers[name] for name in here])[places.reshape(labels.shape)]
        notes.append(f"Numbered {len(names)} classes from 0, in this order: {listed(names, 12)}.")
    elif not (finite := np.isfinite(labels).reshape(len(labels), -1).all(axis=1)).all():
        raise FsdError(f"Label {finite.argmin()} of {path} (counting from 0) is NaN or infinite.")
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        labels = labels.argmax(axis=1)
        notes.append("Turned one-hot labels into class numbers.")
    whole = labels.dtype.kind != "f" or (not (labels % 1).any() and abs(labels).max() < 2.0**15)
    if not whole:
        notes.append("The labels are real numbers, not classes.")
    labels = labels.astype(np.int64 if whole else dtype)
    return np.split(labels, np.cumsum([len(split) for split in splits])[:-1]), names, notes
