"""The regression tables. OpenML is stood in for by the embedded copy of housing."""

from types import SimpleNamespace
from urllib.error import URLError

import numpy as np
import pandas as pd
import pytest
import torch
from digits import REAL_DATA
from mlxtend.data import boston_housing_data

from fsdbench.datasets import load_dataset
from fsdbench.datasets.builtin.uci import TABLES
from fsdbench.estimators import FsdError

HOUSING = np.column_stack(boston_housing_data())


def openml(monkeypatch, values):
    frame = pd.DataFrame(values).astype({3: str}).astype({3: "category"})
    found = SimpleNamespace(data=frame.iloc[:, :-1], target=frame.iloc[:, -1])
    monkeypatch.setattr("sklearn.datasets.fetch_openml", lambda **_: found)


def test_a_file_a_download_and_the_embedded_copy_are_standardized_alike(tmp_path, monkeypatch):
    expected = (HOUSING - HOUSING.mean(0)) / HOUSING.std(0)
    np.savetxt(tmp_path / "housing.txt", HOUSING, delimiter=",")
    openml(monkeypatch, HOUSING)
    found = [load_dataset("housing", folder) for folder in (tmp_path, tmp_path / "new")]
    assert [data.name for data in found] == ["housing", "housing"]
    assert [path.name for path in (tmp_path / "new/uci").iterdir()] == ["housing.txt"]
    for data in (*found, load_dataset("housing-embedded")):
        np.testing.assert_allclose(torch.cat(data.examples(1, "train"), 1), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (HOUSING[1:], "505 rows"),
        (HOUSING[:, 1:], "13 columns"),
        (HOUSING[:, ::-1], "another order"),
    ],
)
def test_another_table_is_refused_and_not_kept(tmp_path, monkeypatch, values, message):
    openml(monkeypatch, values)
    with pytest.raises(FsdError, match=message):
        load_dataset("housing", tmp_path)
    assert not list((tmp_path / "uci").iterdir())
    np.savetxt(tmp_path / "housing.txt", values)
    with pytest.raises(FsdError, match=message):
        load_dataset("housing", tmp_path)


def test_other_inputs_get_another_name(tmp_path):
    np.savetxt(tmp_path / "housing.txt", HOUSING * [2, *13 * [1]])
    assert load_dataset("housing", tmp_path).name.startswith("housing-unofficial-")


def test_offline_the_message_names_the_file(tmp_path, monkeypatch):
    def offline(**_):
        raise URLError("no route")

    monkeypatch.setattr("sklearn.datasets.fetch_openml", offline)
    with pytest.raises(FsdError, match=r"no route.*wine\.txt"):
        load_dataset("wine", tmp_path)


@pytest.mark.skipif(not (REAL_DATA / "uci").is_dir(), reason="set FSDBENCH_TEST_DATA")
@pytest.mark.parametrize("name", TABLES)
def test_the_real_files(name):
    data = load_dataset(name, REAL_DATA)
    assert (data.name, data.features) == (name, TABLES[name].inputs)
