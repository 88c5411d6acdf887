import numpy as np
import pytest
import torch

from fsdbench.datasets import Task
from fsdbench.datasets.given import given_tasks
from fsdbench.estimators import FsdError

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.random((50, 6)) * [1, 10, 100, 1000, 1, 0], np.arange(50)


def tasks(*given, **options):
    return given_tasks("mine", "mlp-2x100", [Task(*task) for task in given], **options)


def whole(data, task):
    """Both splits, in the order of their labels."""
    parts = [data.examples(task, split) for split in ("train", "test")]
    inputs, labels = (torch.cat(column) for column in zip(*parts, strict=True))
    return inputs[labels.argsort()].numpy()


def test_task_1_stays_whole_and_later_tasks_give_up_a_test_split():
    data = tasks((X, Y), (-X, Y), (X, Y, X[:3], Y[:3]))
    sizes = [[len(data.examples(t, s).labels) for s in ("train", "test")] for t in (1, 2, 3)]
    assert (data.tasks, sizes) == (3, [[50, 0], [40, 10], [50, 3]])
    assert np.array_equal(whole(data, 2), -X)


@pytest.mark.parametrize("columns", [1, 2, 6])
def test_derived_columns_keep_their_ranges_and_all_information(columns):
    data, first = tasks((X[:, :columns], Y)), X[:, :columns]
    second = whole(data, 2)
    assert np.allclose([second.min(0), second.max(0)], [first.min(0), first.max(0)])
    assert not np.allclose(second, first)
    varying = min(columns, 5)
    links = np.corrcoef(first[:, :varying].T, second[:, :varying].T)[:varying, varying:]
    assert np.allclose(abs(links).max(1), 1)


@pytest.mark.parametrize(
    "inputs", [X, RANDOM.random((50, 3, 4, 4)), RANDOM.integers(9, size=(50, 7))], ids=np.ndim
)
def test_a_derived_task_treats_both_splits_alike_and_differs_from_the_next(inputs):
    data = tasks((inputs, Y, inputs[:5], Y[:5]))
    second = data.examples(2, "train").inputs
    assert torch.equal(data.examples(2, "test").inputs, second[:5])
    assert not torch.equal(data.examples(3, "train").inputs, second)


def test_derived_images_keep_their_colours_and_tokens_their_padding():
    images, ids = RANDOM.random((50, 3, 4, 4)), 3 * RANDOM.integers(9, size=(50, 7))
    first, second = (x.reshape(150, 16) for x in (images, whole(tasks((images, Y)), 2)))
    assert np.array_equal(np.unique(first, axis=1), np.unique(second, axis=1))
    exchanged = whole(tasks((ids, Y)), 2)
    assert np.array_equal(exchanged == 0, ids == 0)
    assert set(exchanged.flat) == set(ids.flat)
    assert len(set(zip(ids.flat, exchanged.flat, strict=True))) == 9


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([(X, Y[1:])], "50 inputs in task 1 of mine, but 49 labels"),
        ([(X, Y - 1)], "has -1"),
        ([(X, 0 * Y)], "same label"),
        ([(X.tolist(), Y)], "not list"),
        ([(X, Y, X)], "labels of the test split"),
        ([(np.where(Y[:, None] == 7, np.nan, X), Y)], "Row 7"),
        ([(X, Y), (X[:, 1:], Y)], r"shape \(5,\).* in task 2"),
        ([(0 * X, Y)], "0 columns that vary"),
    ],
)
def test_faults_are_named(given, message):
    with pytest.raises(FsdError, match=message):
        tasks(*given)


@pytest.mark.parametrize(("columns", "distinct"), [(1, [2]), (2, [3]), (5, [])])
def test_a_note_says_where_derived_tasks_repeat(columns, distinct):
    notes = tasks((X[:, :columns], Y)).notes
    assert [int(note.split()[1]) for note in notes if "tasks differ" in note] == distinct
