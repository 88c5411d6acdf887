"""Every estimator's value and gradient against its plain form, in float64."""

import oracles
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from problems import assert_same, labelled, mlp, moved, with_gradient
from torch import nn

from fsdbench.estimators import fit, true_fsd

DISTANCES = [
    {},
    {"distance": "kl"},
    {"distance": "kl", "temperature": 2.5},
    {"distance": "probability", "temperature": 0.7},
    {"distance": "bernoulli-kl", "temperature": 1.5},
]
BGLN_S = ["bgln-s", "bgln-s-var", "bgln-s-cw", "bgln-s-coreset"]
BGLN_D = ["bgln-d", "bgln-d-var", "bgln-d-cw"]
PLAIN = {
    "exact": oracles.true_fsd,
    "coreset": oracles.true_fsd,
    "ewc": oracles.ewc,
    "kfac": oracles.kfac,
    "ntk": oracles.ntk,
    "laftr": oracles.laftr,
}


@pytest.fixture
def anchor():
    return mlp(4, 6, 5, 3)


@pytest.mark.parametrize("distance", DISTANCES)
def test_true_fsd(anchor, distance):
    model, (inputs, _) = moved(anchor), labelled(1100)
    expected = oracles.true_fsd(anchor, model, inputs, **distance).item()
    assert true_fsd(anchor, model, inputs, **distance) == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("distance", DISTANCES)
@pytest.mark.parametrize("name", PLAIN)
def test_against_dense_jacobians_and_loops(name, distance, bias):
    anchor = mlp(4, 6, 5, 3, bias=bias)
    model, (inputs, _) = moved(anchor), labelled(25)
    found = fit(name, anchor, inputs, **distance)(model)
    assert_same(found, PLAIN[name](anchor, model, inputs, **distance), model)


@pytest.mark.parametrize("name", ["exact", "ewc", "kfac"])
def test_sums_run_over_several_batches(name):
    anchor = mlp(2, 3, 2)
    model, (inputs, _) = moved(anchor), labelled(1100, 2)
    assert_same(fit(name, anchor, inputs)(model), PLAIN[name](anchor, model, inputs), model)


@pytest.mark.parametrize("distance", DISTANCES[:2])
@pytest.mark.parametrize("name", ["ewc", "kfac"])
def test_more_outputs_than_one_backward_pass_takes(name, distance):
    anchor = mlp(3, 4, 40)
    model, (inputs, _) = moved(anchor), labelled(5, 3)
    found = fit(name, anchor, inputs, **distance)(model)
    assert_same(found, PLAIN[name](anchor, model, inputs, **distance), model)


@pytest.mark.parametrize("name", ["coreset", "ntk", "laftr"])
def test_small_coresets_are_the_same_real_rows(anchor, name):
    model, (inputs, _) = moved(anchor), labelled(1500)
    summary = fit(name, anchor, inputs, size=9)
    kept = summary.state["inputs"]
    assert (kept[:, None] == inputs).all(2).any(0).sum() == 9
    assert torch.equal(kept, fit("bgln-s-coreset", anchor, inputs, size=9).state["inputs"])
    assert_same(summary(model), PLAIN[name](anchor, model, kept), model)


def test_a_coreset_is_uniform_over_the_stream():
    inputs = torch.arange(2000.0).double()[:, None]
    kept = [fit("coreset", mlp(1, 1), inputs, size=100, seed=s).state["inputs"] for s in range(40)]
    counts = torch.cat(kept).histc(4, 0, 2000)
    assert (counts - 1000).abs().max() < 110  # Four standard deviations.


@pytest.mark.parametrize("name", ["exact", "coreset", "ntk", "laftr"])
def test_minibatches_average_to_the_whole(anchor, name):
    model, (inputs, _) = moved(anchor), labelled(12)
    summary = fit(name, anchor, inputs, samples=4, **({} if name == "ntk" else {"reuse": 1}))
    values = torch.stack([summary(model).detach() for _ in range(400)])
    assert values.std() > 0
    assert (values.mean() - PLAIN[name](anchor, model, inputs)).abs() < 4 * values.std() / 20


def test_weights(anchor):
    model = moved(anchor)
    expected = oracles.step(anchor, model).square().sum() / 2
    assert_same(fit("weights", anchor, labelled())(model), expected, model)


@pytest.mark.parametrize("activation", [nn.Tanh, nn.GELU, nn.SiLU, nn.LeakyReLU, nn.ELU, nn.ReLU6])
def test_laftr_linearizes_other_activations(activation):
    anchor = mlp(4, 6, 5, 3, activation=activation)
    model, (inputs, _) = moved(anchor), labelled(10)
    assert_same(fit("laftr", anchor, inputs)(model), oracles.laftr(anchor, model, inputs), model)


@given(
    name=st.sampled_from(BGLN_D),
    widths=st.lists(st.integers(2, 7), min_size=2, max_size=5),
    rows=st.sampled_from([12, 40, 1100]),
    bias=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_bgln_d_is_algorithm_2_on_any_chain(name, widths, rows, bias, seed):
    torch.manual_seed(seed)
    anchor = mlp(*widths, bias=bias)
    model, data = moved(anchor), labelled(rows, widths[0])
    found = with_gradient(fit(name, anchor, data)(model), model)
    expected = with_gradient(oracles.bgln(oracles.algorithm_2, name, anchor, model, *data), model)
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("name", BGLN_D)
def test_bgln_d_is_algorithm_2(anchor, name):
    model, data = moved(anchor), labelled(1100)
    expected = oracles.bgln(oracles.algorithm_2, name, anchor, model, *data)
    assert_same(fit(name, anchor, data)(model), expected, model)


@pytest.mark.parametrize("name", ["bgln-d", "bgln-d-cw", "kfac"])
def test_second_derivatives(anchor, name):
    model, data = moved(anchor), labelled()
    if name == "kfac":
        plain = oracles.kfac(anchor, model, data[0])
    else:
        plain = oracles.bgln(oracles.algorithm_2, name, anchor, model, *data)

    def squared_gradient(value):
        parts = torch.autograd.grad(value, list(model.parameters()), create_graph=True)
        return sum(part.square().sum() for part in parts)

    assert_same(squared_gradient(fit(name, anchor, data)(model)), squared_gradient(plain), model)


@pytest.mark.parametrize("distance", DISTANCES)
@pytest.mark.parametrize("name", BGLN_S)
def test_bgln_s_is_algorithm_1_on_its_draw(anchor, name, distance):
    model = moved(anchor)
    summary = fit(name, anchor, labelled(), samples=20, **distance)
    probe = summary.estimator.probe(summary.state, summary.anchor, summary.context.at(5))
    masks = [gate.slope for gate in probe.gates]
    assert len(probe.inputs) == 20
    assert len(torch.cat(masks, 1).unique(dim=0)) > 3, "each sample has masks of its own"
    z0, dz = oracles.algorithm_1(anchor, model, probe.inputs, masks)
    assert_same(summary(model, draw=5), oracles.mean_rho(z0, z0 + dz, **distance), model)


@pytest.mark.parametrize("samples", [2, 20_000])
@pytest.mark.parametrize("name", BGLN_S)
def test_bgln_s_is_unbiased_for_enumerated_gates(name, samples):
    """Also with fewer samples than classes. The bound is 4.5 measured standard errors."""
    anchor = mlp(3, 3, 3, 2)
    model, data = moved(anchor, 0.5), labelled(90, 3)
    summary, calls = fit(name, anchor, data, samples=samples, reuse=1), 1500 if samples == 2 else 60
    draws = torch.stack([with_gradient(summary(model), model) for _ in range(calls)])
    expected = oracles.bgln(oracles.enumerated_gates, name, anchor, model, *data)
    error = (draws.mean(0) - with_gradient(expected, model)).abs()
    assert (error <= 4.5 * draws.std(0) / calls**0.5 + 1e-9).all()
    assert error[0] < (0.1 if samples == 2 else 0.005) * expected


class TestExactCases:
    def test_ewc_is_the_linearized_fsd_when_one_weight_changes(self, anchor):
        model, (inputs, _) = moved(anchor, 0), labelled()
        with torch.no_grad():
            model[0].weight[2, 1] += 0.7
        expected = oracles.ntk(anchor, model, inputs).item()
        assert expected > 0
        assert fit("ewc", anchor, inputs)(model).item() == pytest.approx(expected, rel=1e-10)

    def test_kfac_is_true_when_only_the_last_layer_changes(self, anchor):
        model, (inputs, _) = moved(anchor, only=["4.weight", "4.bias"]), labelled()
        expected = oracles.true_fsd(anchor, model, inputs).item()
        assert fit("kfac", anchor, inputs)(model).item() == pytest.approx(expected, rel=1e-10)

    @pytest.mark.parametrize("name", ["ntk[size=700]", "bgln-d", "bgln-d-cw"])
    def test_true_for_a_single_linear_layer(self, name):
        anchor = nn.Linear(4, 3).double()
        model, data = moved(anchor), labelled(700)
        assert_same(fit(name, anchor, data)(model), oracles.true_fsd(anchor, model, data[0]), model)
