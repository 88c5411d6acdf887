"""Autograd hides an embedding's `padding_idx` row, and the curvature must not."""

import copy

import pytest
import torch
from torch import nn

from fsdbench.estimators import fit, true_fsd


class Twice(nn.Embedding):
    """Its table has a use outside any layer too."""

    def forward(self, ids):
        return super().forward(ids) * self.weight[1, 0]


@pytest.mark.parametrize("name", ["ewc", "kfac", "ekfac", "ntk"])
@pytest.mark.parametrize("kind", [nn.Embedding, Twice])
def test_a_change_in_the_padding_row_counts(kind, name):
    anchor, ids = kind(4, 3, padding_idx=0).double(), torch.arange(24).reshape(8, 3) % 4
    model = copy.deepcopy(anchor)
    model.weight.data[0, 1] += 0.5
    assert fit(name, anchor, ids)(model).item() == pytest.approx(true_fsd(anchor, model, ids))
