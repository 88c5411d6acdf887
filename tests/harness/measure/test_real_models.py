"""Published models under default settings, against plain PyTorch on one example at a time."""

import copy
import json
from pathlib import Path

import pytest
import torch
import transformers as T

from fsdbench.datasets import tokenized
from fsdbench.estimators import drift, fit

pytestmark = pytest.mark.usefixtures("here")

PAIRS = [
    ("Where does the ferry go?", "To the island, twice a day."),
    ("Name a bird that cannot fly.", "The kiwi."),
    ("Why did the bread not rise this morning?", "The water was too hot, and killed the yeast."),
    ("Add 12 and 30.", "42"),
]


def published(kind, name):
    try:
        return kind.from_pretrained(name, dtype=torch.float32).eval()
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")


@torch.no_grad()
def rounded(network, levels=31):
    twin = copy.deepcopy(network)
    for weight in (p for p in twin.parameters() if p.ndim == 2):
        step = weight.abs().amax(1, keepdim=True).clamp_min(1e-9) / levels
        weight.copy_((weight / step).round() * step)
    return twin


@torch.no_grad()
def divergences(anchor, model, **inputs):
    p, q = (n(**inputs).logits[0].double().log_softmax(-1) for n in (anchor, model))
    return (p.exp() * (p - q)).sum(-1)


def write_lines(records):
    Path("data.jsonl").write_text("\n".join(map(json.dumps, records)))
    return "data.jsonl"


def test_a_base_model_against_its_chat_version(drift_command):
    names = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
    networks = [published(T.AutoModelForCausalLM, name) for name in names]
    tokenizer, each = T.AutoTokenizer.from_pretrained(names[1]), []
    turns = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question, answer in PAIRS
    ]
    chats = [turns[0] + turns[1], *turns[2:]]
    for chat in chats:
        ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
        values = divergences(*networks, input_ids=ids)
        for turn in range(1, len(chat), 2):
            prompt = tokenizer.apply_chat_template(chat[:turn], add_generation_prompt=True)
            start = len(prompt["input_ids"])
            end = ids[0].tolist().index(tokenizer.eos_token_id, start)
            each.append(values[start - 1 : end])
    expected = torch.cat(each)
    found = drift_command(*names, "--data", write_lines({"messages": chat} for chat in chats))
    assert found["positions"] == len(expected)
    assert found["mean"] == pytest.approx(expected.mean().item(), rel=1e-4)
    summary = fit("coreset", networks[0], tokenized("data.jsonl", tokenizer))
    assert summary(networks[1]).item() == pytest.approx(found["mean"], rel=1e-4)


def test_a_sentence_encoder_against_a_rounded_copy(drift_command):
    from sentence_transformers import SentenceTransformer

    published(T.AutoModel, name := "sentence-transformers/all-MiniLM-L6-v2")
    model = rounded(anchor := SentenceTransformer(name, device="cpu"), levels=3)
    model.save("rounded", create_model_card=False)
    texts = [text for pair in PAIRS for text in pair] + [f"Chapter {n}" for n in range(12)]
    old, new = (
        n.encode(texts, batch_size=1, convert_to_tensor=True).double() for n in (anchor, model)
    )
    found = drift_command(name, "rounded", "--data", write_lines({"text": t} for t in texts))
    assert (found["distance"], found["agreement_of"]) == ("cosine", "nearest neighbour")
    assert found["mean"] == pytest.approx(
        (1 - torch.cosine_similarity(old, new)).mean().item(), rel=1e-4
    )
    before, after = ((z @ z.T).fill_diagonal_(-1).argmax(1) for z in (old, new))
    assert 0 < found["agreement"] == (before == after).double().mean().item() < 1
    features = anchor.preprocess(texts)
    assert drift(anchor, model, features).mean == pytest.approx(found["mean"], rel=1e-4)
    assert fit("coreset", anchor, features)(model).item() == pytest.approx(found["mean"], rel=1e-4)


def test_a_translator_on_pairs_of_texts(drift_command):
    model = rounded(anchor := published(T.AutoModelForSeq2SeqLM, name := "google-t5/t5-small"))
    model.save_pretrained("rounded")
    tokenizer = T.AutoTokenizer.from_pretrained(name)
    rows = (tokenizer(first, text_target=second, return_tensors="pt") for first, second in PAIRS)
    expected = torch.cat([divergences(anchor, model, **row) for row in rows]).mean().item()
    file = write_lines({"source": first, "target": second} for first, second in PAIRS)
    assert drift_command(name, "rounded", "--data", file)["mean"] == pytest.approx(
        expected, rel=1e-4
    )
    sources, targets = map(list, zip(*PAIRS, strict=True))
    batch = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
    assert drift(anchor, model, batch).mean == pytest.approx(expected, rel=1e-4)


def test_a_speech_model_on_its_processors_batch(drift_command):
    anchor = published(T.AutoModelForSpeechSeq2Seq, name := "openai/whisper-tiny")
    (model := rounded(anchor)).save_pretrained("rounded")
    processor, texts = T.AutoProcessor.from_pretrained(name), [pair[1] for pair in PAIRS[:2]]
    sounds = [(0.1 * torch.randn(samples)).numpy() for samples in (16000, 40000)]
    batch = processor(sounds, sampling_rate=16000, return_attention_mask=True, return_tensors="pt")
    each = []
    for features, text in zip(batch["input_features"], texts, strict=True):
        labels = processor.tokenizer(text, return_tensors="pt")["input_ids"]
        each.append(divergences(anchor, model, input_features=features[None], labels=labels))
    batch["labels"] = processor.tokenizer(texts, padding=True, return_tensors="pt")["input_ids"]
    expected = pytest.approx(torch.cat(each).mean().item(), rel=1e-4)
    assert drift(anchor, model, batch).mean == expected
    torch.save(dict(batch), "speech.pt")
    assert drift_command(name, "rounded", "--data", "speech.pt")["mean"] == expected
