"""One small data set in every format gives the same tensors. Other formats are named."""

import bz2
import io
import json
import lzma
import sqlite3
import tarfile

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import scipy.io
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import TensorDataset
from workbooks import workbook

from fsdbench.datasets.readers.tensors import read_tensors
from fsdbench.datasets.readers.user_data import read_data
from fsdbench.estimators import FsdError

X = torch.randn(12, 3, generator=torch.Generator().manual_seed(0)).relu()
Y = torch.arange(12) % 3
FLAT = pd.DataFrame(X.numpy(), columns=["a", "b", "c"]).assign(label=Y.numpy())
NESTED = pd.DataFrame({"features": list(X.numpy()), "label": Y.numpy(), "note": "text"})
TARGET = {"target": "label"}


def written(write, *args, **options):
    write(file := io.BytesIO(), *args, **options)
    return file.getvalue()


def saved(content, **options):
    return written(lambda file: torch.save(content, file, **options))


def lines(frame, end="\n"):
    records = frame.to_dict("records")
    return "".join(json.dumps(r, default=np.ndarray.tolist) + end for r in records).encode()


def xlsx(**sheets):
    return written(workbook(**sheets).save)


SHEET = [list(FLAT), *FLAT.to_numpy().tolist()]
SPARSE = np.column_stack([X, Y])
FILES = {
    "parquet": (FLAT.to_parquet(), TARGET),
    "parquet with an index": (FLAT.set_index(FLAT.index * 7 % 12).to_parquet(), TARGET),
    "parquet of lists": (NESTED.to_parquet(), {}),
    "json lines": (lines(FLAT), TARGET),
    "json lines from Windows": (lines(FLAT, "\r\n\r\n").decode().encode("utf-16"), TARGET),
    "json array": (json.dumps(FLAT.to_dict("records"), indent=1).encode(), TARGET),
    "json array of rows": (json.dumps(SHEET[1:]).encode(), {"target": "last"}),
    "json lines of lists": (lines(NESTED), {}),
    "json lines without names": ("\n".join(map(str, SHEET[1:])).encode(), {"target": "last"}),
    "pair": (saved((X, Y)), {}),
    "pair before zip files": (saved((X, Y), _use_new_zipfile_serialization=False), {}),
    "dict": (saved({"inputs": X.clone().requires_grad_(), "labels": Y.tolist(), "v": 1}), {}),
    "data set": (saved(TensorDataset(X.to_sparse(), Y)), {}),
    "one tensor": (saved(torch.tensor(SPARSE)), {"target": "last"}),
    "safetensors": (safetensors.torch.save({"x": X, "y": Y}), {}),
    "xlsx": (xlsx(Data=[["A title"], [], *SHEET]), TARGET),
    "xlsx with two sheets": (xlsx(Notes=[[1]], Data=SHEET), TARGET | {"array": "Data"}),
    "bz2": (bz2.compress(FLAT.to_csv(index=False).encode()), TARGET),
    "xz": (lzma.compress(written(np.savez, x=X, y=Y)), {}),
    **{
        kind: (
            written(scipy.sparse.save_npz, scipy.sparse.coo_array(SPARSE).asformat(kind)),
            {"target": "last"},
        )
        for kind in ("csr", "csc", "coo")
    },
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    def call(content, **options):
        (path := tmp_path_factory.mktemp("data") / "file").write_bytes(content)
        return read_data(path, **options)

    return call


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_examples(read, name):
    content, options = FILES[name]
    data = read(content, **options)
    assert torch.equal(data.inputs, X)
    assert torch.equal(data.labels, Y)


@given(name=st.sampled_from([n for n in FILES if "json" not in n]), share=st.floats(0.1, 0.9))
def test_a_truncated_file_is_refused(read, name, share):
    content, options = FILES[name]
    with pytest.raises(FsdError):
        read(content[: int(share * len(content))], **options)


def test_images_and_token_ids_in_lists(read):
    images = np.random.default_rng(0).random((4, 1, 5, 6))
    frame = pd.DataFrame({"pixel_values": images.tolist(), "input_ids": [[1, 2, 3]] * 4})
    for content in (frame.to_parquet(), lines(frame)):
        found = read(content, array="pixel_values").inputs
        assert torch.equal(found, torch.tensor(images).float())
        assert read(content, array="input_ids", has_embedding=True).inputs.dtype == torch.int64
    assert torch.equal(read(saved(X.bfloat16())).inputs, X.bfloat16().float())


def test_a_record_is_never_a_comment(read):
    frame = FLAT.assign(label=["# one", "two", "three"] * 4)[["label", "a", "b"]]
    assert len(read(frame.to_parquet(), **TARGET).inputs) == 12


@pytest.mark.parametrize("save", [pd.DataFrame.to_parquet, lines])
def test_a_decimal_mark_applies_only_to_numbers_that_are_stored_as_text(read, save):
    content = save(pd.DataFrame({"a": [1.234, 2.345], "b": ["0,5", "1.000,5"], "c": [True, False]}))
    for options in ({}, {"decimal": ","}):
        found = read(content, float64=True, **options).inputs
        assert found.tolist() == [[1.234, 0.5, 1], [2.345, 1000.5, 0]]


@pytest.mark.parametrize("pack", [bytes, bz2.compress])
def test_safetensors_come_in_one_order(tmp_path, pack):
    """The order of a model's named inputs goes into the data's fingerprint."""
    named = {name: X.clone() for name in "hgfedcba"} | {"z": Y}
    (tmp_path / "batch").write_bytes(pack(safetensors.torch.save(named)))
    assert list(read_tensors(tmp_path / "batch")) == sorted(named)


def database():
    (connection := sqlite3.connect(":memory:")).execute("create table t (a)")
    return connection.serialize()


def tar(file):
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.csv"))


class Harmful:
    def __reduce__(self):
        return pytest.fail, ("It ran.",)


REFUSED = {
    "line 3, column 2 ('b')": FLAT[["a"]].assign(b=FLAT.b.mask(FLAT.index == 2)).to_parquet(),
    "line 2, column 2 ('b'): the cell is empty": b'{"a": 1.5, "b": 2}\n{"a": 2.5}',
    "line 2: 'x' has shape (1,)": b'{"x": [1, 2]}\n{"x": [1]}',
    "line 2: 'x' is missing": b'{"x": [1, 2]}\n{"x": [1, null]}',
    "line 2 is not valid": b'{"a": 1}\n{"a": ',
    "line 1 is not valid": b'// Made by hand\n{"a": 1}\n{"a": 2}',
    "order of their keys": b'{"a": 1.5, "b": 2}\n{"b": 4, "a": 2.5}',
    "a key twice": b'{"a": 1}\n{"a": 1, "a": 2}',
    "one JSON value": json.dumps({"x": X.tolist()}).encode(),
    "line 2: '\\ud83d' is a lone": b'{"a": 1, "b": "c"}\n{"a": 2, "b": "\\ud83d"}',
    "line 2: are 'Cat' and 'cat' one class": b'{"x": [1], "y": "cat"}\n{"x": [2], "y": "Cat"}',
    "more than torch can load": saved({"x": X, "y": Y.numpy()}),
    "looks like the labels": FLAT.to_parquet(),
    "no examples": FLAT[:0].to_parquet(),
    "Choose one with --array": xlsx(A=SHEET, B=SHEET),
    "line 2, column 3": xlsx(A=[["a", "b", "c"], [1, 2, "=A2+B2"], [3, 4, 5], [1.5, 0, 2]]),
    "more than torch can load safely": saved(Harmful()),
    "a list of 12 items": saved(list(X)),
    "wrong checksum": saved(X).replace(X.numpy().tobytes(), (X + 1).numpy().tobytes()),
    "MATLAB": written(scipy.io.savemat, {"x": X.numpy()}),
    "Arrow": written(FLAT.to_feather),
    "SQLite": database(),
    "tar archive": written(tar),
}


@pytest.mark.parametrize("words", REFUSED)
def test_the_cause_is_named(read, words):
    with pytest.raises(FsdError) as caught:
        read(REFUSED[words])
    assert words in str(caught.value)


def test_only_what_looks_like_utf_16_is_advised_to_be_read_so(read):
    for content, advised in ((FLAT.to_csv().encode("utf-16-le"), True), (bytes(range(200)), False)):
        with pytest.raises(FsdError, match="NUL") as caught:
            read(content)
        assert ("utf-16" in str(caught.value)) == advised


def test_without_openpyxl_a_spreadsheet_names_it(read, monkeypatch):
    monkeypatch.setattr("fsdbench.datasets.readers.tables.spreadsheets.find_spec", lambda _: None)
    with pytest.raises(FsdError, match="pip install openpyxl"):
        read(FILES["xlsx"][0])
