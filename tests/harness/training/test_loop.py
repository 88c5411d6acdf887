import pytest
import torch
from torch import nn

from fsdbench.datasets import Examples
from fsdbench.harness.training.loop import adam, train


@pytest.mark.parametrize("cut", [lambda w: w[:3, :4], lambda w: w[::2, ::2], lambda w: w.T[:3, :4]])
def test_a_parameter_that_is_a_slice_trains_as_its_contiguous_twin(cut):
    sliced, twin = nn.Linear(4, 3, bias=False), nn.Linear(4, 3, bias=False)
    sliced.weight = nn.Parameter(cut(torch.randn(6, 8)))
    twin.load_state_dict(sliced.state_dict())
    examples = Examples(torch.randn(12, 4), torch.arange(12) % 3)
    for model in (sliced, twin):
        list(train(model, examples, lr=0.1, batch_size=4, stops=[5], seed=0))
    torch.testing.assert_close(sliced.weight, twin.weight)


def test_parameters_without_gaps_keep_the_fused_kernel():
    parameters = [nn.Parameter(torch.ones(3, 4)), nn.Parameter(torch.ones(3, 4).T)]
    assert adam([{"params": parameters}], 0.1).defaults["fused"]
