"""laftr linearizes any pointwise activation, and BGLN takes none of them for linear."""

import math
from functools import partial

import layer_oracles
import pytest
import torch
from expectations import assert_plain
from problems import assert_same, labelled, mlp, moved
from torch import nn
from torch.nn import functional
from zoo import Apply, Residual, labelled_noise, with_head

from fsdbench.estimators import Unsupported, estimate_together, fit

IN_PLACE_TOO = "CELU ELU Hardsigmoid Hardswish Hardtanh LeakyReLU Mish ReLU6 RReLU SELU SiLU"
OTHERS = "GELU Hardshrink LogSigmoid Sigmoid Softplus Softshrink Softsign Tanh Tanhshrink"


def swish_in_place(s):
    s = s.clone()
    s *= s.clone().sigmoid()
    return s


WRITTEN = {
    "swish": lambda s: s * torch.sigmoid(s),
    "swish, in place": swish_in_place,
    "swish as a quotient": lambda s: s / (1 + (-s).exp()),
    "gelu": lambda s: 0.5 * s * (1 + torch.tanh(0.8 * (s + 0.04 * s**3))),
    "gelu by erf": lambda s: s * (1 + torch.erf(s / math.sqrt(2))) / 2,
    "sine": lambda s: torch.sin(input=3 * s),
    "clamp": lambda s: s.clamp(min=0),
    "clamp_": lambda s: s.clone().clamp_(-0.2, 0.3),
    "max": lambda s: torch.max(torch.zeros_like(s), s),
    "squared relu": lambda s: s.relu() ** 2,
    "square": lambda s: s * s,
    "bump": lambda s: 1 / (1 + 2 ** s.abs()),
}
ACTIVATIONS = (
    {name: getattr(nn, name) for name in f"{IN_PLACE_TOO} {OTHERS}".split()}
    | {
        f"{name}, in place": partial(getattr(nn, name), inplace=True)
        for name in IN_PLACE_TOO.split()
    }
    | {"Threshold": partial(nn.Threshold, 0.1, -1.0)}
    | {name: partial(Apply, function, pointwise=True) for name, function in WRITTEN.items()}
)


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_laftr_linearizes_it_and_bgln_refuses_it(kind):
    anchor, data = mlp(4, 6, 5, 3, activation=ACTIVATIONS[kind]).eval(), labelled(8)
    assert_plain("laftr", anchor, moved(anchor), data)
    for name in ("bgln-s", "bgln-d"):
        with pytest.raises(Unsupported, match="in layer '1'"):
            fit(name, anchor, data)


# torch has no forward derivative for RReLU in place.
@pytest.mark.parametrize("kind", [kind for kind in ACTIVATIONS if kind != "RReLU, in place"])
def test_ntk_has_a_gradient_with_it(kind):
    anchor = mlp(4, 5, 2, activation=ACTIVATIONS[kind]).eval()
    assert_plain("ntk", anchor, moved(anchor), labelled(4))


@pytest.mark.parametrize("limit", [10, 10**6])
def test_ntk_where_torch_cannot_differentiate_its_forward_mode(limit, monkeypatch):
    for name in ("WHOLE_LIMIT", "PASS_LIMIT"):
        monkeypatch.setattr(f"fsdbench.estimators.core.passes.{name}", limit)
    anchor = nn.Sequential(mlp(4, 6), nn.GLU(), nn.Hardsigmoid(), mlp(3, 2))
    assert_plain("ntk", anchor, moved(anchor), labelled(5), distance="kl")


def written_network():
    """Pointwise calls that need no gate stand before and between those that do."""
    data = labelled_noise(5, 2, 4)
    layers = [
        Apply(lambda x: x.sin() * x * torch.arange(4).exp() / 9),
        nn.Conv1d(2, 2, 2),
        Residual(Apply(WRITTEN["swish"], pointwise=True), Apply(lambda x: x * 0.5)),
        nn.Conv1d(2, 2, 2),
        Apply(WRITTEN["sine"], pointwise=True),
    ]
    return with_head(layers, data[0]), data


@pytest.mark.parametrize("limit", [10, 10**6])
def test_written_activations_in_passes_and_in_a_shared_pass(limit, monkeypatch):
    for name in ("WHOLE_LIMIT", "PASS_LIMIT"):
        monkeypatch.setattr(f"fsdbench.estimators.core.passes.{name}", limit)
    anchor, (inputs, _) = written_network()
    model, halves = moved(anchor), inputs.split(3)
    found = estimate_together([fit("laftr", anchor, half) for half in halves], model).sum()
    assert_same(found, sum(layer_oracles.laftr(anchor, model, half) for half in halves), model)


def test_gates_recorded_during_a_call_serve_inference_and_torch_func(monkeypatch):
    monkeypatch.setattr("fsdbench.estimators.core.passes.WHOLE_LIMIT", 10)
    anchor, (inputs, _) = written_network()
    model, summary = moved(anchor), fit("laftr", anchor, inputs)
    plain = layer_oracles.laftr(anchor, model, inputs)
    with torch.inference_mode():
        assert summary(model).item() == pytest.approx(plain.item())

    class Penalty(nn.Sequential):
        def forward(self):
            return summary(self[0])

    penalty = Penalty(model)
    gradient = torch.func.grad(lambda p: torch.func.functional_call(penalty, p, ()))
    found = gradient(dict(penalty.named_parameters()))["0.1.weight"]
    torch.testing.assert_close(found, torch.autograd.grad(plain, model[1].weight)[0])


def test_a_written_activation_is_zero_at_the_anchor_in_bfloat16():
    anchor = mlp(4, 6, 3, activation=ACTIVATIONS["gelu"]).bfloat16()
    summary = fit("laftr", anchor, labelled())
    assert summary(anchor) < 1e-6 * summary(moved(anchor))


def test_prelu_keeps_the_anchors_signs_and_the_models_leak():
    anchor, (inputs, _) = mlp(4, 5, 3, activation=partial(nn.PReLU, 5)), labelled(8)
    model = moved(anchor)
    s = model[0](inputs)
    z1 = model[2](torch.where(anchor[0](inputs) > 0, s, model[1].weight * s))
    plain = (z1 - anchor(inputs).detach()).square().sum(1).mean() / 2
    assert_same(fit("laftr", anchor, inputs)(model), plain, model)


class OwnBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, s):
        ctx.save_for_backward(s)
        return s.relu()

    @staticmethod
    def backward(ctx, g):
        return g * (ctx.saved_tensors[0] > 0)


@pytest.mark.parametrize(
    ("name", "function", "message"),
    [
        ("laftr", lambda s: torch.where(s > 0, s, 0), "gt in layer '1'"),
        ("laftr", lambda s: s.sort().values, "sort in layer '1'"),
        ("laftr", lambda s: s.relu().sqrt(), "sqrt where it has no finite derivative"),
        ("laftr", OwnBackward.apply, "relu in layer '1' within an autograd.Function"),
        ("bgln-s", OwnBackward.apply, "relu in layer '1' within an autograd.Function"),
        ("ntk", OwnBackward.apply, "cannot linearize layer '1'"),
        ("bgln-d", partial(functional.layer_norm, normalized_shape=[6]), "layer_norm in layer '1'"),
    ],
)
def test_what_cannot_be_linearized_is_named(name, function, message):
    with pytest.raises(Unsupported, match=message):
        fit(name, mlp(4, 6, 3, activation=partial(Apply, function)), labelled())
