"""Padding, lengths, class axes and layers, against sentences that are run one at a time."""

import copy

import pytest
import torch
import transformers
from problems import assert_same, moved
from torch import nn
from torch.nn import functional
from transformers_zoo import bert, divergences, gpt2, kl_per_token, padded, sentences

import datasets as huggingface  # noqa: TID251
from fsdbench.estimators import (
    FsdError,
    Unsupported,
    fit,
    load,
    reliability,
    self_influence,
    true_fsd,
)

ROWS = sentences()
KL = {"distance": "kl", "per": "position"}
FORMS = {
    "padded": lambda: padded(ROWS),
    "encoding of lists": lambda: transformers.BatchEncoding({"input_ids": ROWS}),
    "ragged batches": lambda: [padded(ROWS[:2]), padded(ROWS[2:5]), padded(ROWS[5:])],
    "examples": lambda: [{"input_ids": row, "text": "unused"} for row in ROWS],
    "loader": lambda: torch.utils.data.DataLoader(ROWS, 2, collate_fn=padded),
    "data set": lambda: huggingface.Dataset.from_dict({"input_ids": ROWS, "text": ["a"] * 9}),
    "torch data set": lambda: huggingface.Dataset.from_dict({"input_ids": ROWS}).with_format("pt"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("per", ["example", "position"])
def test_only_real_tokens_count(form, per, tmp_path):
    model = moved(anchor := gpt2().double(), 0.05)
    each = divergences(anchor, model, ROWS)
    expected = torch.cat(each).sum() / (len(ROWS) if per == "example" else sum(map(len, ROWS)))
    data, options = FORMS[form](), {"distance": "kl", "per": per}
    assert true_fsd(anchor, model, data, **options) == pytest.approx(expected.item())
    fit("coreset", anchor, data, **options).save(tmp_path / "summary")
    assert_same(load(tmp_path / "summary", model)(model), expected, model)


@pytest.mark.parametrize("name", ["ntk", "laftr", "ewc", "kfac", "ekfac", "layerwise", "weights"])
def test_no_estimator_sees_how_much_padding_there_is(name):
    model = moved(anchor := gpt2().double(), 0.01)
    wide = {key: functional.pad(value, (0, 3)) for key, value in padded(ROWS).items()}
    first, second = (fit(name, anchor, data, **KL)(model) for data in (padded(ROWS), wide))
    assert first.item() == pytest.approx(second.item(), rel=1e-6 if name != "ewc" else 1e-5)
    if name in ("ntk", "laftr"):
        assert first.item() == pytest.approx(kl_per_token(anchor, model, ROWS).item(), rel=0.1)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 4))

    def forward(self, x):
        return self.layers(x)


@pytest.mark.parametrize("name", ["ewc", "kfac", "ekfac", "layerwise", "coreset"])
def test_a_mask_is_the_same_as_leaving_positions_out(name):
    model, x = moved(anchor := Tagger().double()), torch.randn(6, 5, 3).double()
    data, keys = (x, (torch.arange(5) < 3).repeat(6, 1)), {"input_key": 0, "mask_key": 1}
    assert_same(fit(name, anchor, data, **keys)(model), fit(name, anchor, x[:, :3])(model), model)
    with pytest.raises(Unsupported):
        fit("mixture", anchor, data, **keys)
    with pytest.raises(FsdError, match="does not fit its outputs"):
        fit(name, anchor, (x, torch.ones(6, 4)), **keys)
    with pytest.raises(FsdError, match="no position"):
        true_fsd(anchor, model, (x, torch.zeros(6, 5)), **keys)


def test_the_labels_as_a_mask_count_the_positions_that_predict_one():
    model, data = moved(anchor := gpt2().double(), 0.05), padded(ROWS)
    data["labels"] = data["input_ids"].masked_fill(data["attention_mask"] == 0, -100)
    data["labels"][:, :2] = -100
    expected = torch.cat([one[1:-1] for one in divergences(anchor, model, ROWS)]).mean()
    assert true_fsd(anchor, model, data, mask_key="labels", **KL) == pytest.approx(expected.item())
    assert_same(fit("exact", anchor, data, mask_key="labels", **KL)(model), expected, model)
    p, q = (n(**padded(ROWS)).logits.log_softmax(-1) for n in (anchor, model))
    everywhere = (p.exp() * (p - q)).sum(-1).mean().item()
    assert true_fsd(anchor, model, data, mask_key=False, **KL) == pytest.approx(everywhere)


@pytest.mark.parametrize(
    "make",
    [
        lambda: bert(num_labels=7),
        lambda: bert(transformers.BertForTokenClassification),
        lambda: gpt2(transformers.GPT2ForSequenceClassification, pad_token_id=0),
    ],
    ids=["classifier with as many classes as tokens", "tagger", "causal classifier"],
)
def test_classifiers(make):
    model, data = moved(anchor := make().double(), 0.05), FORMS["ragged batches"]()
    expected = kl_per_token(anchor, model, ROWS)
    assert true_fsd(anchor, model, data, **KL) == pytest.approx(expected.item())
    assert_same(fit("coreset", anchor, data, **KL)(model), expected, model)


def test_an_encoders_mask_is_not_taken_for_its_decoders():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=31, decoder_start_token_id=0, **sizes)
    model = moved(anchor := transformers.T5ForConditionalGeneration(config).eval(), 0.05)
    data = padded(ROWS) | {"labels": torch.randint(3, 31, (9, 7))}
    data["labels"][:, 5:] = -100
    p, q = (n(**data).logits[:, :5].double().log_softmax(-1) for n in (anchor, model))
    expected = (p.exp() * (p - q)).sum(-1).mean().item()
    assert true_fsd(anchor, model, data, **KL) == pytest.approx(expected, rel=1e-4)


def test_a_network_that_padding_would_change_is_refused_but_has_a_true_fsd():
    class Pooled(nn.Embedding):
        def forward(self, input_ids):
            return super().forward(input_ids).mean(1)

    model = moved(anchor := Pooled(31, 4))
    data = [{"input_ids": torch.tensor([row])} for row in ROWS]
    gaps = [
        (model(batch["input_ids"]) - anchor(batch["input_ids"])).square().sum() for batch in data
    ]
    assert true_fsd(anchor, model, data) == pytest.approx(sum(gaps).item() / 18)
    with pytest.raises(Unsupported, match="padding them changes"):
        fit("coreset", anchor, data)


@pytest.mark.parametrize("name", ["coreset", "ntk", "ewc", "kfac"])
def test_classes_on_the_second_axis(name):
    anchor, x = nn.Conv2d(2, 4, 1).double(), torch.randn(5, 2, 3, 3).double()
    model = moved(anchor, 1e-3, only=["bias"])
    model.bias.data[1:] = anchor.bias[1:]
    p, q = (network(x).log_softmax(1) for network in (anchor, model))
    expected = (p.exp() * (p - q)).sum(1).mean().item()
    assert true_fsd(anchor, model, x, class_axis=1, **KL) == pytest.approx(expected)
    if name != "kfac":
        found = fit(name, anchor, x, class_axis=1, **KL)(model).item()
        assert found == pytest.approx(expected, rel=0.01)
    assert fit(name, anchor, x, distance="kl").selection.class_axis == 1


def test_a_layer_serves_a_model_with_a_new_head():
    anchor = nn.Sequential(nn.Linear(4, 6), nn.ReLU(inplace=True), nn.Linear(6, 3)).double()
    model, x = moved(anchor), torch.randn(10, 4).double()
    model[2] = nn.Linear(6, 8).double()
    expected = (model[0](x) - anchor[0](x)).square().sum() / 20
    assert true_fsd(anchor, model, x, layer="0") == pytest.approx(expected.item())
    assert_same(fit("coreset", anchor, x, layer="0")(model), expected, model)
    with pytest.raises(FsdError, match="Unknown layer 'pool'"):
        true_fsd(anchor, model, x, layer="pool")


def test_reliability_reads_other_lengths_and_keeps_the_units():
    model = moved(anchor := gpt2().double(), 0.05)
    found = reliability(fit("exact", anchor, padded(ROWS), **KL), FORMS["loader"](), models=[model])
    expected = [kl_per_token(anchor, model, ROWS).item()]
    assert found.truths == pytest.approx(expected)
    assert found.estimates == pytest.approx(expected)


def test_influence_takes_the_next_token_loss():
    anchor, data = gpt2().double(), padded(ROWS)
    summary, rate = fit("exact", anchor, data, **KL), 1e-5
    few = padded(ROWS[:3])
    few["labels"] = few["input_ids"].masked_fill(few["attention_mask"] == 0, -100)
    found = self_influence(summary, few, steps=1, lr=rate).scores
    for row, score in zip(ROWS, found, strict=False):
        network, ids = copy.deepcopy(anchor).requires_grad_(), torch.tensor([row])
        functional.cross_entropy(
            network(ids).logits[0, :-1], ids[0, 1:], reduction="sum"
        ).backward()
        squares = sum(parameter.grad.square().sum() for parameter in network.parameters())
        assert score.item() == pytest.approx(rate * squares.item() / len(ROWS), rel=0.01)
