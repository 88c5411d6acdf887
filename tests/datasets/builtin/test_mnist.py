import gzip
import hashlib

import numpy as np
import pytest
import torch
from digits import REAL_DATA, idx, needs_real_data, write_digits
from torchvision.datasets import MNIST

from fsdbench.datasets import load_dataset
from fsdbench.datasets.builtin.mnist import FILES
from fsdbench.estimators import FsdError


@pytest.fixture(autouse=True)
def mirror(local_site, monkeypatch):
    """The folder behind a local server, which stands in for torchvision's mirrors."""
    served, url = local_site
    monkeypatch.setattr(MNIST, "mirrors", [url])
    return served


def compress(folder):
    for name in FILES:
        (folder / f"{name}.gz").write_bytes(gzip.compress((folder / name).read_bytes()))
        (folder / name).unlink()


def assert_holds(data, images, labels):
    inputs, found = data.examples(1, "train")
    assert torch.equal(inputs, torch.tensor(images).flatten(1) / 255)
    assert found.tolist() == labels.tolist()


def test_the_embedded_digits_are_split_within_each_class():
    data = load_dataset("permuted-mnist-5k")
    train, test = data.examples(1, "train"), data.examples(1, "test")
    assert train.labels.bincount().tolist() == [400] * 10
    assert test.labels.bincount().tolist() == [100] * 10
    assert len(torch.cat([train.inputs, test.inputs]).unique(dim=0)) == 5000
    assert len(train.labels[:64].unique()) == 10, "the rows are no longer sorted by label"
    assert (train.inputs.min(), train.inputs.max()) == (0, 1)


def test_a_task_permutes_training_and_test_pixels_alike():
    data = load_dataset("permuted-mnist-5k")
    first, second, third = (
        torch.cat([data.examples(task, split).inputs for split in ("train", "test")])
        for task in (1, 2, 3)
    )
    assert torch.equal(first.unique(dim=1), second.unique(dim=1))
    assert not torch.equal(first, second)
    assert not torch.equal(second, third)
    with pytest.raises(FsdError, match="tasks 1 to 10"):
        data.examples(0, "train")


@needs_real_data
def test_the_full_set_equals_torchvisions_reading():
    data, reference = load_dataset("permuted-mnist", REAL_DATA), MNIST(REAL_DATA)
    assert data.name == "permuted-mnist"
    assert_holds(data, reference.data.numpy(), reference.targets)
    assert len(data.examples(1, "test").labels) == 10_000


@pytest.mark.parametrize("gzipped", [False, True])
@pytest.mark.parametrize("place", ["MNIST/raw", "MNIST", "raw", "."])
def test_files_are_found_and_other_data_gets_another_name(tmp_path, place, gzipped):
    arrays = write_digits(tmp_path / place)
    if gzipped:
        compress(tmp_path / place)
    data = load_dataset("permuted-mnist", tmp_path)
    assert_holds(data, *arrays)
    assert data.name.startswith("permuted-mnist-unofficial-")


@pytest.mark.parametrize(
    ("index", "damage", "message"),
    [
        (0, lambda content: content[:-5], "is damaged"),
        (0, lambda content: content[:6], "is damaged"),
        (0, lambda content: content + b"\n", "is damaged"),
        (0, lambda content: gzip.compress(content)[:-20], "Cannot read"),
        (0, lambda content: b"<html>Not found</html>", "not an IDX file"),
        (0, lambda content: b"", "not an IDX file"),
        (2, lambda content: idx(np.zeros((10, 32, 32), np.uint8)), "28×28"),
        (1, lambda content: idx(np.zeros(10, np.uint8)), "30 images"),
        (1, lambda content: content[:-1] + b"\x0b", "label 11"),
    ],
)
def test_a_bad_file_is_named(tmp_path, index, damage, message):
    write_digits(tmp_path)
    path = tmp_path / FILES[index]
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(FsdError, match=message) as error:
        load_dataset("permuted-mnist", tmp_path)
    assert str(path) in str(error.value)


def test_missing_files_are_downloaded(tmp_path, mirror, monkeypatch):
    arrays = write_digits(mirror)
    compress(mirror)
    resources = [
        (path.name, hashlib.md5(path.read_bytes()).hexdigest()) for path in mirror.iterdir()
    ]
    monkeypatch.setattr(MNIST, "resources", resources)
    assert_holds(load_dataset("permuted-mnist", tmp_path / "new"), *arrays)
    assert sorted(path.name for path in (tmp_path / "new/MNIST/raw").iterdir()) == sorted(FILES)


def test_a_failed_download_names_the_folder_and_the_missing_file(tmp_path):
    raw = tmp_path / "MNIST" / "raw"
    write_digits(raw)
    (raw / FILES[3]).unlink()
    with pytest.raises(FsdError, match=f"download failed.*: {FILES[3]}.$") as error:
        load_dataset("permuted-mnist", tmp_path)
    assert str(raw) in str(error.value)
    assert len(list(raw.iterdir())) == 3
