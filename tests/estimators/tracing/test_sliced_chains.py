"""BGLN-D on one head of a multi-head network."""

import copy

import pytest
import torch
from problems import labelled, mlp, moved
from torch import nn

from fsdbench.estimators import Unsupported, fit


class Picking(nn.Module):
    def __init__(self, network, pick):
        super().__init__()
        self.network, self.pick = network, pick

    def forward(self, inputs):
        return self.pick(self.network(inputs))


def cut(network, rows):
    """The same function, from a last layer that has only these outputs."""
    network = copy.deepcopy(network)
    for name in ("weight", "bias"):
        setattr(network[-1], name, nn.Parameter(getattr(network[-1], name)[rows]))
    return network


@pytest.mark.parametrize("name", ["bgln-d", "bgln-d-cw", "bgln-d-var"])
@pytest.mark.parametrize("rows", [slice(2, 4), slice(-3, None), slice(1, None, 2)], ids=str)
def test_a_head_is_a_network_with_fewer_outputs(name, rows):
    anchor, data = mlp(4, 5, 5, 6), labelled()
    model = moved(anchor)
    expected = fit(name, cut(anchor, rows), data)(cut(model, rows))
    for pick in (lambda z: z[:, rows], lambda z: z[..., rows]):
        found = fit(name, Picking(anchor, pick), data)(Picking(model, pick))
        torch.testing.assert_close(found, expected)
    assert expected < fit(name, anchor, data)(model)


@pytest.mark.parametrize(
    "pick",
    [
        lambda z: z[:, [0, 0]],
        lambda z: z[:, 1:4].relu(),
        lambda z: z[:, 1:4][:, 1:],
        lambda z: z.reshape(-1, 2, 3)[:, :1],
        lambda z: z.reshape(-1, 2, 3)[..., :1],
    ],
)
def test_other_indexing_is_refused(pick):
    with pytest.raises(Unsupported, match="chain"):
        fit("bgln-d", Picking(mlp(4, 5, 6), pick), labelled())
