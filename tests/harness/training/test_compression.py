import copy

import pytest
import torch
from problems import mlp
from torch.nn.utils import prune
from transformers_zoo import gpt2

from fsdbench.harness.training import compression


@pytest.mark.parametrize("bits", [3, 8])
def test_rounding_is_torchs_symmetric_quantization_in_groups(bits):
    model = mlp(64, 5).float()
    weight, bias, most = model[0].weight.clone(), model[0].bias.clone(), 2 ** (bits - 1) - 1
    scales, zeros = weight.detach().abs().amax(1) / most, torch.zeros(5, dtype=torch.int32)
    compression.quantize(model, bits)
    expected = torch.fake_quantize_per_channel_affine(weight, scales, zeros, 0, -most, most)
    torch.testing.assert_close(model[0].weight, expected)
    assert torch.equal(model[0].bias, bias)


def test_pruning_is_torchs():
    model = mlp(7, 6, 3)
    expected = copy.deepcopy(model)
    compression.prune(model, 0.3)
    for place in (0, 2):
        prune.l1_unstructured(expected[place], "weight", 0.3)
        assert torch.equal(model[place].weight, expected[place].weight)


def test_lora_changes_each_matrix_by_its_rank_and_nothing_else():
    model, inputs = mlp(7, 6, 5), torch.randn(20, 7).double()
    before, adapted = copy.deepcopy(model), compression.with_lora(model, 2)
    assert torch.equal(adapted(inputs), model(inputs))
    optimizer = torch.optim.Adam(adapted.parameters(), 0.1)
    for _ in range(3):
        adapted(inputs).square().mean().backward()
        optimizer.step()
    compression.merge_lora(adapted, model)
    torch.testing.assert_close(model(inputs), adapted(inputs))
    for place in (0, 2):
        assert torch.linalg.matrix_rank(model[place].weight - before[place].weight, rtol=1e-9) == 2
        assert torch.equal(model[place].bias, before[place].bias)


def test_embeddings_and_a_tied_head_are_left_alone():
    names = {name.split(".", 3)[-1] for name in compression.matrices(gpt2())}
    assert names == {"attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"}
