"""However a network is written, an estimator is right or refuses."""

import oracles
import pytest
import torch
from expectations import fit_small
from problems import NAMES, assert_same, labelled, mlp, moved
from torch import nn
from torch.nn import functional

from fsdbench.estimators import FsdError, Unsupported, fit, true_fsd


class Written(nn.Module):
    """An MLP's layers, declared out of order, under any forward."""

    def __init__(self, source, forward):
        super().__init__()
        self.c, self.a, self.b = source[4], source[0], source[2]
        self.shared = nn.ReLU(inplace=True)
        self.steps = forward

    def forward(self, x):
        return self.steps(self, x)


def with_activation(phi):
    return lambda net, x: net.c(phi(net.b(phi(net.a(x)))))


def results_discarded(net, x):
    for layer in (net.a, net.b):
        x = layer(x)
        x.relu_()
    return net.c(x)


STYLES = {
    "functional": with_activation(functional.relu),
    "in place": with_activation(lambda s: functional.relu(s, inplace=True)),
    "torch": with_activation(lambda s: torch.relu(input=s)),
    "method": with_activation(lambda s: s.relu()),
    "results discarded": results_discarded,
    "one module": lambda net, x: net.c(net.shared(net.b(net.shared(net.a(x))))),
    "view and dropout": lambda net, x: with_activation(
        lambda s: functional.dropout(s.relu(), 0.5, net.training)
    )(net, x.view(x.size(0), -1)),
}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("name", NAMES)
def test_the_way_of_writing_changes_nothing(name, style):
    anchor, data = mlp(4, 6, 5, 3), labelled()
    model = moved(anchor)
    found = fit(name, Written(anchor, STYLES[style]), data)(Written(model, STYLES[style]))
    assert_same(found, fit(name, anchor, data)(model), model)


@pytest.mark.parametrize("name", NAMES)
def test_images_and_outputs_without_a_last_axis(name):
    flat, (inputs, labels) = mlp(4, 6, 5, 1), labelled()
    model = moved(flat)

    def forward(net, x):
        return STYLES["method"](net, x.flatten(1)).squeeze(1)

    summary = fit_small(name, Written(flat, forward), (inputs.reshape(-1, 1, 2, 2), labels))
    plain = Written(flat, STYLES["method"]), Written(model, STYLES["method"])
    expected = fit_small(name, plain[0], (inputs, labels))(plain[1])
    assert_same(summary(Written(model, forward)), expected, model)


UNGATEABLE = {
    "tanh": torch.tanh,
    "leaky_relu": functional.leaky_relu,
    "clamp": lambda s: s.clamp(min=0),
    "mul": lambda s: s * s,
    "gt": lambda s: torch.where(s > 0, s, 0),
    "gelu": functional.gelu,
    "sin": torch.sin,
    "rdiv": lambda s: 1 / s,
    "to": lambda s: s.to(torch.int64).double(),
}


@pytest.mark.parametrize("operation", UNGATEABLE)
@pytest.mark.parametrize("name", ["bgln-s", "bgln-d"])
def test_bgln_names_a_nonlinearity_that_is_not_relu(name, operation):
    anchor = Written(mlp(4, 6, 5, 3), with_activation(UNGATEABLE[operation]))
    with pytest.raises(Unsupported, match=f"{operation} in its forward"):
        fit(name, anchor, labelled())


def test_a_refusal_names_the_layer():
    with pytest.raises(Unsupported, match="prelu in layer '1'"):
        fit("bgln-s", mlp(4, 6, 3, activation=nn.PReLU), labelled())


def residual(net, x):
    h = net.a(x).relu()
    return net.c(h + net.b(h).relu())


def called_twice(net, x):
    return net.c(net.b(net.b(net.a(x).relu()).relu()).relu())


def tied():
    network = mlp(4, 5, 5, 5, 3)
    network[4].weight = network[2].weight
    return network


def normalized():
    network = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.ReLU(), nn.Linear(5, 3))
    network(torch.randn(30, 4))
    return network.double().eval()


def convolutional():
    layers = [nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 2, 2), nn.ReLU(inplace=True), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(6, 3)).double()


ODD = {
    "residual": lambda: Written(mlp(4, 5, 5, 3), residual),
    "unused layer": lambda: Written(mlp(4, 5, 5, 3), lambda net, x: net.c(net.a(x).relu())),
    "called twice": lambda: Written(mlp(4, 5, 5, 3), called_twice),
    "tied": tied,
    "normalized": normalized,
    "convolutional": convolutional,
    "sequence": lambda: nn.Sequential(nn.Unflatten(1, (2, 2)), *mlp(2, 5, 3)),
}


@pytest.mark.parametrize("distance", ["euclidean", "kl"])
@pytest.mark.parametrize("kind", ODD)
def test_ewc_is_the_exact_diagonal_beyond_plain_layers(kind, distance):
    anchor, (inputs, _) = ODD[kind](), labelled(8)
    model = moved(anchor)
    expected = oracles.ewc(anchor, model, inputs, distance=distance)
    assert_same(fit("ewc", anchor, inputs, distance=distance)(model), expected, model)


@pytest.mark.parametrize("kind", ODD)
def test_laftr_is_true_while_no_gate_flips(kind):
    anchor, (inputs, _) = ODD[kind](), labelled(8)
    model = moved(anchor, 1e-6)
    expected = true_fsd(anchor, model, inputs)
    assert fit("laftr", anchor, inputs)(model).item() == pytest.approx(expected, rel=1e-6, abs=0)


@pytest.mark.parametrize("kind", ["called twice", "tied"])
@pytest.mark.parametrize("name", ["kfac", "ekfac"])
def test_a_shared_matrix_takes_the_diagonal(name, kind):
    anchor, (inputs, _) = ODD[kind](), labelled(8)
    model = moved(anchor, only=["b.weight", "2.weight"])
    assert_same(fit(name, anchor, inputs)(model), oracles.ewc(anchor, model, inputs), model)


def test_kfac_allows_an_unused_layer():
    anchor, (inputs, _) = ODD["unused layer"](), labelled()
    model = moved(anchor, only=["b.weight", "c.weight"])
    expected = true_fsd(anchor, model, inputs)
    assert fit("kfac", anchor, inputs)(model).item() == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["residual", "normalized", "convolutional", "sequence"])
def test_bgln_d_needs_a_chain(kind):
    with pytest.raises(Unsupported, match="needs a chain"):
        fit("bgln-d", ODD[kind](), labelled())


@pytest.mark.parametrize("name", ["exact", "coreset", "ntk", "laftr", "bgln-s"])
def test_a_network_that_works_in_place_corrupts_no_inputs(name):
    anchor = Written(mlp(4, 5, 5, 3), lambda net, x: STYLES["method"](net, x.mul_(2)))
    model, (inputs, _) = moved(anchor), labelled()
    before = inputs.clone()
    summary = fit(name, anchor, inputs)
    assert summary(model, draw=0) == summary(model, draw=0)
    assert summary(anchor).item() == pytest.approx(0, abs=1e-20)
    assert torch.equal(inputs, before)


def test_a_model_with_other_activations_than_the_anchor_is_refused():
    layers = mlp(4, 5, 5, 3)
    summary = fit("bgln-s", Written(layers, STYLES["method"]), labelled())
    with pytest.raises(FsdError, match="'steps' is 'called_twice' in the model"):
        summary(Written(layers, called_twice))


@pytest.mark.parametrize(
    ("forward", "message"),
    [(lambda net, x: (net.a(x), x), "returns a tuple"), (lambda net, x: net.a(x).T, "first axis")],
)
def test_outputs_must_be_one_batched_tensor(forward, message):
    with pytest.raises(Unsupported, match=message):
        fit("coreset", Written(mlp(4, 5, 5, 3), forward), labelled())
