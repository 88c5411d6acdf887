"""Tasks that the user gives as arrays, in files or from a plugin."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from fsdbench.datasets.derived import count_distinct, describe_rearrangement, rearrangement
from fsdbench.datasets.readers.reading import Array
from fsdbench.datasets.tasks import IGNORED, Examples, Loss, Split, TaskSequence, fingerprint
from fsdbench.estimators import FsdError

MIN_EXAMPLES = 20
"""A task must leave some for training, for validation and for testing."""

_TASKS_WITH_DERIVED = 10
_TEST_SHARE = 0.2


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
