"""Tiny float64 networks and data."""

import copy
from itertools import pairwise

import torch
from torch import nn

from fsdbench.estimators import available

FOR_TOKENS = ["ngram", "self-sample"]
NAMES = [name for name in available() if name not in FOR_TOKENS]
"""The estimators that take real-valued inputs."""


def mlp(*widths, activation=nn.ReLU, bias=True):
    layers = []
    for pair in pairwise(widths):
        layers += [nn.Linear(*pair, bias=bias), activation()]
    return nn.Sequential(*layers[:-1]).double()


def moved(anchor, scale=0.2, only=None):
    model = copy.deepcopy(anchor)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if only is None or name in only:
                parameter += scale * torch.randn_like(parameter)
    return model


def labelled(rows=60, features=4):
    """Correlated inputs with a constant column, in unequal classes labelled 3, 7 and 9."""
    classes = torch.multinomial(torch.tensor([0.5, 0.3, 0.2]), rows, replacement=True)
    inputs = torch.randn(rows, features) @ torch.randn(features, features) / 2
    inputs = (inputs + torch.randn(3, features)[classes]).double()
    inputs[:, 0] = 0.25
    return inputs, torch.tensor([3, 7, 9])[classes]


def with_gradient(value, model):
    """The value, followed by its gradient, as one vector."""
    parts = torch.autograd.grad(value, list(model.parameters()), materialize_grads=True)
    return torch.cat([value.detach().reshape(1), *(part.flatten() for part in parts)])


def assert_same(found, expected, model):
    """Two estimates agree in value and gradient, and are not trivially zero."""
    found, expected = with_gradient(found, model), with_gradient(expected, model)
    assert expected[0] > 0
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-12)
