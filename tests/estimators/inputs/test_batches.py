import numpy as np
import pytest
import torch
from expectations import expected, fit_small
from hypothesis import given
from hypothesis import strategies as st
from problems import NAMES, assert_same, labelled, mlp, moved
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from fsdbench.estimators import Batches, FsdError, Unsupported, fit, true_fsd


@given(rows=st.integers(1, 90), theirs=st.integers(1, 40), ours=st.integers(1, 40))
def test_regrouping_keeps_every_row_in_order(rows, theirs, ours):
    inputs, labels = labelled(rows)
    loader = DataLoader(TensorDataset(inputs, labels), theirs)
    batches = list(Batches(loader, torch.float64, torch.device("cpu"), ours))
    assert [len(x) for x, _ in batches] == [len(part) for part in inputs.split(ours)]
    assert torch.equal(torch.cat([x for x, _ in batches]), inputs)
    assert torch.equal(torch.cat([y for _, y in batches]), labels)


FORMS = {
    "list": lambda x, y: [x, y],
    "numpy": lambda x, y: (x.numpy(), y.numpy()),
    "reversed, big-endian": lambda x, y: (x.numpy().astype(">f8")[::-1], y.numpy()[::-1]),
    "float column of labels": lambda x, y: (x, y.float()[:, None]),
    "dataset": TensorDataset,
    "shuffled": lambda x, y: DataLoader(TensorDataset(x, y), 7, shuffle=True),
    "third item": lambda x, y: DataLoader(TensorDataset(x, y, y), 50),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_gives_the_same_summary(form):
    anchor, data = mlp(4, 5, 3), labelled(600)
    model, state = moved(anchor), torch.get_rng_state()
    summary = fit("bgln-d-cw", anchor, FORMS[form](*data))
    truth = true_fsd(anchor, model, FORMS[form](*data))
    assert torch.equal(torch.get_rng_state(), state)
    assert summary.count == 600
    assert summary(model).item() == pytest.approx(fit("bgln-d-cw", anchor, data)(model).item())
    assert truth == pytest.approx(true_fsd(anchor, model, data))


LOADERS = {
    "1": {"batch_size": 1},
    "7, shuffled": {"batch_size": 7, "shuffle": True},
    "50, drop_last": {"batch_size": 50, "drop_last": True},
}


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("name", NAMES)
def test_a_loader_gives_the_plain_value_for_the_rows_it_yields(name, loader):
    anchor, (inputs, labels) = mlp(4, 5, 2), labelled(53)
    model, rows = moved(anchor), 50 if "drop_last" in loader else 53
    data = DataLoader(TensorDataset(inputs, labels, torch.arange(53)), **LOADERS[loader])
    summary = fit_small(name, anchor, data)
    assert summary.count == rows
    plain = expected(summary, anchor, model, (inputs[:rows], labels[:rows]))
    assert_same(summary(model), plain, model)


@pytest.mark.parametrize("name", NAMES)
def test_a_constant_column_few_rows_and_a_class_of_one(name):
    anchor, data = mlp(29, 5, 3), (labelled(21, 29)[0], torch.tensor([9, 3] * 10 + [7]))
    model, summary = moved(anchor), fit_small(name, anchor, data)
    assert_same(summary(model), expected(summary, anchor, model, data), model)


@pytest.mark.parametrize("name", ["bgln-s", "bgln-s-cw"])
def test_a_shuffled_loader_that_drops_other_rows_on_each_pass(name):
    """Shares and sums must come from one pass."""
    inputs, labels = torch.ones(53, 4), torch.arange(53)
    inputs[:, 0] = torch.rand(53)
    loader = DataLoader(TensorDataset(inputs, labels), 10, shuffle=True, drop_last=True)
    state = fit(name, mlp(4, 5, 3), loader).state
    assert state["share"].sum().item() == pytest.approx(1)
    assert (state["mean"][:, 1:] == 1).all()


def test_rows_are_counted_as_seen():
    loader = DataLoader(TensorDataset(*labelled(60)), 25, drop_last=True)
    assert fit("weights", mlp(4, 3), loader).count == 50


def test_data_takes_the_models_dtype():
    summary = fit("coreset", mlp(4, 3).float(), labelled()[0].numpy())
    assert summary.state["inputs"].dtype == torch.float32


@pytest.mark.parametrize("name", NAMES)
def test_a_bad_row_is_named(name):
    inputs, labels = labelled(700)
    inputs[613, 2] = float("nan")
    with pytest.raises(FsdError, match="Row 613"):
        fit(name, mlp(4, 5, 3), (inputs, labels))


class Once(IterableDataset):
    def __init__(self, rows):
        self.rows = iter(rows)

    def __iter__(self):
        return self.rows


@pytest.mark.parametrize("rows", [10, 2000])
@pytest.mark.parametrize("name", ["weights", "coreset", "bgln-d"])
def test_a_one_shot_stream_inside_a_loader_is_refused(name, rows):
    with pytest.raises(FsdError, match="more than once"):
        fit(name, mlp(4, 5, 3), DataLoader(Once(labelled(rows)[0]), 8))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (iter([torch.ones(3, 4)]), "one-shot"),
        (torch.ones(0, 4), "no rows"),
        (torch.full((3, 4), float("inf")), "Row 0"),
        ((torch.ones(3, 4), torch.ones(2)), "3 inputs but 2 labels"),
        (torch.ones(3, 5), r"fails on a batch of shape \(3, 5\)"),
        (torch.ones(3, 4, dtype=torch.uint8), "uint8"),
        (np.array([["a"]]), "numeric"),
        ("data.npz", "not this str"),
        (DataLoader([{"x": torch.ones(4)}]), "dicts"),
        (DataLoader([torch.ones(4), torch.ones(5)]), "Row 1 .* shape"),
    ],
)
def test_bad_data(data, message):
    with pytest.raises(FsdError, match=message):
        fit("coreset", mlp(4, 3), data)
    if message != "one-shot":
        with pytest.raises(FsdError, match=message):
            true_fsd(mlp(4, 3), mlp(4, 3), data)


@pytest.mark.parametrize(
    ("labels", "message"),
    [(None, "no labels"), (torch.rand(60), "one label is"), (torch.ones(60, 3), "shape")],
)
def test_classwise_statistics_need_class_labels(labels, message):
    with pytest.raises(Unsupported, match=message):
        fit("bgln-s-cw", mlp(4, 5, 3), (labelled()[0], labels))
