import copy

import pytest
import torch
from problems import mlp
from torch.nn.utils import prune
from transformers_zoo import gpt2

from fsdbench.harness.models.plain import Logits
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


class HeadFirst(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.hidden = torch.nn.Linear(6, 3), torch.nn.Linear(7, 6)

    def forward(self, inputs):
        return self.head(self.hidden(inputs).relu())


def test_the_head_is_the_layer_that_runs_last_and_is_not_pruned():
    model = HeadFirst()
    compression.prune(model, 0.5, compression.hidden_layers(model, torch.randn(2, 7)))
    assert [int((layer.weight == 0).sum()) for layer in (model.hidden, model.head)] == [21, 0]


def rounded(group, bits):
    levels = torch.linspace(group.min().item(), group.max().item(), 2**bits)
    return levels[(group[:, None] - levels).abs().argmin(1)]


@pytest.mark.parametrize("kind", ["linear", "convolution", "gpt2"])
def test_codes_span_each_group_of_an_outputs_inputs(kind):
    nn = torch.nn
    model, inputs = {
        "linear": (mlp(70, 5, 2).float(), torch.randn(2, 70)),
        "convolution": (
            nn.Sequential(nn.Conv2d(8, 4, 3), nn.Conv2d(4, 2, 1)),
            torch.randn(2, 8, 4, 4),
        ),
        "gpt2": (Logits(gpt2().float()), torch.tensor([[1, 2, 3], [4, 5, 6]])),
    }[kind]
    before, layers = copy.deepcopy(model), compression.hidden_layers(model, inputs)
    assert set(layers.values()) == {kind == "gpt2"}
    compression.to_codes(model, 3, layers)
    for name in layers:
        old, new = (network.get_submodule(name).weight.detach() for network in (before, model))
        old, new = (w.T if kind == "gpt2" else w.flatten(1) for w in (old, new))
        expected = [torch.cat([rounded(group, 3) for group in row.split(64)]) for row in old]
        torch.testing.assert_close(new, torch.stack(expected))
