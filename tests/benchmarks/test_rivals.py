"""The algorithms as printed, and other libraries. Each must give our result."""

import copy

import oracles
import pytest
import torch
from speed_problems import ROWS, gradient_of, problem
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fsdbench.estimators import fit

_PEER_ROWS = 500


@pytest.mark.parametrize("name", ["bgln-d", "bgln-d-cw", "bgln-s"])
def test_printed(timed, name):
    """Value and gradient, from stored statistics. BGLN-S even has its covariance factored."""
    anchor, model, (inputs, labels) = problem("mlp")
    groups = [inputs[labels == c] for c in range(10)] if name.endswith("cw") else [inputs]
    with torch.no_grad():
        statistics = [(len(x) / len(inputs), oracles.statistics(anchor, x)) for x in groups]
        mean, covariance, rates = statistics[0][1]
        rates = [rate.float() for rate in rates]
        statistics = [(s, (m, c, [r.float() for r in rates])) for s, (m, c, rates) in statistics]
        variances, axes = torch.linalg.eigh(covariance.double())
        root = (axes * variances.clamp_min(0).sqrt()).T.float()

    def value_and_gradient():
        if name == "bgln-s":
            x = mean + torch.randn(ROWS, len(mean)) @ root
            masks = [torch.bernoulli(rate.expand(ROWS, -1)) for rate in rates]
            value = oracles.algorithm_1(anchor, model, x, masks)[1].square().sum() / (2 * ROWS)
        else:
            value = sum(
                share * oracles.algorithm_2(anchor, model, *moments)
                for share, moments in statistics
            )
        return value.item(), gradient_of(value, model)

    expected = fit(name, anchor, (inputs, labels))(model).item()
    found, _ = timed(value_and_gradient, 4)
    assert found == pytest.approx(expected, rel=0.4 if name == "bgln-s" else 1e-3)


def batches(inputs):
    """Ready-made, so that no peer pays for collating rows."""
    return [(rows, torch.zeros(len(rows), 10)) for rows in inputs.split(_PEER_ROWS)]


class ReadyLoader(DataLoader):
    """NNGeometry counts the examples by its loader's sampler."""

    def __iter__(self):
        return iter(batches(self.dataset.tensors[0]))


def nngeometry(form, anchor, inputs):
    from nngeometry import metrics
    from nngeometry import object as forms

    loader = ReadyLoader(TensorDataset(inputs))
    matrix = metrics.FIM(anchor, loader, getattr(forms, form), "regression")
    vector = forms.PVector.from_model
    return lambda model: matrix.vTMv((vector(model) - vector(anchor)).detach()) / 2


def backpack_diagonal(anchor, inputs):
    backpack = pytest.importorskip("backpack")
    backpack.extend(anchor)
    loss, total = backpack.extend(nn.MSELoss(reduction="sum")), 0
    for rows, targets in batches(inputs):
        with backpack.backpack(backpack.extensions.DiagGGNExact()):
            loss(anchor(rows), targets).backward()
        total = total + torch.cat([p.diag_ggn_exact.flatten() for p in anchor.parameters()])
    return lambda model: total @ oracles.step(anchor, model).square() / (4 * len(inputs))


def curvlinops_kfac(anchor, inputs):
    operator = pytest.importorskip("curvlinops").KFACLinearOperator(
        anchor,
        nn.MSELoss(reduction="sum"),
        list(anchor.parameters()),
        batches(inputs),
        check_deterministic=False,
        fisher_type="type-2",
        separate_weight_and_bias=False,
    )
    operator.compute_kronecker_factors()

    def value(model):
        step = oracles.step(anchor, model).detach()
        return step @ (operator @ step) / (4 * len(inputs))

    return value


# curvlinops has no exact diagonal, and BackPACK's Kronecker factors leave the bias out.
PEERS = {
    "ewc-backpack": backpack_diagonal,
    "ewc-nngeometry": lambda *problem: nngeometry("PMatDiag", *problem),
    "kfac-curvlinops": curvlinops_kfac,
    "kfac-nngeometry": lambda *problem: nngeometry("PMatKFAC", *problem),
}


@pytest.mark.filterwarnings("ignore:.*backward hook")
@pytest.mark.parametrize("peer", PEERS)
def test_peer_fit(timed, peer):
    anchor, model, (inputs, _) = problem("mlp")
    value = timed(lambda: PEERS[peer](copy.deepcopy(anchor), inputs), rounds=6)
    expected = fit(peer.partition("-")[0], anchor, inputs)(model).item()
    assert value(model).item() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("tool", ["ntk", "curvlinops"])
def test_jacobian(timed, tool):
    """½ mean ‖JΔθ‖² on 200 examples."""
    anchor, model, (inputs, _) = problem("mlp")
    summary = fit("ntk", anchor, inputs[:200])
    if tool == "curvlinops":
        operator = pytest.importorskip("curvlinops").JacobianLinearOperator(
            anchor, list(anchor.parameters()), batches(inputs[:200]), check_deterministic=False
        )

    @torch.no_grad()
    def value():
        if tool == "ntk":
            return summary(model)
        return (operator @ oracles.step(anchor, model)).square().sum() / 400

    assert timed(value, 16).item() == pytest.approx(summary(model).item(), rel=1e-3)
