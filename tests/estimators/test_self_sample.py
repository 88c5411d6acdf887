import itertools

import peft
import pytest
import torch
import transformers
from expectations import first_probe
from problems import assert_same, moved
from torch import nn
from transformers_zoo import VOCABULARY, bert, gpt2, kl_per_token, padded, sentences

from fsdbench.estimators import FsdError, Unsupported, fit, load, true_fsd


class Chain(nn.Module):
    """A Markov chain over three tokens, whose logits are the rows of one table."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(3, 3)

    def forward(self, ids):
        return self.table(ids)


def drawn(anchor, **options):
    return first_probe(fit("self-sample", anchor, None, distance="kl", **options)).inputs


def test_the_value_is_the_kl_on_the_drawn_text():
    anchor = gpt2().double()
    model = moved(anchor, 0.05)
    summary = fit("self-sample", anchor, None, distance="kl", per="position", samples=6, length=5)
    expected = kl_per_token(anchor, model, first_probe(summary).inputs.tolist())
    assert_same(summary(model, draw=0), expected, model)


@pytest.mark.parametrize("skip", [0, 2])
def test_a_plain_module_writes_its_own_distribution(skip):
    anchor = Chain()
    step = anchor.table.weight.detach().softmax(1)
    first = torch.linalg.matrix_power(step, skip)[1]
    rows = drawn(anchor, samples=20_000, length=3, start=1, skip=skip)
    for a, b, c in itertools.product(range(3), repeat=3):
        share = (rows == torch.tensor([a, b, c])).all(1).double().mean()
        assert abs(share - first[a] * step[a, b] * step[b, c]) < 0.006


def test_the_key_value_cache_gives_the_text_of_plain_passes():
    class Plain(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.inner = model

        def forward(self, ids):
            hidden = self.inner.transformer(ids).last_hidden_state
            return self.inner.lm_head(hidden)

    anchor, options = gpt2().double(), {"samples": 16, "length": 9, "start": 1, "skip": 0}
    assert torch.equal(drawn(anchor, **options), drawn(Plain(anchor), **options))


def test_each_token_is_read_once():
    anchor, widths = gpt2(), []
    anchor.transformer.wte.register_forward_pre_hook(lambda _, ids: widths.append(ids[0].shape[1]))
    drawn(anchor, samples=2, length=9, skip=4)
    assert widths.count(1) == 12


def test_the_settings_for_generate_do_not_narrow_the_text():
    anchor = gpt2()
    before = drawn(anchor, samples=64, length=4)
    anchor.generation_config.update(do_sample=True, top_k=1, temperature=0.1)
    assert torch.equal(drawn(anchor, samples=64, length=4), before)
    assert len(before.unique()) > VOCABULARY / 2


def test_text_as_long_as_the_models_positions_can_be_drawn():
    assert drawn(gpt2(), samples=2, length=32).shape == (2, 32)


def test_a_sequence_serves_few_calls():
    anchor = gpt2()
    summary = fit("self-sample", anchor, None, distance="kl", samples=4, length=6, reuse=3)
    model = moved(anchor, 0.05)
    with torch.no_grad():
        values = [float(summary(model)) for _ in range(36)]
    assert max(map(values.count, values)) == 3


def test_only_the_length_is_kept_and_it_is_the_datas(tmp_path):
    anchor = gpt2()
    summary = fit("self-sample", anchor, torch.randint(VOCABULARY, (9, 11)), distance="kl")
    assert {name: int(value) for name, value in summary.state.items()} == {"length": 11}
    summary.save(tmp_path / "summary")
    model = moved(anchor, 0.05)
    assert load(tmp_path / "summary", anchor)(model, draw=2) == summary(model, draw=2)


@pytest.mark.parametrize("make", [bert, lambda: bert(transformers.BertForMaskedLM)])
def test_an_encoder_is_pointed_to_ngram(make):
    with pytest.raises(Unsupported, match="use ngram"):
        fit("self-sample", make(), padded(sentences()), distance="kl")


def test_another_estimator_says_that_it_needs_data():
    with pytest.raises(FsdError, match="data"):
        fit("ngram", gpt2(), None, distance="kl")


def test_the_start_token_may_stand_in_the_generation_settings():
    anchor = gpt2(bos_token_id=None)
    anchor.generation_config.bos_token_id = 7
    assert drawn(anchor, samples=3, length=4, skip=0)[:, 0].tolist() == [7] * 3


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [peft.PrefixTuningConfig, peft.PromptTuningConfig])
def test_an_adapter_with_a_prefix_writes_the_text_of_plain_passes(kind):
    config = kind(task_type="CAUSAL_LM", num_virtual_tokens=2)
    anchor = peft.get_peft_model(gpt2(), config).double().eval()

    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(VOCABULARY, 1).double()

        def forward(self, ids):
            return anchor(input_ids=ids).logits[:, -ids.shape[1] :].detach()

    options = {"samples": 16, "length": 9, "start": 1, "skip": 0}
    assert torch.equal(drawn(anchor, **options), drawn(Plain(), **options))


def followed(anchor, data, **options):
    return first_probe(fit("self-sample", anchor, data, distance="kl", **options)).inputs


def test_with_data_it_writes_on_from_the_frequent_tokens():
    anchor = Chain()
    anchor.table.weight.data = 50 * torch.eye(3)  # It repeats its last token.
    data = torch.multinomial(torch.tensor([3.0, 1]), 400 * 40, replacement=True).view(400, 40) + 1
    assert followed(anchor, data, prompt=0).unique().tolist() == [0]
    shares = followed(anchor, data, samples=4000)[:, 0].bincount() / 4000
    torch.testing.assert_close(shares, torch.tensor([0, 0.75, 0.25]), rtol=0, atol=0.02)


def test_a_token_that_it_writes_too_often_is_damped():
    anchor, data = Chain(), torch.randint(3, (400, 40))
    anchor.table.weight.data = torch.tensor([2.0, 0, 0]).repeat(3, 1)
    model = moved(anchor, 0)
    model.table.weight.data[0] = 0
    assert (followed(anchor, data, prompt=0) == 0).double().mean() > 0.75
    assert (followed(anchor, data) == 0).double().mean() == pytest.approx(1 / 3, abs=0.03)
    found = fit("self-sample", anchor, data, distance="kl")(model).item()
    assert found == pytest.approx(true_fsd(anchor, model, data, distance="kl"), rel=0.1)


def test_without_ten_texts_the_data_gives_only_the_length():
    anchor, data = gpt2(), torch.randint(3, VOCABULARY, (9, 7)).repeat(5, 1)
    assert torch.equal(followed(anchor, data), drawn(anchor, length=7))


def test_padding_is_no_frequent_token():
    data = padded(sentences(200, vocabulary=8), side="left")
    assert fit("self-sample", gpt2(), data).state["prompt/ids"].tolist() == [3, 4, 5, 6, 7]


def test_after_a_prompt_the_cache_gives_the_text_of_plain_passes(monkeypatch):
    anchor, data = gpt2().double(), torch.randint(3, VOCABULARY, (100, 25))
    cached = followed(anchor, data, samples=8)
    monkeypatch.setattr("fsdbench.estimators.self_sample.same_outputs", lambda *_: False)
    assert torch.equal(cached, followed(anchor, data, samples=8))
