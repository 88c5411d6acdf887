"""The quadratics against NNGeometry and curvlinops."""

import oracles
import pytest
import torch
from nngeometry.metrics import FIM
from nngeometry.object import PMatDiag, PMatImplicit, PMatKFAC, PVector
from problems import mlp, moved
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from zoo import labelled_noise, with_head

from fsdbench.estimators import fit

FORMS = {"ewc": PMatDiag, "kfac": PMatKFAC, "ntk": PMatImplicit}
VARIANTS = {"euclidean": "regression", "kl": "classif_logits"}


@pytest.fixture(autouse=True)
def _float64():
    """NNGeometry makes the constants of its softmax Fisher in the default dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def dense():
    return mlp(6, 8, 7, 4), labelled_noise(30, 6)


def convolutional():
    data = labelled_noise(30, 2, 9, 9)
    first = [nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return with_head([*first, nn.Conv2d(4, 5, 2, stride=2), nn.ReLU()], data[0], 4), data


@pytest.mark.parametrize("problem", [dense, convolutional])
@pytest.mark.parametrize(
    # Under `kl`, ntk is the KL of the linearized outputs, which is not a quadratic form.
    ("name", "distance"),
    [(name, "euclidean") for name in FORMS] + [("ewc", "kl"), ("kfac", "kl")],
)
def test_agreement_with_nngeometry(name, distance, problem):
    anchor, data = problem()
    model = moved(anchor)
    found = fit(name, anchor, data, distance=distance)(model).item()
    step = PVector.from_model(model) - PVector.from_model(anchor)
    matrix = FIM(anchor, DataLoader(TensorDataset(*data), 8), FORMS[name], VARIANTS[distance])
    theirs = matrix.vTMv(step.detach()).item() / 2
    assert theirs > 0
    assert found == pytest.approx(theirs, rel=1e-10, abs=0)


def sequential():
    """Linear layers at five positions."""
    data = labelled_noise(30, 5, 3)
    return with_head([*mlp(3, 6, 4, activation=nn.Tanh)], data[0], 4), data


@pytest.mark.parametrize("problem", [dense, convolutional, sequential])
@pytest.mark.parametrize("distance", ["euclidean", "kl"])
@pytest.mark.parametrize("name", ["kfac", "ekfac"])
def test_agreement_with_curvlinops(name, distance, problem):
    curvlinops = pytest.importorskip("curvlinops")
    anchor, (inputs, labels) = problem()
    model = moved(anchor)
    found = fit(name, anchor, inputs, distance=distance)(model).item()
    if distance == "kl":
        loss, divisor = nn.CrossEntropyLoss(reduction="sum"), 2
    else:  # This loss lacks the half.
        loss, divisor, labels = nn.MSELoss(reduction="sum"), 4, anchor(inputs).detach()
    matrix = getattr(curvlinops, f"{name.upper()}LinearOperator")(
        anchor,
        loss,
        list(anchor.parameters()),
        [(inputs, labels)],
        fisher_type="type-2",
        separate_weight_and_bias=False,
    )
    step = oracles.step(anchor, model).detach()
    theirs = (step @ (matrix @ step)).item() / (divisor * len(inputs))
    assert theirs > 0
    assert found == pytest.approx(theirs, rel=1e-9, abs=0)
