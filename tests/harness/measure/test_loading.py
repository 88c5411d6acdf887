"""Saved models and text files through the commands, against their libraries used directly."""

import copy
import json
from pathlib import Path

import numpy as np
import pandas as pd
import peft
import pytest
import timm
import torch
import transformers as T
from architectures import build, collated
from PIL import Image
from problems import moved
from safetensors.torch import load_file, save_file
from transformers_zoo import TEMPLATE, bert, byte_tokenizer, divergences, gpt2, kl_per_token

from fsdbench.datasets import tokenized
from fsdbench.estimators import true_fsd
from fsdbench.harness.measure import estimates
from fsdbench.harness.options import ProblemOptions
from fsdbench.harness.planning.problem import load_problem

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.filterwarnings("ignore")]

TEXTS = ["The ferry left.", "Rain.", "She fixed the gate with wire.", "Two crows argued."]
ROWS = byte_tokenizer()(TEXTS)["input_ids"]
SIZES = {"vocab_size": 259, "n_positions": 64}


def save(name, *parts):
    for part in parts:
        part.save_pretrained(name)
    return name


def write(records, name="a.jsonl"):
    Path(name).write_text("\n".join(map(json.dumps, records)))
    return name


@pytest.fixture
def texts():
    Path("a.txt").write_text("\n".join(TEXTS))
    return "--data", "a.txt"


@pytest.fixture
def refusal(command):
    def call(*words):
        done = command(*words)
        assert (done.status, done.out) == (2, "")
        return done.err

    return call


def adapted(kind, task, name="adapter", loading=None, **settings):
    base = kind.from_pretrained("old", **loading or {})
    config = peft.LoraConfig(task_type=task, init_lora_weights=False, **settings)
    model = peft.get_peft_model(base, config).eval()
    save(name, model)
    return model


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda w: {f"_orig_mod.{key}": w[key] for key in w}, "would be random"),
        (lambda w: dict(list(w.items())[1:]), "would be random"),
        (lambda w: w | {"base_model.model.other.lora_A.weight": torch.ones(1)}, "builds no layer"),
    ],
)
def test_an_adapter_whose_weights_do_not_fit_is_refused(edit, words, texts, refusal):
    save("old", gpt2(**SIZES), byte_tokenizer())
    adapted(T.AutoModelForCausalLM, "CAUSAL_LM")
    weights = load_file(file := "adapter/adapter_model.safetensors")
    save_file({key: value.clone() for key, value in edit(weights).items()}, file)
    assert words in refusal("drift", "old", "adapter", *texts)


def test_weights_that_no_layer_takes_are_refused_until_the_model_is_saved_again(
    texts, refusal, drift_command
):
    save("old", gpt2(**SIZES, n_layer=2), byte_tokenizer())
    Path("old/config.json").write_text(
        gpt2(**SIZES, architectures=["GPT2LMHeadModel"]).config.to_json_string()
    )
    assert "'transformer.h.1." in refusal("drift", "old", "old", *texts)
    save("new", T.AutoModelForCausalLM.from_pretrained("old"), byte_tokenizer())
    assert drift_command("new", "new", *texts)["mean"] == 0


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("base", [lambda: gpt2(**SIZES), lambda: bert(T.BertModel, vocab_size=259)])
def test_a_classifiers_adapter_brings_its_head(base, classes, texts, drift_command):
    save("old", base(), byte_tokenizer())
    kind, loading = T.AutoModelForSequenceClassification, {"num_labels": classes}
    first, second = (adapted(kind, "SEQ_CLS", name, loading) for name in "ab")
    expected = kl_per_token(first, second, ROWS).item()
    assert drift_command("a", "b", *texts)["mean"] == pytest.approx(expected, rel=1e-4)


def test_an_adapter_is_loaded_on_its_revision_of_the_base(
    texts, drift_command, tmp_path, monkeypatch
):
    """The hub's cache has two revisions of the base."""
    import huggingface_hub.constants as hub

    save("old", gpt2(**SIZES), byte_tokenizer())
    model, snapshots = adapted(T.AutoModelForCausalLM, "CAUSAL_LM"), tmp_path / "hub/models--a--b"
    for ref, commit, weights in (("main", "1" * 40, gpt2(**SIZES)), ("v1", "2" * 40, None)):
        save(
            snapshots / "snapshots" / commit,
            weights or T.AutoModelForCausalLM.from_pretrained("old"),
        )
        (snapshots / "refs").mkdir(exist_ok=True)
        (snapshots / "refs" / ref).write_text(commit)
    monkeypatch.setattr(hub, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)
    settings = json.loads((file := Path("adapter/adapter_config.json")).read_text())
    file.write_text(json.dumps(settings | {"base_model_name_or_path": "a/b", "revision": "v1"}))
    expected = kl_per_token(T.AutoModelForCausalLM.from_pretrained("old"), model, ROWS).item()
    assert drift_command("old", "adapter", *texts)["mean"] == pytest.approx(expected, rel=1e-4)


def test_an_adapter_on_a_tied_head_is_not_merged(texts, command, refusal):
    save("old", anchor := gpt2(**SIZES), byte_tokenizer())
    model = adapted(T.AutoModelForCausalLM, "CAUSAL_LM", target_modules=["lm_head"])
    flags = ["--estimators", "exact,weights", "--json"]
    exact, weights = json.loads(
        command("measure", "--anchor", "old", "--other", "adapter", *texts, *flags).out
    )
    expected = kl_per_token(anchor, model, ROWS).item()
    assert [exact["true_fsd"], exact["estimate"]] == pytest.approx([expected] * 2, rel=1e-4)
    assert weights["status"] == "skipped"
    Path("a.txt").write_text("\n".join(TEXTS * 30))
    assert "would change its outputs" in refusal("run", "fidelity", "--model", "adapter", *texts)


def test_models_run_in_float32_unless_they_are_to_run_as_saved(texts, drift_command):
    anchor = gpt2(**SIZES).bfloat16()
    save("old", anchor, byte_tokenizer())
    save("new", wide := copy.deepcopy(anchor).float())
    found = drift_command("old", "new", *texts)
    assert (found["mean"], found["dtype"]) == (0, "float32")
    found = drift_command("old", "new", *texts, "--dtype", "saved")
    assert found["dtype"] == "bfloat16 and float32"
    assert found["mean"] == pytest.approx(kl_per_token(anchor, wide, ROWS).item(), rel=0.1)


def test_vocabularies_that_are_padded_differently_are_cut_to_the_tokens(
    texts, drift_command, refusal
):
    anchor, model = (gpt2(**SIZES | {"vocab_size": size}) for size in (264, 272))
    save("old", anchor, byte_tokenizer()), save("new", model)
    each = []
    for row in ROWS:
        p, q = (n(torch.tensor([row])).logits[0, :, :259].log_softmax(-1) for n in (anchor, model))
        each.append((p.exp() * (p - q)).sum(-1))
    assert drift_command("old", "new", *texts)["mean"] == pytest.approx(
        torch.cat(each).mean().item(), rel=1e-4
    )
    (larger := byte_tokenizer()).add_tokens([f"<{n}>" for n in range(13)])
    save("new", larger)
    assert "resize_token_embeddings" in refusal("drift", "old", "new", *texts)
    assert drift_command("old", "new", *texts, "--layer", "ln_f")["mean"] > 0
    anchor.resize_token_embeddings(272)
    assert drift_command(save("old", anchor), "new", *texts)["mean"] > 0


def test_the_worst_inputs_have_the_files_numbers_where_texts_were_cut(texts, drift_command):
    save("old", anchor := gpt2(**SIZES), byte_tokenizer())
    model = moved(anchor, 0.1)
    found = drift_command("old", save("new", model), *texts, "--max-length", 8)
    pieces = [[row[at : at + 8] for at in range(0, len(row), 8)] for row in ROWS]
    worst = [max(one.mean().item() for one in divergences(anchor, model, row)) for row in pieces]
    assert {one["example"]: one["distance"] for one in found["worst"]} == pytest.approx(
        dict(enumerate(worst)), rel=1e-3
    )


@pytest.fixture
def chats():
    """A base without a template, its chat version, and the KL at each position of each chat."""
    tokenizer, anchor = byte_tokenizer(TEMPLATE), gpt2(**SIZES)
    save("old", anchor, byte_tokenizer()), save("new", model := moved(anchor, 0.1), tokenizer)
    turns = [
        [{"role": "user", "content": t}, {"role": "assistant", "content": "Yes."}] for t in TEXTS
    ]
    pd.DataFrame({"source": "the web", "messages": turns}).to_parquet("a.parquet")
    return divergences(
        anchor, model, [tokenizer.apply_chat_template(one)["input_ids"] for one in turns]
    )


def test_a_chats_answers_count_in_drift_and_measure(chats, drift_command, command):
    expected = torch.cat([one[-7:-2] for one in chats]).mean().item()
    found = drift_command("old", "new", "--data", "a.parquet")
    assert (found["mean"], found["positions"]) == (pytest.approx(expected, rel=1e-4), 20)
    flags = ["--anchor", "old", "--other", "new", "--data", "a.parquet", "--json"]
    (row,) = json.loads(command("measure", *flags, "--estimators", "coreset").out)
    assert [row["true_fsd"], row["estimate"]] == pytest.approx([expected] * 2, rel=1e-4)
    found = drift_command("old", "new", "--data", "a.parquet", "--mask-key", "none")
    assert found["mean"] == pytest.approx(torch.cat(chats).mean().item(), rel=1e-4)


def test_a_run_trains_and_measures_on_the_answers(chats, command):
    file = write({"prompt": text, "completion": f"No. {n}"} for n in range(6) for text in TEXTS)
    labels = (
        load_problem(ProblemOptions(model="new", data=Path(file)), "")
        .data.examples(1, "train")
        .labels
    )
    assert byte_tokenizer().decode(labels[5][labels[5] >= 0]) == "No. 1</s>"
    flags = ["--model", "new", "--data", file, "--estimators", "exact", "--jobs", 1]
    done = command("run", "fidelity", "minimization", *flags)
    assert done.status == 0, done.err
    pairs = pd.read_csv("results/tables/fidelity.csv")
    assert pairs["estimate"].tolist() == pytest.approx(pairs["true_fsd"].tolist(), rel=1e-3)


def test_a_files_own_mask_and_positions_are_kept(chats, drift_command):
    anchor, model = (T.AutoModelForCausalLM.from_pretrained(name) for name in ("old", "new"))
    rows = [{"input_ids": row, "position_ids": list(range(9, 9 + len(row)))} for row in ROWS]
    each = []
    for row in rows:
        inputs = {key: torch.tensor([value]) for key, value in row.items()}
        p, q = (n(**inputs).logits[0, :2].log_softmax(-1) for n in (anchor, model))
        each.append((p.exp() * (p - q)).sum(-1))
    file = write(row | {"loss_mask": [1, 1] + [0] * (len(row["input_ids"]) - 2)} for row in rows)
    found = drift_command("old", "new", "--data", file, "--mask-key", "loss_mask")
    assert found["mean"] == pytest.approx(torch.cat(each).mean().item(), rel=1e-4)


def test_questions_with_their_contexts(drift_command):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "who", "came", "ann", "bo", "left"]
    tokenizer = T.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    model = moved(anchor := bert(T.BertForQuestionAnswering), 0.1)
    pairs, total = [("who came", "ann came"), ("who", "bo left ann came")], 0
    for pair in pairs:
        old, new = (n(**tokenizer(*pair, return_tensors="pt")) for n in (anchor, model))
        for key in ("start_logits", "end_logits"):
            p, q = old[key].log_softmax(-1), new[key].log_softmax(-1)
            total += (p.exp() * (p - q)).sum().item()
    file = write({"id": "x-1", "question": first, "context": second} for first, second in pairs)
    found = drift_command(save("old", anchor, tokenizer), save("new", model), "--data", file)
    assert found["mean"] == pytest.approx(total / 2, rel=1e-4)


def test_a_sentence_encoder_has_its_prompt_pooling_and_dense_layer(texts, drift_command, refusal):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

    save("bert", bert(T.BertModel, vocab_size=259, max_position_embeddings=64), byte_tokenizer())
    prompts = {"prompts": {"query": "Q: "}, "default_prompt_name": "query", "device": "cpu"}
    modules = [Transformer("bert"), Pooling(8, include_prompt=False), Dense(8, 5)]
    model = moved(anchor := SentenceTransformer(modules=modules, **prompts), 0.1)
    for name, encoder in (("old", anchor), ("new", model)):
        encoder.save(name, create_model_card=False)
    old, new = (n.encode(TEXTS, batch_size=1, convert_to_tensor=True) for n in (anchor, model))
    expected = (1 - torch.cosine_similarity(old, new)).mean().item()
    assert drift_command("old", "new", *texts)["mean"] == pytest.approx(expected, rel=1e-4)
    anchor.truncate_dim = model.truncate_dim = 3
    expected = (1 - torch.cosine_similarity(old[:, :3], new[:, :3])).mean().item()
    found = true_fsd(anchor, model, tokenized(TEXTS, anchor.tokenizer, anchor))
    assert found == pytest.approx(expected, rel=1e-4)
    anchor.truncate_dim = model.truncate_dim = None
    assert "Just one of" in refusal("drift", "old", "bert", *texts)
    model.max_seq_length = 9
    model.save("short", create_model_card=False)
    assert "--max-length" in refusal("drift", "old", "short", *texts)
    assert drift_command("old", "short", *texts, "--max-length", 9)["mean"] > 0
    weights = load_file(file := "new/model.safetensors")
    save_file({k: v.clone() for k, v in weights.items() if "output.dense.bias" not in k}, file)
    assert "would be random" in refusal("drift", "old", "new", *texts)


@pytest.fixture
def photos():
    Path("photos").mkdir()
    coarse = np.random.default_rng(0).integers(256, size=(3, 10, 15, 3), dtype="u1")
    images = [Image.fromarray(one).resize((60, 40), Image.Resampling.NEAREST) for one in coarse]
    for number, image in enumerate(images):
        image.save(f"photos/{number}.png")
    return images


_CROPPED = {"size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 16}}
PROCESSORS = {
    "BGR": lambda: T.MobileViTImageProcessor(**_CROPPED),
    "a margin, bicubic": lambda: T.ConvNextImageProcessor(size={"shortest_edge": 16}),
    "scaled twice": lambda: T.EfficientNetImageProcessor(size={"height": 16, "width": 16}),
    "within a processor": lambda: T.CLIPProcessor(
        T.CLIPImageProcessor(**_CROPPED), T.CLIPTokenizer()
    ),
}


@pytest.mark.parametrize("name", PROCESSORS)
def test_the_models_own_processor_prepares_photos(name, photos, drift_command):
    processor, anchor = PROCESSORS[name](), build("vit")[0]
    model = moved(anchor, 0.1)
    pixels = processor(images=photos, return_tensors="pt")["pixel_values"]
    p, q = (network(pixels).logits.double().log_softmax(-1) for network in (anchor, model))
    found = drift_command(save("old", anchor, processor), save("new", model), "--data", "photos")
    assert found["mean"] == pytest.approx((p.exp() * (p - q)).sum().item() / 3, rel=1e-4)


def test_timms_own_transform_prepares_photos(photos, drift_command, refusal):
    settings = {"crop_mode": "squash", "interpolation": "bicubic", "input_size": (3, 32, 32)}
    anchor = timm.create_model("test_resnet", pretrained_cfg_overlay=settings).eval()
    model = moved(anchor, 0.01)
    for name, network in (("old", anchor), ("new", model)):
        timm.models._hub.save_for_hf(network, name, safe_serialization=True)

    def expected(**changes):
        transform = timm.data.create_transform(
            **timm.data.resolve_model_data_config(anchor) | changes
        )
        pixels = torch.stack(list(map(transform, photos)))
        return pytest.approx((model(pixels) - anchor(pixels)).square().sum().item() / 6, rel=1e-4)

    assert drift_command("old", "new", "--data", "photos")["mean"] == expected()
    model.pretrained_cfg["mean"] = (0.1, 0.1, 0.1)
    timm.models._hub.save_for_hf(model, "new", safe_serialization=True)
    assert "--mean and --std" in refusal("drift", "old", "new", "--data", "photos")
    found = drift_command("old", "new", "--data", "photos", "--mean", 0.1, "--std", 0.3)
    assert found["mean"] == expected(mean=[0.1] * 3, std=[0.3] * 3)


def test_an_error_names_the_flag_and_the_flag_works(command, refusal, drift_command):
    Path("m.py").write_text(
        "from torch import nn\ndef net():\n"
        "    return nn.Sequential(nn.Linear(4, 6), nn.Unflatten(1, (2, 3)))"
    )
    model = moved(anchor := torch.nn.Sequential(torch.nn.Linear(4, 6)))
    x, mask = torch.randn(10, 4), torch.rand(10, 3) < 0.6
    torch.save(anchor.state_dict(), "a.pt"), torch.save(model.state_dict(), "b.pt")
    np.savez("x.npz", x=x, valid=mask)
    flags = ["--model", "m.py:net", "--data", "x.npz", "--distance", "kl"]
    assert "--class-axis" in refusal("drift", "a.pt", "b.pt", *flags)
    p, q = (network(x).view(10, 2, 3).log_softmax(1) for network in (anchor, model))
    each = (p.exp() * (p - q)).sum(1)
    found = drift_command("a.pt", "b.pt", *flags, "--mask-key", "valid")
    assert found["mean"] == pytest.approx(each[mask].sum().item() / 10, rel=1e-4)
    done = command(
        "measure",
        "--anchor",
        "a.pt",
        "--other",
        "b.pt",
        *flags,
        "--class-axis",
        1,
        "--estimators",
        "exact",
        "--json",
    )
    assert json.loads(done.out)[0]["estimate"] == pytest.approx(each.sum().item() / 10, rel=1e-4)


def test_measure_names_the_estimators_that_take_too_long_and_runs_them_if_asked(
    chats, texts, command, monkeypatch
):
    monkeypatch.setattr(estimates, "SECONDS", 1e-4)
    flags = ["measure", "--anchor", "old", "--other", "new", *texts, "--json"]
    rows = {row["label"]: row for row in json.loads(command(*flags).out)}
    assert all("It would take about" in rows[name]["message"] for name in ("ewc", "self-sample"))
    assert all("name it with --estimators" in rows[name]["message"] for name in ("ntk", "ngram"))
    rows = json.loads(command(*flags, "--estimators", "ewc,coreset").out)
    assert [row["status"] for row in rows] == ["done"] * 2


def test_measure_prints_each_result_before_the_next_estimator_starts(
    chats, texts, command, capfd, monkeypatch
):
    printed, fit = [], estimates.fit
    monkeypatch.setattr(
        estimates, "fit", lambda *a, **k: printed.append(capfd.readouterr().out) or fit(*a, **k)
    )
    command("measure", "--anchor", "old", "--other", "new", *texts, "--estimators", "exact,weights")
    assert "new: true FSD" in printed[0]
    assert printed[1].split()[::2] == ["exact", "1.000"]


def test_a_missing_weight_is_refused_unless_only_training_needs_it(refusal, drift_command):
    anchor, rows = build("wav2vec2")
    model = moved(anchor, 0.05)
    torch.save(collated(rows, "right"), "a.pt")
    expected = drift_command(save("old", anchor), save("new", model), "--data", "a.pt")["mean"]
    weights = load_file(file := "new/model.safetensors")
    weights = {key: value.clone() for key, value in weights.items()}
    del weights["wav2vec2.masked_spec_embed"]
    save_file(weights, file)
    assert drift_command("old", "new", "--data", "a.pt")["mean"] == expected > 0
    for key in ("lm_head.bias", "lm_head.weight", "wav2vec2.encoder.layer_norm.weight"):
        save_file({name: value for name, value in weights.items() if name != key}, file)
        assert f"{key!r}, which would be random" in refusal("drift", "old", "new", "--data", "a.pt")


@pytest.mark.parametrize("form", ["a.pt", "a.jsonl"])
def test_a_files_further_inputs_reach_the_model(form, drift_command):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = T.LayoutLMConfig(vocab_size=31, intermediate_size=8, initializer_range=0.3, **sizes)
    model = moved(anchor := T.LayoutLMForTokenClassification(config).eval(), 0.05)
    boxes = torch.randint(99, (4, 6, 4)).sort().values
    torch.save(data := {"input_ids": torch.randint(3, 31, (4, 6)), "bbox": boxes}, "a.pt")
    write({key: one[row].tolist() for key, one in data.items()} for row in range(4))
    p, q = (network(**data).logits.double().log_softmax(-1) for network in (anchor, model))
    found = drift_command(save("old", anchor), save("new", model), "--data", form)
    assert found["mean"] == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=1e-4)


def test_an_adapter_with_added_tokens(texts, drift_command, refusal):
    save("old", gpt2(**SIZES, tie_word_embeddings=False), tokenizer := byte_tokenizer())
    tokenizer.add_tokens(["<new>"])
    base = T.AutoModelForCausalLM.from_pretrained("old")
    base.resize_token_embeddings(len(tokenizer))
    save("resized", anchor := copy.deepcopy(base), tokenizer)
    whole = {"modules_to_save": ["wte", "lm_head"], "init_lora_weights": False}
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **whole)).eval()
    found = drift_command("resized", save("adapter", model, tokenizer), *texts)
    assert found["mean"] == pytest.approx(kl_per_token(anchor, model, ROWS).item(), rel=1e-4)
    Path("old/config.json").unlink()
    assert "base_model_name_or_path" in refusal("drift", "resized", "adapter", *texts)


def test_a_coreset_that_would_take_too_long_gets_fewer_examples(chats, command, monkeypatch):
    def forecast(method, *_):
        return 3 * method.options["size"] if method.name == "coreset" else 600

    monkeypatch.setattr(estimates, "_forecast", forecast)
    Path("a.txt").write_text("\n".join(TEXTS * 50))
    done = command("measure", "--anchor", "old", "--other", "new", "--data", "a.txt", "--json")
    finished = [row["label"] for row in json.loads(done.out) if row["status"] == "done"]
    assert finished == ["coreset[size=16]"]
