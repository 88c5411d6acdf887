import hashlib
import pickle
import shutil
import tarfile

import numpy as np
import pytest
import torch
from digits import REAL_DATA
from images import cifar_arrays, write_cifar
from torchvision.datasets import CIFAR10, CIFAR100

from fsdbench.datasets import load_dataset
from fsdbench.estimators import FsdError


@pytest.fixture(autouse=True)
def mirror(local_site, monkeypatch):
    """The folder behind a local server, which stands in for the official site."""
    served, url = local_site
    for kind in (CIFAR10, CIFAR100):
        monkeypatch.setattr(kind, "url", url + kind.filename)
    return served


@pytest.fixture
def official(mirror, monkeypatch):
    """Folders and archives of the official layout in the mirror, with torchvision's trust."""

    def dump(path, content):
        path.write_bytes(pickle.dumps(content))
        return [path.name, hashlib.md5(path.read_bytes()).hexdigest()]

    both = cifar_arrays(10), cifar_arrays(100)
    for kind, arrays, key in zip((CIFAR10, CIFAR100), both, ("labels", "fine_labels"), strict=True):
        (folder := mirror / kind.base_folder).mkdir()
        for split in ("train", "test"):
            rows = arrays[f"x_{split}"].transpose(0, 3, 1, 2).reshape(-1, 3072)
            path = folder / getattr(kind, f"{split}_list")[0][0]
            entry = dump(path, {"data": rows, key: arrays[f"y_{split}"].tolist()})
            monkeypatch.setattr(kind, f"{split}_list", [entry])
        _, md5 = dump(folder / kind.meta["filename"], {kind.meta["key"]: []})
        monkeypatch.setattr(kind, "meta", kind.meta | {"md5": md5})
        with tarfile.open(archive := mirror / kind.filename, "w:gz", compresslevel=1) as tar:
            tar.add(folder, folder.name)
        monkeypatch.setattr(kind, "tgz_md5", hashlib.md5(archive.read_bytes()).hexdigest())
    return both


def assert_holds(data, ten, hundred):
    for task, (arrays, first) in enumerate([(ten, 0), *((hundred, 10 * k) for k in range(5))], 1):
        for split in ("train", "test"):
            rows = arrays[f"y_{split}"] // 10 == first // 10
            inputs, labels = data.examples(task, split)
            assert torch.equal(inputs.movedim(1, 3), torch.tensor(arrays[f"x_{split}"][rows]) / 255)
            assert labels.tolist() == (arrays[f"y_{split}"][rows] - first).tolist()


@pytest.mark.parametrize("form", ["folders", "archives", "download"])
def test_the_official_files(official, mirror, tmp_path, form):
    (folder := tmp_path / "data").mkdir()
    for kind in (CIFAR10, CIFAR100):
        if form != "download":
            shutil.move(mirror / kind.filename, folder if form == "archives" else tmp_path)
        if form == "folders":
            shutil.move(mirror / kind.base_folder, folder)
    data = load_dataset("split-cifar", folder)
    assert (data.name, data.tasks, data.outputs) == ("split-cifar", 6, 60)
    assert_holds(data, *official)
    assert len(list(folder.iterdir())) == 2


@pytest.mark.parametrize("name", [f"{CIFAR100.base_folder}/test", CIFAR100.filename])
def test_a_damaged_official_file_is_named_and_nothing_stands_in(official, mirror, name):
    write_cifar(mirror)
    (mirror / name).write_bytes((mirror / name).read_bytes()[:-1])
    if name == CIFAR100.filename:
        shutil.rmtree(mirror / CIFAR100.base_folder)
    with pytest.raises(FsdError, match=f"{name} is .*not the official"):
        load_dataset("split-cifar", mirror)


def test_a_failed_download_names_the_folder_and_the_files(tmp_path):
    with pytest.raises(FsdError, match=r"data, and the download failed.*cifar-10-python\.tar\.gz"):
        load_dataset("split-cifar", tmp_path / "data")
    assert list((tmp_path / "data").iterdir()) == []


def test_npz_files_are_a_subset_named_after_its_content(tmp_path):
    ten, hundred = write_cifar(tmp_path)
    data = load_dataset("split-cifar", tmp_path)
    assert data.name.startswith("split-cifar-subset-")
    assert_holds(data, ten, hundred)
    relaid = {"x_train": ten["x_train"].transpose(0, 3, 1, 2), "y_test": ten["y_test"][:, None]}
    np.savez_compressed(tmp_path / "cifar10-few.npz", **ten | relaid)
    assert load_dataset("split-cifar", tmp_path).name == data.name
    np.savez(tmp_path / "cifar10-few.npz", **cifar_arrays(10, seed=1))
    assert load_dataset("split-cifar", tmp_path).name != data.name


def test_npz_files_are_whole_only_with_the_official_count_of_each_class(tmp_path, monkeypatch):
    ten, _ = write_cifar(tmp_path)
    data = load_dataset("split-cifar", tmp_path)
    parts = [data.examples(task, split) for task in range(1, 7) for split in ("train", "test")]
    counts = [len(part.labels) // 10 for part in parts]
    monkeypatch.setattr("fsdbench.datasets.builtin.cifar._OFFICIAL_COUNTS", counts)
    assert load_dataset("split-cifar", tmp_path).name.startswith("split-cifar-unofficial-")
    ten["y_train"][0] = (ten["y_train"][0] + 1) % 10
    np.savez(tmp_path / "cifar10-few.npz", **ten)
    assert load_dataset("split-cifar", tmp_path).name.startswith("split-cifar-subset-")


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("x_train", lambda x: x / 255, "must be uint8"),
        ("x_test", lambda x: x.reshape(len(x), -1), "N×32×32×3"),
        ("y_train", lambda y: y[1:], "each of 200 images"),
        ("y_train", lambda y: y + 1, "label 100"),
        ("y_train", lambda y: y // 5, "label 20.*fine labels"),
        ("y_test", lambda y: y.astype(object), "never unpickled"),
        ("y_test", None, "no item named 'y_test"),
    ],
)
def test_a_wrong_array_is_named(tmp_path, key, change, message):
    _, arrays = write_cifar(tmp_path)
    old = arrays.pop(key)
    np.savez(tmp_path / "cifar100.npz", **arrays, **({key: change(old)} if change else {}))
    with pytest.raises(FsdError, match=message) as error:
        load_dataset("split-cifar", tmp_path)
    assert "cifar100.npz" in str(error.value)


def test_a_cut_file_and_a_second_candidate_are_refused(tmp_path):
    write_cifar(tmp_path)
    (tmp_path / "CIFAR-10.npz").write_bytes((tmp_path / "cifar10-few.npz").read_bytes()[:-99])
    with pytest.raises(FsdError, match=r"CIFAR-10\.npz and cifar10-few\.npz"):
        load_dataset("split-cifar", tmp_path)
    (tmp_path / "cifar10-few.npz").unlink()
    with pytest.raises(FsdError, match=r"CIFAR-10\.npz is truncated"):
        load_dataset("split-cifar", tmp_path)


@pytest.mark.skipif(
    not (REAL_DATA / "cifar10-12k.npz").is_file(),
    reason="set FSDBENCH_TEST_DATA to a folder with cifar10-12k.npz and cifar100-first50.npz",
)
def test_a_real_subset():
    data = load_dataset("split-cifar", REAL_DATA)
    assert data.examples(1, "test").labels.bincount().tolist() == [200] * 10
    assert data.examples(6, "train").labels.bincount().tolist() == [500] * 10


def test_the_stand_in_shows_the_same_digits_another_way_in_each_task():
    data = load_dataset("turned-mnist-5k")
    upright = load_dataset("permuted-mnist-5k").examples(1, "test")
    tasks = [data.examples(task, "test") for task in range(1, 7)]
    assert torch.equal(tasks[0].inputs.flatten(1), upright.inputs)
    assert torch.equal(tasks[2].inputs, tasks[0].inputs.flip(2, 3))
    assert len(torch.stack([task.inputs[0] for task in tasks]).unique(dim=0)) == 6
    assert all(torch.equal(task.labels, upright.labels) for task in tasks)
