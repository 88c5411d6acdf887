"""The quadratics on transformers, against dense forms that run each sentence alone, unpadded."""

import factor_oracles
import pytest
import torch
import transformers
from problems import assert_same, moved
from torch import nn
from torch.nn import functional
from transformers_zoo import bert, gpt2, padded, sentences
from zoo import labelled_noise, settled

from fsdbench.estimators import Unsupported, fit, load
from fsdbench.estimators.core.interface import Term
from fsdbench.estimators.curvature import diagonal, gauss_newton, taps

QUADRATICS = ["ewc", "kfac", "ekfac", "layerwise"]
WORDS = {"vocab_size": 6}
SIZES = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 5, "initializer_range": 0.5}
ROWS = [[3, 4], [5, 3, 5], [4, 4, 1, 3], [2, 5, 4]]  # With repeats, whose gradients add up.


def llama(**changes):
    config = transformers.LlamaConfig(**WORDS, **SIZES, num_key_value_heads=1, **changes)
    return transformers.LlamaForCausalLM(config)


MODELS = {
    "gpt2": lambda: gpt2(**WORDS, n_embd=4, n_inner=5, n_positions=6),
    "llama": llama,
    "tied llama": lambda: llama(tie_word_embeddings=True, attn_implementation="eager"),
    "bert": lambda: bert(**WORDS, **SIZES, max_position_embeddings=6, num_labels=3),
    "masked bert": lambda: bert(transformers.BertForMaskedLM, **WORDS, **SIZES),
}


class Logits(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, inputs):
        return self.network(inputs).logits


def plain(name, anchor, model, rows, **options):
    inputs = [torch.as_tensor(row) for row in rows]
    return getattr(factor_oracles, name)(Logits(anchor), Logits(model), inputs, **options)


def pair(kind):
    anchor = moved(MODELS[kind]().double().eval(), 0.1)
    return anchor, moved(anchor)


def assert_close(found, expected):
    """Llama and T5 normalize in float32, whatever their own type."""
    assert found.item() == pytest.approx(expected.item(), rel=1e-5, abs=0)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("name", QUADRATICS)
def test_padded_sentences(name, kind):
    anchor, model = pair(kind)
    found = fit(name, anchor, padded(ROWS), per="example")(model)
    expected = plain(name, anchor, model, ROWS, distance="kl")
    if "llama" in kind:
        assert_close(found, expected)
    else:
        assert_same(found, expected, model)


@pytest.mark.parametrize("name", QUADRATICS)
def test_a_vision_transformer(name):
    config = transformers.ViTConfig(image_size=4, patch_size=2, num_channels=1, **SIZES)
    images = labelled_noise(5, 1, 4, 4)[0]
    anchor = settled(transformers.ViTForImageClassification(config), images)
    model = moved(anchor)
    found = fit(name, anchor, {"pixel_values": images}, distance="euclidean")(model)
    assert_same(found, plain(name, anchor, model, images), model)


@pytest.mark.parametrize("name", QUADRATICS)
def test_a_summary_per_position_is_saved_and_loaded(name, tmp_path):
    anchor, model = pair("gpt2")
    windows = torch.tensor([row[:3] for row in ROWS[1:]])
    fit(name, anchor, windows, distance="kl", per="position").save(tmp_path / "summary")
    expected = plain(name, anchor, model, windows, distance="kl") / 3
    assert_same(load(tmp_path / "summary", model)(model), expected, model)


@pytest.mark.parametrize("name", QUADRATICS)
def test_small_pieces_change_nothing(name, monkeypatch):
    anchor, model = pair("gpt2")
    data = padded(sentences(7, 4, 6))
    whole = fit(name, anchor, data, distance="kl")(model)
    monkeypatch.setattr(diagonal, "_BLOCK", 8)
    for module in (taps, gauss_newton):
        monkeypatch.setattr(module, "MAX_VALUES", 1)
    assert_same(fit(name, anchor, data, distance="kl")(model), whole, model)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("name", ["ewc", "kfac"])
def test_each_probe_is_one_backward_pass_for_all_parameters(name, kind):
    anchor, passes = pair(kind)[0], []

    def count(_, __, outputs):
        if outputs.logits.requires_grad:
            outputs.logits.register_hook(passes.append)

    anchor.register_forward_hook(count)
    fit(name, anchor, padded(ROWS), distance="kl", probes=2)
    assert len(passes) == 2


@pytest.mark.parametrize("name", ["kfac", "ekfac"])
def test_a_large_vocabulary_gets_no_factor(name):
    anchor = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50_257, **SIZES))
    state = fit(name, anchor, torch.randint(50_257, (2, 3)), distance="kl", probes=1).state
    assert state["D/lm_head.weight"].shape == (50_257, 4)
    assert max(tensor.numel() for tensor in state.values()) == 50_257 * 4
    assert "D/model.layers.0.mlp.up_proj.weight" not in state


class Tagger(nn.Module):
    """It masks token 0 by itself, so nothing in the data says what is padding."""

    def __init__(self, need_weights):
        super().__init__()
        self.embed, self.head = nn.Embedding(6, 4), nn.Linear(4, 2)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.need_weights = need_weights

    def forward(self, ids):
        x = self.embed(ids)
        y = self.attention(x, x, x, key_padding_mask=ids == 0, need_weights=self.need_weights)[0]
        return (self.head((x + y).tanh()) * (ids != 0)[..., None]).sum(1)


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("name", QUADRATICS)
def test_padding_that_only_the_network_knows_of(name, need_weights):
    model = moved(anchor := Tagger(need_weights).double())
    ids = functional.pad(padded(ROWS)["input_ids"], (0, 2))
    expected = getattr(factor_oracles, name)(anchor, model, list(map(torch.tensor, ROWS)))
    assert_same(fit(name, anchor, ids)(model), expected, model)


@pytest.mark.parametrize("name", ["kfac", "layerwise"])
def test_an_encoders_padding_is_not_its_decoders(name):
    sizes = {"d_model": 4, "d_kv": 2, "d_ff": 5, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**WORDS, decoder_start_token_id=0, **sizes)
    model = moved(anchor := transformers.T5ForConditionalGeneration(config).double().eval())
    targets = {f"decoder_{key}": value for key, value in padded(ROWS[::-1]).items()}
    data = padded(ROWS) | targets
    wider = data | {key: functional.pad(value, (0, 1)) for key, value in targets.items()}
    assert_close(*(fit(name, anchor, each, distance="kl")(model) for each in (data, wider)))


class Crossed(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x):
        return self.attention(x[:, :1], x, x)[0]


def test_cross_attention_splits_its_matrix_and_so_takes_the_diagonal():
    anchor, (inputs, _) = Crossed().double(), labelled_noise(5, 3, 4)
    model = moved(anchor, only=["attention.in_proj_weight"])
    expected = fit("ewc", anchor, inputs)(model)
    assert_same(fit("kfac", anchor, inputs)(model), expected, model)


def test_a_matrix_in_a_product_of_ones_own_is_refused():
    class Product(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T

    with pytest.raises(Unsupported, match="no factors for 'weight', which is used by matmul"):
        fit("kfac", Product(4, 3), torch.randn(5, 4))


def test_old_tasks_with_transposed_weights_are_summed_at_once():
    anchor, model = pair("gpt2")
    windows = torch.tensor([row[:3] for row in ROWS[1:]])
    summaries = [fit("kfac", one, windows, per="example") for one in (anchor, moved(anchor))]
    terms = [Term(s.state, s.anchor, s.context.at(0), 1.0) for s in summaries]
    together = summaries[0].estimator.combine(terms)
    assert_same(together(model), sum(summary(model) for summary in summaries), model)
