"""`drift_by_layer`, against swaps made by hand."""

import copy

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from problems import mlp, moved
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, TensorDataset
from transformers_zoo import gpt2, kl_per_token, padded, sentences

from fsdbench.estimators import Unsupported, drift_by_layer

ROWS = sentences(6)


def swapped(anchor, model, name):
    hybrid = copy.deepcopy(anchor)
    hybrid.set_submodule(name, model.get_submodule(name))
    return hybrid


def by_hand(anchor, model, x, names):
    gaps = {name: swapped(anchor, model, name).eval()(x) - anchor.eval()(x) for name in names}
    expected = {name: gap.square().sum().item() / 2 / len(x) for name, gap in gaps.items()}
    return pytest.approx(expected, rel=1e-4)


def test_weights_statistics_and_settings_count_and_neither_network_changes():
    anchor = nn.Sequential(
        nn.Linear(4, 6), nn.BatchNorm1d(6), nn.LeakyReLU(), nn.Linear(6, 5), nn.Linear(5, 3)
    )
    model, x = moved(anchor, only=["0.bias", "4.weight"]), torch.randn(50, 4)
    model(x + 1)
    model[2].negative_slope = 0.5
    before = [(list(n), copy.deepcopy(n.state_dict())) for n in (anchor, model)]
    found = drift_by_layer(anchor, model, DataLoader(TensorDataset(x), 7, True), batch_size=20)
    for network, (layers, state) in zip((anchor, model), before, strict=True):
        assert list(network) == layers
        assert all(layer.training for layer in layers)
        assert all(parameter.requires_grad for parameter in network.parameters())
        torch.testing.assert_close(network.state_dict(), state, rtol=0, atol=0)
    assert found == by_hand(anchor, model, x, "0124")
    assert drift_by_layer(anchor, copy.deepcopy(anchor), x) == {}


@pytest.mark.parametrize(("room", "passes"), [(2**30, 3), (0, 4)])
def test_a_pass_for_each_changed_module_and_one_for_the_anchor(room, passes, monkeypatch):
    monkeypatch.setattr("fsdbench.estimators.core.drift._KEPT_BYTES", room)
    anchor, x, rows = mlp(4, 6, 6, 6, 3), torch.randn(1000, 4).double(), []
    anchor.register_forward_pre_hook(lambda _, given, note=rows.append: note(len(given[0])))
    model = moved(anchor, only=["0.weight", "2.bias"])
    found = drift_by_layer(anchor, model, x)
    assert sum(rows) // 1000 == passes
    assert found == by_hand(anchor, model, x, "02")


def pruned(model):
    prune.l1_unstructured(model[1][0], "weight", 0.5)
    return model, ["1.0"]


def narrowed(model):
    model[1][0], model[1][2] = nn.Linear(5, 2), nn.Linear(2, 5)
    return model, ["1"]


def quantized(model):
    return torch.ao.quantization.quantize_dynamic(model, {"0", "2"}, torch.qint8), ["0", "2"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("change", [pruned, narrowed, quantized])
def test_modules_of_another_structure(change):
    anchor = nn.Sequential(nn.Linear(4, 5), mlp(5, 8, 5).float(), nn.Linear(5, 3))
    (model, names), x = change(copy.deepcopy(anchor)), torch.randn(40, 4)
    assert drift_by_layer(anchor, model, x) == by_hand(anchor, model, x, names)


def test_a_tied_weight_moves_once_and_a_large_model_goes_by_block():
    model = moved(anchor := gpt2(n_layer=6), 0.1)
    found = drift_by_layer(anchor, model, padded(ROWS))
    names = ["wte", "wpe", *(f"h.{n}" for n in range(6)), "ln_f"]
    assert list(found) == [f"transformer.{name}" for name in names]
    for name, value in found.items():
        hybrid = copy.deepcopy(anchor)
        hybrid.get_submodule(name).load_state_dict(model.get_submodule(name).state_dict())
        assert value == pytest.approx(kl_per_token(anchor, hybrid, ROWS).item(), rel=1e-3)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(4))
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.third = nn.Linear(4, 4, bias=False)
        self.second.weight = self.third.weight = self.first.weight
        self.again, self.last = self.first, self.third

    def forward(self, x):
        return self.last(self.again(self.third(self.second(self.first(x + self.shift).tanh()))))


def test_every_tensor_is_in_just_one_part():
    model, x = moved(anchor := Tied()), torch.randn(30, 4)
    parts = {"shift": ["shift"], "first": ["first.weight", "first.bias"], "second": ["second.bias"]}
    expected = {}
    for name, keys in parts.items():
        hybrid = copy.deepcopy(anchor)
        hybrid.load_state_dict({key: model.get_parameter(key) for key in keys}, strict=False)
        expected[name] = (hybrid(x) - anchor(x)).square().sum().item() / 60
    assert drift_by_layer(anchor, model, x) == pytest.approx(expected, rel=1e-4)
    assert list(drift_by_layer(anchor.first, model.first, x)) == [""]


@pytest.mark.parametrize("both", [False, True])
def test_adapters_have_the_names_of_their_base(both):
    def adapted(rank):
        config = LoraConfig(r=rank, fan_in_fan_out=True, init_lora_weights=False)
        return get_peft_model(copy.deepcopy(base), config).eval()

    base = gpt2(n_layer=2)
    anchor, model = adapted(3) if both else base, adapted(2)
    old, new = anchor.get_base_model() if both else base, model.get_base_model()
    names = [f"transformer.h.{n}.attn.c_attn" for n in range(2)]
    expected = {name: kl_per_token(old, swapped(old, new, name), ROWS).item() for name in names}
    assert drift_by_layer(anchor, model, padded(ROWS)) == pytest.approx(expected, rel=1e-3)


def rescaled(anchor):
    model = gpt2(scale_attn_weights=False, n_layer=2)
    model.load_state_dict(anchor.state_dict())
    return model


def prompted(anchor):
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return get_peft_model(copy.deepcopy(anchor), config)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (rescaled, "scale_attn_weights is True and False"),
        (prompted, "soft prompt"),
        (lambda anchor: copy.deepcopy(anchor).bfloat16(), "the wider type"),
        (lambda _: gpt2(n_embd=4, n_layer=2), "'transformer.wte' does not work among"),
        (lambda anchor: nn.Sequential(anchor), "Just one of the networks has '0'"),
    ],
)
def test_what_cannot_be_split_is_refused(other, words):
    with pytest.raises(Unsupported, match=words):
        drift_by_layer(anchor := gpt2(n_layer=2), other(anchor), padded(ROWS))
