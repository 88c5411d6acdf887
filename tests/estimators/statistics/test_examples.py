"""Coresets: every class gets its share, every row the same chance, and images take bytes."""

import pytest
import torch
from problems import mlp
from torch import nn

from fsdbench.estimators import fit, load, true_fsd
from fsdbench.estimators.statistics.examples import pack, unpack

STORING = ["coreset", "ntk", "laftr", "bgln-s-coreset"]


def numbered(labels):
    """Rows whose first value is their number."""
    rows = torch.arange(len(labels), dtype=torch.float64)
    return torch.stack([rows, rows.sin()], 1), labels


def kept_rows(data, **options):
    return unpack(fit("coreset", mlp(2, 3, 2), data, **options).state)[:, 0].long()


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.float32])
def test_each_class_gets_its_share(dtype):
    labels = torch.tensor([9] * 600 + [3] * 300 + [7] * 100).to(dtype)
    for seed in range(5):
        rows = kept_rows(numbered(labels), size=50, seed=seed)
        assert len(rows.unique()) == 50
        assert labels[rows].unique(return_counts=True)[1].tolist() == [15, 5, 30]


@pytest.mark.parametrize(
    "labels", [torch.tensor([0] * 7 + [1] * 2 + [2]), torch.linspace(0, 1, 10)], ids=["int", "real"]
)
def test_every_row_has_the_same_chance(labels):
    rows = torch.cat([kept_rows(numbered(labels), size=3, seed=seed) for seed in range(400)])
    assert (rows.bincount() / 400).tolist() == pytest.approx([0.3] * 10, abs=0.075)


def images(rows=40):
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (rows, 3, 8, 8), generator=generator).double() / 255
    return (pixels - torch.tensor([0.5, 0.4, 0.3])[:, None, None]) / 0.27


@pytest.mark.parametrize(
    ("inputs", "packed"),
    [
        (images(), True),
        (images()[:, 0].flatten(1).float(), True),
        (images().flatten(1), False),
        (torch.arange(600).reshape(200, 3) % 50, True),
        (torch.rand(3, 4), False),
        (torch.ones(500, 4, dtype=torch.uint8), False),
    ],
)
def test_packing_loses_nothing(inputs, packed):
    state = pack(inputs)
    assert ("codes" in state) == packed
    assert unpack(state).dtype == inputs.dtype
    assert torch.equal(unpack(state), inputs)


@pytest.mark.parametrize("name", STORING)
def test_images_take_a_byte_a_value(name, tmp_path):
    anchor, model = (nn.Sequential(nn.Flatten(), mlp(192, 4, 2)) for _ in range(2))
    summary = fit(name, anchor, images())
    assert 40 * 192 < summary.nbytes - summary.anchor_nbytes <= 40 * 192 + 8 * (3 * 256 + 5)
    summary.save(tmp_path / "summary")
    value = summary(model).item()
    assert load(tmp_path / "summary", model)(model).item() == value
    if name == "coreset":
        assert value == pytest.approx(true_fsd(anchor, model, images()), rel=1e-12)
