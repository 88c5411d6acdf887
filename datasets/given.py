"""Tasks that the user gives as arrays, and later ones derived from them if there is only one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fsdbench.datasets.readers.interface import Array
from fsdbench.datasets.tasks import IGNORED, Examples, Loss, Split, TaskSequence, fingerprint
from fsdbench.estimators import FsdError

Rearrangement: TypeAlias = Callable[[Array], Array]

MIN_EXAMPLES = 20
"""A task must leave some for training, for validation and for testing."""

_TASKS_WITH_DERIVED = 10
_TEST_SHARE = 0.2
# Fewer columns have too few orders to tell the tasks apart.
_MIN_UNMIRRORED = 4


class Task(NamedTuple):
    """One task's data, as tensors or arrays.

    Args:
        inputs: One row for each example.
        labels: Classes counted from 0, or real targets.
        test_inputs: Without them, a fifth of the examples is held out where a test is needed.
        test_labels: The labels of `test_inputs`.
    """

    inputs: Tensor | Array
    labels: Tensor | Array
    test_inputs: Tensor | Array | None = None
    test_labels: Tensor | Array | None = None


class _Arrays(NamedTuple):
    inputs: Array
    labels: Array


@dataclass(frozen=True, eq=False)
class GivenTasks(TaskSequence):
    """Task 1 is always whole. A later task without a test split holds out a fifth for one."""

    parts: list[dict[Split, _Arrays]]

    def examples(self, task: int, split: Split) -> Examples:
        return self._examples(task, split, hold_out=task > 1)

    def divided(self, task: int, split: Split) -> Examples:
        """Task 1 holds out the same fifth as the tasks derived from it."""
        return self._examples(task, split, hold_out=True)

    def _examples(self, task: int, split: Split, hold_out: bool) -> Examples:
        self.require(task, split)
        is_derived = task > len(self.parts)
        parts = self.parts[0 if is_derived else task - 1]
        inputs, labels = parts[split]
        if hold_out and not len(parts["test"].inputs):
            order = np.random.RandomState(0).permutation(len(parts["train"].inputs))
            held_out = round(_TEST_SHARE * len(order))
            rows = order[:held_out] if split == "test" else order[held_out:]
            inputs, labels = (array[rows] for array in parts["train"])
        if is_derived:
            inputs = rearrangement(parts["train"].inputs, task)(inputs)
        return Examples(torch.tensor(inputs), torch.tensor(labels))


def given_tasks(
    name: str,
    network: str,
    tasks: Sequence[Task],
    *,
    loss: Loss | None = None,
    multi_head: bool = False,
    titles: Sequence[str] = (),
) -> GivenTasks:
    """Check the arrays. From a single task, nine more are derived.

    With no `loss`, integer labels are classes and others are real targets. `titles` name the
    tasks in messages.
    """
    if loss not in (None, *get_args(Loss)):
        raise FsdError.unknown("loss", str(loss), get_args(Loss))
    titles = titles or [f"task {number} of {name}" for number in range(1, len(tasks) + 1)]
    parts = [_checked_splits(task, title) for task, title in zip(tasks, titles, strict=True)]
    first = parts[0]["train"]
    loss = loss or ("squared" if first.labels.dtype.kind == "f" else "cross-entropy")
    for title, splits in zip(titles, parts, strict=True):
        for split, part in splits.items():
            where = title if split == "train" else f"the test split of {title}"
            if _form(part) != _form(first):
                raise FsdError(f"There are {_form(part)} in {where}, but {_form(first)} in task 1.")
            splits[split] = _Arrays(part.inputs, _labels(part.labels, loss, where))
        if (splits["train"].labels == splits["train"].labels[:1]).all():
            raise FsdError(
                f"All examples in {title} have the same label: there is nothing to learn."
            )
    every = [part for splits in parts for part in splits.values()]
    classes = math.prod(first.labels.shape[1:])
    if loss == "cross-entropy":
        classes = 1 + max(int(part.labels.max(initial=0)) for part in every)
    notes = []
    if len(parts) == 1:
        distinct = count_distinct(first.inputs, _TASKS_WITH_DERIVED)
        how = describe_rearrangement(first.inputs)
        notes.append(f"Later tasks are derived from task 1: they {how}.")
        if distinct < _TASKS_WITH_DERIVED:
            notes.append(
                f"Only {distinct} of the {_TASKS_WITH_DERIVED} tasks differ, so continual learning "
                "will understate forgetting. Give later tasks of your own."
            )
    return GivenTasks(
        name,
        network,
        fingerprint(*(array for part in every for array in part)),
        math.prod(first.inputs.shape[1:]),
        classes,
        parts,
        tasks=len(parts) if len(parts) > 1 else _TASKS_WITH_DERIVED,
        shape=first.inputs.shape[1:],
        multi_head=multi_head,
        loss=loss,
        notes=tuple(notes),
    )


def _checked_splits(task: Task, title: str) -> dict[Split, _Arrays]:
    train = _checked_arrays(task.inputs, task.labels, title)
    if len(train.inputs) < MIN_EXAMPLES:
        raise FsdError(
            f"There are {len(train.inputs)} examples in {title}. "
            f"The experiments need {MIN_EXAMPLES} or more."
        )
    if task.test_inputs is None and task.test_labels is None:
        return {"train": train, "test": _Arrays(train.inputs[:0], train.labels[:0])}
    test = _checked_arrays(task.test_inputs, task.test_labels, f"the test split of {title}")
    return {"train": train, "test": test}


def _checked_arrays(inputs: object, labels: object, title: str) -> _Arrays:
    x, y = _array(inputs, f"inputs of {title}"), _array(labels, f"labels of {title}")
    if len(x) != len(y):
        raise FsdError(f"There are {len(x)} inputs in {title}, but {len(y)} labels.")
    return _Arrays(x[:, None] if x.ndim == 1 else x, y[:, 0] if y.shape[1:] == (1,) else y)


def _array(values: Any, title: str) -> Array:
    if isinstance(values, Tensor):
        values = values.detach().cpu().numpy()
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "biuf" or not values.ndim:
        kind = getattr(values, "dtype", type(values).__name__)
        raise FsdError(f"The {title} must be a numeric tensor or array of rows, not {kind}.")
    finite = np.isfinite(values).all(axis=tuple(range(1, values.ndim)))
    if not finite.all():
        raise FsdError(f"Row {finite.argmin()} of the {title} (counting from 0) is not finite.")
    return np.ascontiguousarray(values, values.dtype.newbyteorder("="))


def _form(part: _Arrays) -> str:
    kind = "real" if part.inputs.dtype.kind == "f" else "integer"
    inputs, labels = (array.shape[1:] for array in part)
    return f"{kind} inputs of shape {inputs} with labels of shape {labels}"


def _labels(labels: Array, loss: Loss, title: str) -> Array:
    if loss == "squared":
        return labels.astype(np.float64)
    labels = labels.astype(np.int64) if labels.dtype.kind == "b" else labels
    highest, allowed = (1, "0 or 1") if loss == "binary" else (2**31, "whole numbers from 0 up")
    given = labels[labels != IGNORED] if loss == "cross-entropy" and labels.ndim > 1 else labels
    if len(wrong := given[(given < 0) | (given > highest) | (given % 1 != 0)]):
        raise FsdError(
            f"The {loss} loss needs labels that are {allowed}, but {title} has {wrong[0]:g}. "
            "The squared loss takes any numbers."
        )
    return labels.astype(np.int64)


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


def next_token_task(tokens: Array, length: int) -> Task:
    """A long text as windows of one length, in which each token has the next as its label.

    The windows do not overlap. Tokens that do not fill a last one are left out.
    """
    used = max(0, len(tokens) - 1) // length * length
    return Task(tokens[:used].reshape(-1, length), tokens[1 : used + 1].reshape(-1, length))
