"""Later tasks for data that has only one: the same labels, on rearranged inputs."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from fsdbench.datasets.readers.reading import Array
from fsdbench.estimators import FsdError

Rearrangement: TypeAlias = Callable[[Array], Array]

# Fewer columns have too few orders to tell the tasks apart.
_MIN_UNMIRRORED = 4


def describe_rearrangement(inputs: Array) -> str:
    if inputs.dtype.kind != "f":
        return "exchange the token ids that occur, but for 0"
    if inputs.ndim > 3:
        return "permute the pixels, alike in all channels"
    if inputs[0].size == 1:
        return "mirror the one column within its range"
    return "permute the columns, each rescaled to the range of its new place"


def count_distinct(inputs: Array, tasks: int) -> int:
    """A few columns, pixels or token ids have fewer arrangements than there are tasks."""
    some = inputs[:: max(1, len(inputs) // 200)]
    later = (rearrangement(inputs, task)(some) for task in range(2, tasks + 1))
    return len({rows.tobytes() for rows in (some, *later)})


def rearrangement(inputs: Array, task: int) -> Rearrangement:
    """What turns task 1's training `inputs`, or its test inputs, into those of `task`.

    The labels stay. As in Permuted MNIST, a task's arrangement does not depend on a run's seed.
    """
    # RandomState's stream is frozen, so the tasks are the same with every NumPy.
    random = np.random.RandomState(task - 1)
    if inputs.dtype.kind != "f":
        return _exchange_tokens(inputs, random)
    if inputs.ndim > 3:
        order = _another_order(inputs[0, 0].size, "pixel positions", random)
        return lambda x: x.reshape(*x.shape[:2], -1).take(order, axis=2).reshape(x.shape)
    return _permute_columns(inputs.reshape(len(inputs), -1), random)


def _exchange_tokens(inputs: Array, random: np.random.RandomState) -> Rearrangement:
    """0 and −1 stay, since they are usually the padding."""
    ids = np.setdiff1d(inputs, [0, -1])
    others = ids[_another_order(len(ids), "token ids beside 0", random)]

    def exchange(x: Array) -> Array:
        places = np.searchsorted(ids[:-1], x)
        return np.where(ids[places] == x, others[places], x).astype(x.dtype)

    return exchange


def _permute_columns(table: Array, random: np.random.RandomState) -> Rearrangement:
    """Constant columns stay. Of just a few columns, one is also mirrored within its range."""
    low, span = table.min(axis=0), np.ptp(table, axis=0)
    varying = np.flatnonzero(span)
    sources, mirrored = varying, np.zeros(len(varying), bool)
    if len(varying) != 1:
        sources = varying[_another_order(len(varying), "columns that vary", random)]
    if len(varying) < _MIN_UNMIRRORED:
        mirrored[random.randint(len(varying))] = True

    def permute(x: Array) -> Array:
        rows = x.reshape(len(x), -1).copy()
        shares = (rows[:, sources] - low[sources]) / span[sources]
        rows[:, varying] = low[varying] + np.where(mirrored, 1 - shares, shares) * span[varying]
        return rows.reshape(x.shape)

    return permute


def _another_order(count: int, things: str, random: np.random.RandomState) -> NDArray[np.int64]:
    if count < 2:
        raise FsdError(
            f"Later tasks cannot be derived from inputs with {count} {things}. "
            "Give a second task of your own."
        )
    while ((order := random.permutation(count)) == np.arange(count)).all():
        pass
    return order
