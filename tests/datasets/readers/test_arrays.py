import gzip
import io
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from digits import idx

from fsdbench.datasets.readers.user_data import read_data
from fsdbench.estimators import FsdError

IMAGES = np.random.default_rng(0).integers(256, size=(6, 8, 9, 3), dtype=np.uint8)
SCALED = torch.from_numpy(IMAGES).permute(0, 3, 1, 2) / 255
GRAY = IMAGES[:, :, :8, 0]
ROWS = np.random.default_rng(1).normal(size=(6, 3))
LABELS = np.array([3, 7, 9, 3, 7, 9])


@pytest.fixture
def read(tmp_path):
    """Reads a dict as `.npz`, an array as `.npy`, and bytes as they are."""

    def call(content, **options):
        path = tmp_path / "data"
        path.write_bytes(content if isinstance(content, bytes) else saved(content))
        return read_data(path, **options)

    return call


def saved(content):
    file = io.BytesIO()
    if isinstance(content, dict):
        np.savez_compressed(file, **content)
    else:
        np.save(file, content)
    return file.getvalue()


@pytest.mark.parametrize(
    "names", ["x y", "X Y", "images labels", "data target", "arr_0 arr_1", "train_X train_y"]
)
def test_arrays_are_found_by_their_usual_names(read, names):
    data = read(dict(zip(names.split(), (ROWS, LABELS), strict=True)) | {"extra": [{}]})
    assert torch.equal(data.inputs, torch.from_numpy(ROWS).float())
    assert (data.labels.tolist(), data.test_inputs) == (LABELS.tolist(), None)
    assert "Did not use 'extra'." in data.notes


def test_both_splits_get_one_conversion_and_one_numbering(read):
    dim = IMAGES[:2] // 64
    data = read({"x_train": IMAGES, "y_train": list("bcabca"), "x_test": dim, "y_test": ["c", "b"]})
    assert torch.equal(data.inputs, SCALED)
    assert torch.equal(data.test_inputs, torch.from_numpy(dim).permute(0, 3, 1, 2) / 255)
    assert (data.labels.tolist(), data.test_labels.tolist()) == ([1, 2, 0, 1, 2, 0], [2, 1])
    assert "by 255" in " ".join(data.notes)
    assert "8×9×3 to 3×8×9" in " ".join(data.notes)


def test_a_chosen_array_gets_the_labels_of_its_own_split(read):
    content = {"x": ROWS, "y": LABELS, "x_val": -ROWS, "y_val": LABELS + 1, "odd": 2 * ROWS}
    data = read(content, array="x_val", float64=True)
    assert (data.inputs.tolist(), data.labels.tolist()) == ((-ROWS).tolist(), [4, 8, 10] * 2)
    assert read(content, array="odd").labels is None
    assert read(content, target="y_val").labels.tolist() == [4, 8, 10] * 2


@pytest.mark.parametrize(
    "content",
    [
        IMAGES,
        np.asfortranarray(IMAGES),
        IMAGES.transpose(0, 3, 1, 2),
        SCALED.numpy().astype(">f4"),
        SCALED.permute(0, 2, 3, 1).double().numpy(),
        gzip.compress(saved(IMAGES), mtime=0),
        idx(IMAGES),
        gzip.compress(idx(IMAGES), mtime=0),
        struct.pack(">HBB4I", 0, 13, 4, *SCALED.shape) + SCALED.numpy().astype(">f4").tobytes(),
    ],
    ids=range(9),
)
def test_images_come_out_scaled_with_channels_first(read, content):
    data = read(content)
    assert torch.equal(data.inputs, SCALED)
    assert data.inputs.is_contiguous()
    assert data.fingerprint == read(IMAGES).fingerprint != read(IMAGES[::-1]).fingerprint


def test_gray_and_flat_images(read):
    expected = torch.from_numpy(GRAY[:, None]) / 255
    assert torch.equal(read(GRAY).inputs, expected)
    assert torch.equal(read(GRAY.reshape(6, 64)).inputs, expected.flatten(1))
    assert torch.equal(read(GRAY.reshape(6, 64), shape=[1, 8, 8]).inputs, expected)
    assert torch.equal(read(IMAGES.reshape(6, -1), shape=[8, 9, 3]).inputs, SCALED)
    assert torch.equal(read(IMAGES, shape=[216]).inputs, SCALED.flatten(1))


def test_normalization_is_by_channel(read):
    mean, std = torch.tensor([[0.1, 0.2, 0.3], [2, 3, 4]])[..., None, None]
    data = read(IMAGES, mean=[0.1, 0.2, 0.3], std=[2, 3, 4])
    torch.testing.assert_close(data.inputs, (SCALED - mean) / std)


CUBES = IMAGES[:, :3, :4]
BYTES = IMAGES[:, 0, :, 0]


@pytest.mark.parametrize(
    ("array", "message", "options", "expected"),
    [
        (CUBES, "first or last", {"channels": "first"}, CUBES / 255),
        (CUBES, "first or last", {"channels": "last"}, CUBES.transpose(0, 3, 1, 2) / 255),
        (np.ones((2, 9, 9, 7)), "first or last", {"channels": "last"}, np.ones((2, 7, 9, 9))),
        (IMAGES * 1.0, "0 to 255.*--values", {"values": "pixels"}, SCALED),
        (IMAGES * 1.0, "--values", {"values": "raw"}, IMAGES.transpose(0, 3, 1, 2)),
        (GRAY.astype(int), "int64 values", {"values": "pixels"}, GRAY[:, None] / 255),
        (GRAY // 128, "0 to 1", {"values": "raw"}, GRAY // 128),
        (GRAY * np.uint16(257), "65535", {"values": "pixels"}, GRAY[:, None] / 255),
        (BYTES, "--values tokens", {"values": "pixels"}, BYTES / 255),
    ],
)
def test_what_is_ambiguous_is_refused_until_an_option_settles_it(
    read, array, message, options, expected
):
    with pytest.raises(FsdError, match=message):
        read(array)
    np.testing.assert_allclose(read(array, **options).inputs, expected, rtol=1e-6)


@pytest.mark.parametrize("options", [{"values": "tokens"}, {"has_embedding": True}])
def test_token_ids_stay_whole(read, options):
    ids = GRAY.reshape(6, 64)
    inputs = read(ids, **options).inputs
    assert (inputs.dtype, inputs.tolist()) == (torch.int64, ids.tolist())


@pytest.mark.parametrize(
    ("labels", "expected", "dtype"),
    [
        (LABELS[:, None].astype(np.uint8), LABELS, torch.int64),
        (LABELS * 1.0, LABELS, torch.int64),
        (np.eye(10)[LABELS], LABELS, torch.int64),
        (LABELS.astype("S1"), np.arange(6) % 3, torch.int64),
        (LABELS / 2, LABELS / 2, torch.float32),
    ],
)
def test_labels(read, labels, expected, dtype):
    got = read({"x": ROWS, "y": labels}).labels
    assert (got.tolist(), got.dtype) == (expected.tolist(), dtype)


def test_labels_from_a_column_or_another_file(read, tmp_path):
    assert read(np.c_[ROWS, LABELS], target="last").fingerprint == (
        read({"x": ROWS, "y": LABELS}).fingerprint
    )
    np.save(tmp_path / "y.npy", LABELS)
    assert read(ROWS, labels=str(tmp_path / "y.npy")).labels.tolist() == LABELS.tolist()
    (tmp_path / "t10k-images-idx3-ubyte").write_bytes(idx(GRAY))
    (tmp_path / "t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(LABELS.astype("u1"))))
    assert read_data(tmp_path / "t10k-images-idx3-ubyte").labels.tolist() == LABELS.tolist()


def promising(shape):
    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return file.getvalue()


def zipped(name, content):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo(name), content)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ({"x": np.array([[1], [1, 2]], object)}, {}, "never unpickled"),
        ({"x": ROWS, "data": ROWS}, {}, "Choose one with --array"),
        ({"a": ROWS, "b": LABELS}, {}, "'a', 'b'.*--array"),
        ({"x": ROWS, "y": LABELS}, {"target": "yy"}, "Did you mean 'y'"),
        ({"x": ROWS, "y": LABELS[:5]}, {}, "6 examples"),
        ({"x": ROWS, "y": LABELS * np.nan}, {}, "Label 0"),
        ({"x": IMAGES, "x_test": IMAGES / 255}, {}, "uint8, but test ones of .* float64"),
        (np.where(np.arange(6)[:, None] == 4, np.nan, ROWS), {}, "Row 4"),
        (ROWS[:0], {}, "no examples"),
        (ROWS * 1j, {}, "complex128"),
        (ROWS.astype(str), {}, "text"),
        (ROWS, {"values": "tokens"}, "no token id"),
        (SCALED.numpy(), {"values": "pixels"}, "from 0 to 1"),
        (ROWS, {"decimal": ","}, "--decimal does not apply"),
        (IMAGES, {"shape": [8, 9, 3]}, "would scramble"),
        (IMAGES, {"shape": [200]}, "has 216"),
        (IMAGES, {"mean": [0, 1]}, "each of the 3 channels"),
        (saved(ROWS) * 2, {}, "after its first array"),
        (idx(GRAY) + b"\0", {}, "has more"),
        (zipped("xl/workbook.xml", b""), {}, "spreadsheet as CSV"),
        (zipped("x.npy", promising((10**6, 10**6))), {}, "the limit is 2,000,000,000"),
        (struct.pack(">HBB2I", 0, 8, 2, 10**6, 10**6), {}, "the limit is 2,000,000,000"),
        (promising((10**4, 10**4)), {}, "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_named(read, content, options, message):
    with pytest.raises(FsdError, match=message):
        read(content, **options)


@pytest.mark.parametrize(
    "content",
    [
        saved({"x": ROWS}),
        gzip.compress(saved(ROWS), mtime=0),
        gzip.compress(idx(GRAY[:1]), mtime=0),
    ],
    ids=["npz", "npy.gz", "idx.gz"],
)
def test_damage_at_any_byte_is_refused_or_harmless(read, content):
    expected = read(content).fingerprint
    for at in range(len(content)):
        with pytest.raises(FsdError):
            read(content[:at])
        try:
            data = read(content[:at] + bytes([content[at] ^ 0x55]) + content[at + 1 :])
        except FsdError:
            continue
        assert data.fingerprint == expected


@pytest.mark.parametrize(
    "pack",
    [saved, lambda x: gzip.compress(idx(x)), lambda x: zipped("x.npy", saved(x))],
    ids=["npy", "idx.gz", "npz"],
)
@pytest.mark.parametrize("message", ["the limit is 1,000,000", "this machine has 1,000,000"])
def test_too_much_is_refused_before_it_is_allocated(tmp_path, monkeypatch, pack, message):
    (path := tmp_path / "large").write_bytes(pack(np.zeros((4000, 1000), np.uint8)))
    if "limit" in message:
        monkeypatch.setattr("fsdbench.datasets.readers.opening.MAX_VALUES", 10**6)
    else:
        monkeypatch.setattr("os.sysconf", lambda name: 1000, raising=False)
    tracemalloc.start()
    try:
        with pytest.raises(FsdError, match=message):
            read_data(path)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()
