import pytest
import torch

from fsdbench.datasets import load_dataset


def test_the_toy_curves_tasks_lie_apart_on_one_curve():
    data = load_dataset("toy-curve")
    left, right = (data.examples(task, "train") for task in (1, 2))
    assert left.inputs.max() < 0 < right.inputs.min()
    for x, y in (left, right):
        assert (y - torch.sin(4 * x) - x / 2).std() == pytest.approx(0.05, rel=0.2)
    assert not torch.equal(left.inputs, data.examples(1, "test").inputs)
