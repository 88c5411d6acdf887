from collections import Counter

import pytest
import torch
from expectations import first_probe
from problems import assert_same, labelled, mlp, moved
from torch import nn
from transformers_zoo import VOCABULARY, bert, divergences, gpt2, padded, sentences

from fsdbench.estimators import Unsupported, fit, true_fsd
from fsdbench.estimators.inputs.tokens import TokenRows


def text(rows=400, length=8):
    """Each token is one or two above the last, and the first ones are far from even."""
    first = torch.multinomial(torch.tensor([8.0, 4, 2, 1]), rows, replacement=True)
    return (first[:, None] + torch.randint(1, 3, (rows, length)).cumsum(1)) % VOCABULARY


def drawn(summary):
    """The sequences of call 0, without their padding."""
    layout = TokenRows.of(summary.selection.view(summary.anchor))
    ids, real = layout.read(first_probe(summary).inputs)
    return [row[kept].tolist() for row, kept in zip(ids, real, strict=True)]


def shares(rows, n):
    grams = Counter(tuple(row[i : i + n]) for row in rows for i in range(len(row) - n + 1))
    return Counter({gram: count / grams.total() for gram, count in grams.items()})


def variation(first, second):
    return sum(abs(first[gram] - second[gram]) for gram in first.keys() | second.keys()) / 2


@pytest.mark.parametrize("make", [gpt2, bert])
def test_the_value_is_the_kl_on_the_drawn_sentences(make):
    anchor = make().double()
    model = moved(anchor, 0.05)
    summary = fit("ngram", anchor, padded(sentences(120, vocabulary=12)), per="example", samples=12)
    each = torch.stack([one.sum() for one in divergences(anchor, model, drawn(summary))])
    weights = first_probe(summary).weights
    assert (weights is None) == (make is gpt2)
    expected = each.mean() if weights is None else (each * weights).mean()
    assert_same(summary(model, draw=0), expected, model)


def test_draws_have_the_datas_pairs_and_no_others():
    data = (torch.randint(6, (3000, 1)) + torch.randint(1, 3, (3000, 12)).cumsum(1)) % 6
    rows = drawn(fit("ngram", gpt2(), data, distance="kl", samples=4000))
    found, expected = shares(rows, 2), shares(data.tolist(), 2)
    assert found.keys() <= expected.keys()
    assert variation(found, expected) < 0.02


@pytest.mark.parametrize("budget", [400, 600])
def test_a_budget_is_met_and_single_tokens_stay_near_their_shares(budget):
    data = text()
    summary = fit("ngram", gpt2(), data, distance="kl", samples=4000, budget=budget)
    assert budget / 4 < sum(tensor.nbytes for tensor in summary.state.values()) <= budget
    assert variation(shares(drawn(summary), 1), shares(data.tolist(), 1)) < 0.15


def test_too_small_a_budget_names_one_that_serves():
    anchor, data = gpt2(), text()
    with pytest.raises(Unsupported, match="needs a budget of") as caught:
        fit("ngram", anchor, data, distance="kl", budget=10)
    needed = int(str(caught.value).split("budget of ")[1].split()[0].replace(",", ""))
    assert fit("ngram", anchor, data, distance="kl", budget=needed).state


def test_lengths_and_the_closing_token_are_the_datas():
    rows = [*{(1, *row, 2) for row in sentences(120, vocabulary=12)}]
    found = drawn(fit("ngram", bert(), padded(rows), distance="euclidean", samples=len(rows)))
    assert Counter(map(len, found)) == Counter(map(len, rows))
    assert all(row[0] == 1 and row[-1] == 2 and 2 not in row[:-1] for row in found)


def test_classes_keep_their_own_words():
    labels = torch.arange(60) % 2
    ids = torch.randint(3, 10, (60, 6)) + 10 * labels[:, None]
    rows = drawn(fit("ngram", bert(), (ids, labels), distance="euclidean", samples=40))
    assert sorted(sum(token >= 10 for token in row) for row in rows) == [0] * 20 + [6] * 20


def test_weights_mend_a_classifier_that_is_surer_of_real_texts():
    """Most texts repeat one token, which single counts cannot tell."""
    ids = torch.randint(20, (2000, 8))
    ids[:1600, 1:6] = ids[:1600, :1]
    anchor = nn.Sequential(nn.EmbeddingBag(20, 20), nn.Linear(20, 20))
    anchor[0].weight.data, anchor[1].weight.data = torch.eye(20), 12 * torch.eye(20)
    model = moved(anchor, 0.02, only=["1.bias"])
    summary = fit("ngram", anchor, ids, distance="kl", order=2, samples=8000)
    truth = true_fsd(anchor, model, ids, distance="kl")
    for one in (summary, summary.with_anchor(anchor)):
        assert one(model).item() == pytest.approx(truth, rel=0.1)
    del summary.state["uncertainty/lines"]
    assert summary(model, draw=1).item() > 1.5 * truth


def test_what_it_cannot_summarize_is_refused():
    with pytest.raises(Unsupported, match="token"):
        fit("ngram", mlp(4, 3), labelled())
    with pytest.raises(Unsupported, match="10 different"):
        fit("ngram", gpt2(), text(9).repeat(5, 1), distance="kl")


def test_labels_that_repeat_the_tokens_leave_out_each_last_position():
    anchor, data = gpt2().double(), padded(sentences(120, vocabulary=12))
    model, data["labels"] = moved(anchor, 0.05), data["input_ids"].clone()
    summary = fit("ngram", anchor, data, per="example", samples=12)
    each = divergences(anchor, model, drawn(summary))
    assert_same(summary(model, draw=0), sum(one[:-1].sum() for one in each) / 12, model)
    data["labels"][::2, :3] = -100
    with pytest.raises(Unsupported, match="mask_key='attention_mask'"):
        fit("ngram", anchor, data)
    assert fit("ngram", anchor, data, mask_key="attention_mask")(model) > 0
