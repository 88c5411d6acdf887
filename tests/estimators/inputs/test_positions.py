"""Which positions count, and which inputs a network gets, against plain PyTorch."""

import copy
import math

import peft
import pytest
import torch
import transformers as T
from architectures import build, collated
from problems import moved
from torch import nn
from transformers_zoo import bert, divergences, gpt2, kl_per_token, padded, sentences

from fsdbench.estimators import FsdError, Unsupported, drift, fit, reliability, true_fsd

ROWS = sentences()


def both(anchor, model, data, **options):
    """From `drift`, and from a summary that holds all the data."""
    summary = fit("exact", anchor, data, **options)
    return [true_fsd(anchor, model, data, **options), summary(model).item()]


def twice(value, rel=1e-5):
    return pytest.approx([float(value.detach())] * 2, rel=rel)


def test_padding_in_the_middle_or_on_the_left_moves_labels_and_masks_too():
    model = moved(anchor := gpt2().double(), 0.05)
    ids = torch.tensor([[0, 0, 5, 6, 0, 7, 8], [3, 4, 5, 6, 7, 8, 9]])
    data = {"input_ids": ids, "attention_mask": (ids > 0).long(), "late": ids > 6}
    short, long = divergences(anchor, model, [[5, 6, 7, 8], ids[1].tolist()])
    assert both(anchor, model, data, mask_key="late") == twice(
        torch.cat([short[2:], long[4:]]).mean()
    )
    data["labels"] = ids.where(ids > 6, -100)
    assert both(anchor, model, data) == twice(torch.cat([short[1:3], long[3:6]]).mean())


def test_the_mean_and_the_perplexity_count_the_same_positions():
    model, data = moved(anchor := gpt2().double(), 0.1), padded(ROWS)
    data["labels"] = data["input_ids"].where(data["attention_mask"] == 1, -100)
    data["labels"][:, :2] = -100
    found = drift(anchor, model, data)
    assert found.positions == sum(len(row) - 2 for row in ROWS)
    change = model(**data).loss - anchor(**data).loss
    assert found.perplexity_ratio == pytest.approx(math.exp(change.item()), rel=1e-5)


def test_a_summary_keeps_its_positions_on_data_that_has_labels():
    model, data = moved(anchor := gpt2().double(), 0.05), padded(ROWS)
    labelled = data | {"labels": data["input_ids"]}
    for fitted in (data, labelled):
        found = reliability(fit("exact", anchor, fitted), labelled, models=[model])
        assert found.truths == pytest.approx([true_fsd(anchor, model, fitted)])
        assert found.factor == pytest.approx(1)


def test_a_plain_modules_pairs_leave_out_the_positions_without_a_label():
    model = moved(anchor := nn.Sequential(nn.Linear(3, 4)).double())
    x, y = torch.randn(6, 5, 3).double(), torch.randint(4, (6, 5))
    y[-1, 2:] = -100
    expected = (model(x) - anchor(x))[y >= 0].square().sum() / 12
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 2)
    assert both(anchor, model, loader) == twice(expected)


def test_a_loss_that_looks_further_ahead_is_refused_and_shift_labels_serve():
    class TwoAhead(T.GPT2LMHeadModel):
        def forward(self, input_ids, attention_mask=None, labels=None):
            outputs = super().forward(input_ids, attention_mask=attention_mask)
            if labels is not None:
                scores = outputs.logits[:, :-2].flatten(0, 1)
                outputs["loss"] = nn.functional.cross_entropy(scores, labels[:, 2:].flatten())
            return outputs

    model, ids = moved(anchor := gpt2(TwoAhead), 0.1), torch.randint(3, 31, (4, 8))
    with pytest.raises(Unsupported, match="shift_labels"):
        drift(anchor, model, {"input_ids": ids, "labels": ids})
    ahead = nn.functional.pad(ids[:, 2:], (0, 2), value=-100)
    change = model(ids, labels=ids)["loss"] - anchor(ids, labels=ids)["loss"]
    found = drift(anchor, model, {"input_ids": ids, "shift_labels": ahead})
    assert found.perplexity_ratio == pytest.approx(math.exp(change.item()), rel=1e-4)


def test_packed_sequences_keep_their_borders():
    anchor, rows = build("llama")
    anchor.config.use_cache = False
    model, texts = moved(anchor, 0.05), [row["input_ids"][0].tolist() for row in rows]
    pack = T.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batches = [pack([{"input_ids": one} for one in part]) for part in (texts[:3], texts[3:])]
    each = divergences(anchor, model, texts)
    assert both(anchor, model, batches) == twice(torch.cat([one[:-1] for one in each]).mean())
    unlabelled = [{key: one[key] for key in ("input_ids", "position_ids")} for one in batches]
    assert both(anchor, model, unlabelled) == twice(torch.cat(each).mean())
    anchor.config.use_cache = model.config.use_cache = True
    switched = [one | {"use_cache": False} for one in unlabelled]
    assert both(anchor, model, switched) == twice(torch.cat(each).mean())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_a_soft_prompts_own_positions_do_not_count(kind):
    base, config = gpt2().double(), kind(task_type="CAUSAL_LM", num_virtual_tokens=3)
    tuned = peft.get_peft_model(copy.deepcopy(base), config).double().eval()
    for anchor, model in ((base, tuned), (tuned, base), (tuned, moved(tuned, 0.05))):
        each = []
        for row in ROWS:
            ids = torch.tensor([row])
            p, q = (
                n(input_ids=ids).logits[0, -len(row) :].log_softmax(-1) for n in (anchor, model)
            )
            each.append((p.exp() * (p - q)).sum(-1))
        assert both(anchor, model, padded(ROWS, "left")) == twice(torch.cat(each).mean())


def test_further_outputs_that_do_not_come_first_are_refused():
    class Register(nn.Embedding):
        def forward(self, input_ids):
            return super().forward(nn.functional.pad(input_ids, (0, 2)))

    with pytest.raises(Unsupported, match="2 more outputs than tokens"):
        true_fsd(anchor := Register(31, 4), moved(anchor), padded(ROWS))


@pytest.mark.parametrize("keys", ["start_logits", ["start_logits", "end_logits"]])
def test_outputs_for_each_token_that_have_no_class_axis(keys):
    model = moved(anchor := bert(T.BertForQuestionAnswering).double(), 0.05)
    squares = divergence = 0
    for row in ROWS:
        old, new = (network(torch.tensor([row])) for network in (anchor, model))
        for key in [keys] if isinstance(keys, str) else keys:
            squares += (new[key] - old[key]).square().sum() / 2
            p, q = old[key].log_softmax(-1), new[key].log_softmax(-1)
            divergence += (p.exp() * (p - q)).sum()
    for distance, total in (("euclidean", squares), ("kl", divergence)):
        found = both(anchor, model, padded(ROWS), output_key=keys, distance=distance)
        assert found == twice(total / len(ROWS))


def test_every_input_that_forward_names_is_passed():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = T.LayoutLMConfig(vocab_size=31, intermediate_size=8, initializer_range=0.3, **sizes)
    model = moved(anchor := T.LayoutLMForTokenClassification(config).double().eval(), 0.05)
    data = {
        "input_ids": torch.randint(3, 31, (4, 6)),
        "bbox": torch.randint(99, (4, 6, 4)).sort().values,
    }
    p, q = (network(**data).logits.log_softmax(-1) for network in (anchor, model))
    data["length"] = torch.full((4,), 6)
    assert both(anchor, model, data) == twice((p.exp() * (p - q)).sum(-1).mean())


def test_a_wrapper_that_takes_any_keyword_gets_them_all():
    class Scaled(nn.Embedding):
        def forward(self, input_ids, **more):
            return super().forward(input_ids).sum(1) * more.get("scale", 1)

    model = moved(anchor := Scaled(31, 4).double())
    data = {"input_ids": torch.randint(31, (5, 3)), "scale": torch.randn(5, 1).double()}
    assert both(anchor, model, data) == twice((model(**data) - anchor(**data)).square().sum() / 10)


def test_a_network_of_one_length_gets_its_rows_as_they_are():
    class Fixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.mix = nn.Embedding(31, 4), nn.Linear(7, 7)

        def forward(self, input_ids):
            return self.mix(self.table(input_ids).mT).mT

    model, data = moved(anchor := Fixed().double()), padded(ROWS, "left")
    gaps = (model(data["input_ids"]) - anchor(data["input_ids"]))[data["attention_mask"] == 1]
    assert both(anchor, model, data) == twice(gaps.square().sum() / (2 * len(ROWS)))


def test_speech_that_is_padded_with_zeros_and_has_no_mask():
    anchor, rows = build("wav2vec2")
    model, batch = moved(anchor, 0.05), collated(rows, "right")
    expected = torch.tensor(true_fsd(anchor, model, rows))
    assert both(anchor, model, {"input_values": batch["input_values"]}) == twice(expected, 1e-4)
    examples = [{"input_values": row["input_values"][0].numpy()} for row in rows]
    assert both(anchor, model, examples) == twice(expected, 1e-4)


def test_an_estimator_that_must_pad_refuses_a_network_that_padding_changes():
    anchor, rows = build("convbert")
    with pytest.raises(Unsupported, match="Use coreset, or give all sequences one length"):
        fit("ewc", anchor, collated(rows, "right"), probes=1)
    assert fit("ewc", anchor, rows[:1], probes=1)(moved(anchor)) > 0


def test_a_classifier_that_is_an_encoder_decoder_needs_no_targets():
    config = build("bart")[0].config
    model = moved(anchor := T.BartForSequenceClassification(config).eval(), 0.05)
    rows = [[*row, 2] for row in ROWS]
    data = {"input_ids": rows, "labels": [0] * len(rows)}
    assert both(anchor, model, data) == twice(kl_per_token(anchor, model, rows), 1e-4)
    with pytest.raises(FsdError, match="needs its targets"):
        true_fsd(*[build("t5")[0]] * 2, padded(ROWS))


def test_the_callers_model_keeps_its_rotary_frequencies():
    anchor, rows = build("llama, dynamic rotary")
    untouched = copy.deepcopy(anchor)
    true_fsd(anchor, moved(anchor), collated(rows, "right"))
    assert torch.equal(anchor(**rows[1]).logits, untouched(**rows[1]).logits)


def test_a_mask_between_pairs_of_tokens_is_refused_unless_another_is_named():
    model, ids = moved(anchor := build("llama")[0], 0.05), torch.randint(3, 31, (3, 5))
    data = {
        "input_ids": ids,
        "attention_mask": torch.ones(3, 1, 5, 5).tril().bool(),
        "real": ids > 0,
    }
    with pytest.raises(FsdError, match="does not say which tokens"):
        true_fsd(anchor, model, data)
    for key in ("real", False):
        expected = true_fsd(anchor, model, ids)
        assert true_fsd(anchor, model, data, mask_key=key) == pytest.approx(expected, rel=1e-5)


def test_a_classifier_that_needs_its_end_token_is_padded_on_the_right():
    model = moved(anchor := T.BartForSequenceClassification(build("bart")[0].config).eval(), 0.05)
    rows = [[*row, 2] for row in ROWS]
    data = collated([{"input_ids": torch.tensor([row])} for row in rows], "left")
    assert both(anchor, model, data) == twice(kl_per_token(anchor, model, rows), 1e-4)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_tokens_without_a_mask_do_not_count(side):
    anchor, rows = build("llama")
    model, ids = moved(anchor, 0.05), collated(rows, side)["input_ids"]
    expected = kl_per_token(anchor, model, [row["input_ids"][0].tolist() for row in rows])
    assert both(anchor, model, {"input_ids": ids}) == twice(expected, 1e-4)


@pytest.mark.parametrize("form", ["ragged", "masked", "labels with -100", "labels with the token"])
def test_a_decoders_side_counts_as_it_would_unpadded(form):
    anchor, rows = build("bart")
    model, data = moved(anchor, 0.05), collated(rows, "right")
    targets = [row.pop("labels")[0].tolist() for row in rows]
    key = "labels" if form.startswith("labels") else "decoder_input_ids"
    each = []
    for row, target in zip(rows, targets, strict=True):
        given = row | {key: torch.tensor([target])}
        p, q = (network(**given).logits[0].double().log_softmax(-1) for network in (anchor, model))
        each.append((p.exp() * (p - q)).sum(-1))
    del data["labels"]
    ids, mask = padded(targets, "left").values()
    data |= {
        "ragged": {key: targets},
        "masked": {key: ids, "decoder_attention_mask": mask},
        "labels with -100": {key: ids.where(mask == 1, -100)},
        "labels with the token": {key: ids.where(mask == 1, 1)},
    }[form]
    assert both(anchor, model, data) == twice(torch.cat(each).mean(), 1e-4)


def test_the_choices_of_a_question():
    model, rows = moved(anchor := bert(T.BertForMultipleChoice), 0.05), ROWS[:6]
    p, q = (
        torch.cat([n(torch.tensor([[row]])).logits for row in rows]).view(2, 3).log_softmax(-1)
        for n in (anchor, model)
    )
    data = {key: one.view(2, 3, -1) for key, one in padded(rows, "left").items()}
    assert both(anchor, model, data) == twice((p.exp() * (p - q)).sum() / 2, 1e-3)
    mixing = T.FNetForMultipleChoice(build("fnet")[0].config).eval()
    with pytest.raises(Unsupported, match="mask_key=False"):
        true_fsd(mixing, moved(mixing), data)
    assert true_fsd(mixing, moved(mixing), data, mask_key=False) > 0


def test_speech_that_was_normalized_with_its_padding_needs_its_mask():
    anchor, rows = build("wav2vec2")
    model, sounds = moved(anchor, 0.05), [row["input_values"][0].numpy() for row in rows]

    def batch(sounds, **options):
        extract = T.Wav2Vec2FeatureExtractor()
        return extract(sounds, sampling_rate=16000, padding=True, return_tensors="pt", **options)

    with pytest.raises(FsdError, match="return_attention_mask=True"):
        true_fsd(anchor, model, batch(sounds))
    expected = true_fsd(anchor, model, [batch([one]) for one in sounds])
    found = true_fsd(anchor, model, batch(sounds, return_attention_mask=True))
    assert found == pytest.approx(expected, rel=1e-4)
