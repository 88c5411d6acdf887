"""The split sequences and the toys."""

import numpy as np
import pytest
import torch
from digits import REAL_DATA, idx, needs_real_data, write_digits

from fsdbench.datasets import load_dataset
from fsdbench.datasets.builtin import mnist
from fsdbench.estimators import FsdError


@pytest.mark.parametrize(("name", "modulus"), [("split-mnist", 2), ("split-mnist-single-head", 10)])
def test_each_task_has_one_pair_of_digits(tmp_path, name, modulus):
    images, labels = write_digits(tmp_path, train=100, test=100)
    data = load_dataset(name, tmp_path)
    assert (data.tasks, data.outputs, data.multi_head) == (5, 10, modulus == 2)
    assert data.name.startswith(f"{name}-unofficial-")
    for task, pair in enumerate([(0, 1), (2, 3), (4, 5), (6, 7), (8, 9)], 1):
        rows, found = np.isin(labels, pair), data.examples(task, "train")
        assert np.array_equal((255 * found.inputs).round(), images[rows].reshape(-1, 784))
        assert np.array_equal(found.labels, labels[rows] % modulus)


def test_a_missing_class_is_named(tmp_path):
    write_digits(tmp_path, train=100, test=9)
    (tmp_path / mnist.FILES[3]).write_bytes(idx(np.uint8([0, 1, 2, 3, 4, 5, 6, 8, 9])))
    with pytest.raises(FsdError, match="no test image is a 7"):
        load_dataset("split-mnist", tmp_path)


def test_mnists_files_are_never_taken_for_fashion(tmp_path, monkeypatch):
    write_digits(tmp_path, train=100, test=100)
    write_digits(tmp_path / "package", train=110, test=100)
    monkeypatch.setattr(mnist, "DEBIAN_FASHION", tmp_path / "package")
    assert len(mnist.full_fashion(tmp_path).train_labels) == 110
    write_digits(tmp_path / "FashionMNIST/raw", train=120, test=100)
    assert len(mnist.full_fashion(tmp_path).train_labels) == 120
    assert load_dataset("split-fashion", tmp_path).name.startswith("split-fashion-unofficial-")


def test_fashion_that_cannot_be_had_names_its_folder(tmp_path, monkeypatch):
    def offline(*_, **__):
        raise RuntimeError("offline")

    monkeypatch.setattr(mnist, "DEBIAN_FASHION", tmp_path / "absent")
    monkeypatch.setattr("torchvision.datasets.FashionMNIST", offline)
    with pytest.raises(FsdError, match=r"FashionMNIST is not in .*FashionMNIST/raw"):
        load_dataset("split-fashion", tmp_path)


@needs_real_data
def test_the_real_split_mnist():
    data = load_dataset("split-mnist", REAL_DATA)
    sizes = [len(data.examples(task, "train").labels) for task in range(1, 6)]
    assert (data.name, sizes) == ("split-mnist", [12665, 12089, 11263, 12183, 11800])


@pytest.mark.skipif(not mnist.DEBIAN_FASHION.is_dir(), reason="needs dataset-fashion-mnist")
def test_the_real_split_fashion(tmp_path):
    data = load_dataset("split-fashion", tmp_path)
    assert (data.name, len(data.examples(5, "test").labels)) == ("split-fashion", 2000)


def test_the_toy_curves_tasks_lie_apart_on_one_curve():
    data = load_dataset("toy-curve")
    left, right = (data.examples(task, "train") for task in (1, 2))
    assert left.inputs.max() < 0 < right.inputs.min()
    for x, y in (left, right):
        assert (y - torch.sin(4 * x) - x / 2).std() == pytest.approx(0.05, rel=0.2)
    assert not torch.equal(left.inputs, data.examples(1, "test").inputs)
