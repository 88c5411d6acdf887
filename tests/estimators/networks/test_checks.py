"""The one check that a network is a deterministic function of an example and its weights."""

import pytest
import torch
from torch import nn

from fsdbench.estimators import Unsupported
from fsdbench.estimators.networks.checks import require_deterministic


class Ending(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.ending, self.unsaved = ending, torch.rand(3)

    def forward(self, x):
        return self.ending(x, self.unsaved)


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        (lambda z, _: z + torch.randn_like(z), "random in eval mode"),
        (lambda z, _: z + 2e-4 * torch.randn_like(z), "a little noise"),
        (lambda z, _: z - z.mean(0), "rest of its batch"),
        (lambda z, _: z / len(z), "rest of its batch"),
        (lambda z, unsaved: z + 2e-4 * unsaved, r"state_dict\(\) lacks"),
    ],
)
def test_each_fault_is_named(ending, message):
    with pytest.raises(Unsupported, match=message):
        require_deterministic(Ending(ending), torch.randn(8, 3), "model", Ending(ending))
