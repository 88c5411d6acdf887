"""Uses of a parameter that look like a layer. Found or not, the diagonal must be the exact one."""

import oracles
import pytest
import torch
from problems import assert_same, moved
from torch import nn
from torch.nn import functional

from fsdbench.estimators import fit


class Written(nn.Module):
    """Three tokens of three features, so that no axis is known by its length."""

    def __init__(self, function):
        super().__init__()
        self.function, self.embed = function, nn.Embedding(3, 3)
        self.matrix, self.vector = nn.Parameter(torch.randn(3, 3)), nn.Parameter(torch.randn(3))

    def forward(self, ids):
        return self.function(self, self.embed(ids), ids).tanh().cumsum(1)


def in_place(net, x, _):
    y = x.clone()
    y.mul_(net.vector)
    y.add_(net.matrix)
    return y


def time_first(net, x, _):
    rows = x.transpose(0, 1).reshape(-1, 3)
    return torch.addmm(net.vector, rows, net.matrix).view(3, -1, 3).transpose(0, 1)


def batch_between(net, x, _):
    y = torch.stack([x, x.square()])
    return functional.linear(y, net.matrix, net.vector).sum(0)


def positions(net):
    return functional.embedding(torch.arange(3), net.matrix)


USES = {
    "in place": in_place,
    "time first": time_first,
    "batch between two axes": batch_between,
    "scale and shift": lambda net, x, _: net.vector * x + net.matrix,
    "scale of a narrower tensor": lambda net, x, _: x[..., :1] * net.vector,
    "scaled sum": lambda net, x, _: torch.add(x, net.vector, alpha=3),
    "shift of the positions": lambda net, x, _: x + net.vector[:, None],
    "expanded": lambda net, x, _: torch.cat([net.vector.expand(len(x), 2, 3), x], 1),
    "expanded without the batch": lambda net, x, _: x * net.vector.expand(3, 3),
    "scaled product": lambda net, x, _: torch.addmm(net.vector, x[:, 0], net.matrix, beta=2),
    "positions": lambda net, x, _: x + positions(net),
    "positions twice": lambda net, x, _: (x + (p := positions(net))) * p,
    "one table for tokens and positions": lambda net, x, _: x + net.embed(torch.arange(3)[None]),
    "two lookups and a head": lambda net, x, ids: functional.linear(
        x * net.embed(ids.flip(1)), net.embed.weight, net.vector
    ),
    "head by a product": lambda net, x, _: x @ net.embed.weight.T,
    "shared bias": lambda net, x, _: functional.linear(x, net.matrix, net.vector) * net.vector,
}


@pytest.mark.parametrize("use", USES)
def test_the_diagonal_is_exact(use):
    model, ids = moved(anchor := Written(USES[use]).double()), torch.randint(3, (3, 3))
    assert_same(fit("ewc", anchor, ids)(model), oracles.ewc(anchor, model, ids), model)


def test_the_diagonal_has_the_padding_row_that_autograd_hides():
    anchor = Written(lambda net, x, ids: x * functional.embedding(ids, net.matrix, net.padding))
    anchor.padding, ids = -1, torch.arange(9).reshape(3, 3) % 3
    found = fit("ewc", anchor.double(), ids)(model := moved(anchor))
    anchor.padding = model.padding = None
    assert_same(found, oracles.ewc(anchor, model, ids), model)


@pytest.mark.parametrize("name", ["kfac", "ekfac", "layerwise"])
def test_a_cast_that_changes_nothing_does_not_hide_a_layer(name):
    class Cast(nn.Linear):
        def forward(self, x):
            return functional.linear(x, self.weight.to(x.dtype), self.bias.type_as(x))

    model, inputs = moved(anchor := Cast(4, 3).double()), torch.randn(9, 4).double()
    assert_same(fit(name, anchor, inputs)(model), oracles.true_fsd(anchor, model, inputs), model)
