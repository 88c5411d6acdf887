"""The regression tables. Only the connection to OpenML is mocked."""

import hashlib
import io
import json
from urllib.error import URLError
from urllib.response import addinfourl

import numpy as np
import pytest
import torch
from digits import REAL_DATA
from mlxtend.data import boston_housing_data

from fsdbench.datasets import load_dataset
from fsdbench.datasets.builtin.uci import TABLES
from fsdbench.estimators import FsdError

HOUSING = np.column_stack(boston_housing_data())


def openml(monkeypatch, values, kinds=None):
    """Serves the table, whose columns are named by number. `kinds` are OpenML's, by column."""
    kinds = dict.fromkeys(range(values.shape[1]), "numeric") | (kinds or {3: "nominal"})
    cells = np.char.mod("%.17g", values)
    lines, features = ["@relation table"], []
    for column, kind in kinds.items():
        choices = "{" + ",".join(np.unique(cells[:, column])) + "}"
        lines.append(f"@attribute c{column} {choices if kind == 'nominal' else kind}")
        features.append(
            {"index": str(column), "name": f"c{column}", "data_type": kind}
            | {"is_target": str(column == len(kinds) - 1).lower(), "is_ignore": "false"}
            | {"is_row_identifier": "false", "number_of_missing_values": "0"}
        )
    arff = "\n".join([*lines, "@data", *map(",".join, cells)]).encode()
    description = {"name": "table", "version": "1", "status": "active", "format": "ARFF"}
    description |= {"url": "https://openml.invalid/table.arff", "description": ""}
    answers = {
        "data_set_description": description | {"md5_checksum": hashlib.md5(arff).hexdigest()},
        "data_features": {"feature": features},
        "data_qualities": {"quality": [{"name": "NumberOfInstances", "value": len(values)}]},
    }

    def connect(request):
        content = arff if request.full_url.endswith(".arff") else json.dumps(answers).encode()
        return addinfourl(io.BytesIO(content), {}, request.full_url)

    monkeypatch.setattr("sklearn.datasets._openml.urlopen", connect)


def test_a_target_that_openml_calls_a_category_keeps_its_numbers(tmp_path, monkeypatch):
    grades = np.resize([8.0, 3, 5, 6], 1599)
    grades[np.flatnonzero(grades == 5)[:217]] = 6
    wine = np.c_[np.random.default_rng(0).random((1599, 11)), grades]
    openml(monkeypatch, wine, {11: "nominal"})
    load_dataset("wine", tmp_path)
    assert np.array_equal(np.loadtxt(tmp_path / "uci/wine.txt"), wine)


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
    def offline(request):
        raise URLError("no route")

    monkeypatch.setattr("sklearn.datasets._openml.urlopen", offline)
    monkeypatch.setattr("sklearn.datasets._openml.time.sleep", lambda seconds: None)
    with pytest.raises(FsdError, match=r"no route.*wine\.txt"), pytest.warns(match="Retrying"):
        load_dataset("wine", tmp_path)


@pytest.mark.skipif(not (REAL_DATA / "uci").is_dir(), reason="set FSDBENCH_TEST_DATA")
@pytest.mark.parametrize("name", TABLES)
def test_the_real_files(name):
    data = load_dataset(name, REAL_DATA)
    assert (data.name, data.features) == (name, TABLES[name].inputs)
