"""`fsdbench drift` on tiny saved models, and the manual's examples on a real one."""

import functools
import json
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import transformers
from digits import ROOT
from peft import LoraConfig, get_peft_model
from PIL import Image
from problems import moved
from transformers_zoo import (
    VOCABULARY,
    divergences,
    gpt2,
    kl_per_token,
    padded,
    save_tokenizer,
    sentences,
)

from fsdbench.estimators import Drift, drift_by_layer

ROWS = sentences()
TEXTS = [" ".join(f"w{token}" for token in row) for row in ROWS]


@pytest.fixture
def pair(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = moved(anchor := gpt2(), 0.1)
    anchor.save_pretrained("old")
    model.save_pretrained("new", max_shard_size="2KB")
    save_tokenizer("old")
    (tmp_path / "a.txt").write_text("\r\n\r\n".join(TEXTS), "utf-8-sig")
    return anchor, model


WRITERS = {
    "a.txt": lambda _: None,
    "a.jsonl": lambda n: pd.DataFrame({"id": 1, "text": TEXTS}).to_json(
        n, orient="records", lines=True
    ),
    "a.parquet": lambda n: pd.DataFrame({"input_ids": ROWS}).to_parquet(n),
    "a.csv": lambda n: pd.DataFrame({"label": 0, "sentence": TEXTS}).to_csv(n),
    "a.tsv": lambda n: pd.DataFrame({"a": TEXTS, "b": 1}).to_csv(
        n, sep="\t", header=False, index=False
    ),
    "a.npz": lambda n: np.savez(n, **padded(ROWS)),
    "a.pt": lambda n: torch.save(padded(ROWS), n),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_form_of_the_sentences_gives_the_plain_kl_per_token(pair, drift_command, name):
    WRITERS[name](name)
    found = drift_command("old", "new", "--data", name)
    assert found["mean"] == pytest.approx(kl_per_token(*pair, ROWS).item(), rel=1e-4)
    worst = int(torch.stack([values.mean() for values in divergences(*pair, ROWS)]).argmax())
    assert (found["worst"][0]["example"], found["worst"][0]["text"]) == (worst, TEXTS[worst])
    assert found["positions"] == sum(map(len, ROWS))
    assert found["perplexity_ratio"] > 0 < found["standard_error"]


def test_an_adapter_a_long_text_and_the_printed_lines(pair, drift_command, command):
    base = transformers.AutoModelForCausalLM.from_pretrained("old")
    config = LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    (model := get_peft_model(base, config).eval()).save_pretrained("adapter")
    found = drift_command("old", "adapter", "--data", "a.txt", "--max-length", 4)
    pieces = [row[start : start + 4] for row in ROWS for start in range(0, len(row), 4)]
    assert found["mean"] == pytest.approx(kl_per_token(pair[0], model, pieces).item(), rel=1e-4)
    printed = command("drift", "old", "adapter", "--data", "a.txt", "--max-length", 4).out
    assert f"{found['mean']:.4g} ± " in printed
    assert found["worst"][0]["text"] in printed


def test_several_models_have_the_figures_that_each_has_alone(pair, drift_command, command):
    moved(pair[0], 0.3).save_pretrained("far")
    names = ["new", "far", "old", "new"]
    found = drift_command("old", *names, "--data", "a.txt")
    assert found == [drift_command("old", name, "--data", "a.txt") for name in names]
    done = command("drift", "old", *names, "--data", "a.txt", "--max-mean", found[0]["mean"])
    rows = [line.split()[:2] for line in done.out.splitlines()[3:]]
    assert rows == [[one["model"], f"{one['mean']:.4g}"] for one in found]
    assert done.status == 1
    assert re.findall(r"(\w+): the mean", done.err) == ["far"]


def test_the_anchor_sees_the_data_once(pair, drift_command, monkeypatch):
    rows, forward = [], transformers.GPT2LMHeadModel.forward

    @functools.wraps(forward)
    def counting(self, input_ids, **others):
        rows.extend([self.name_or_path] * len(input_ids))
        return forward(self, input_ids, **others)

    monkeypatch.setattr(transformers.GPT2LMHeadModel, "forward", counting)
    pair[1].save_pretrained("third")
    Path("a.txt").write_text("\n".join(f"w{n % 31} w{n // 31} w3" for n in range(500)))
    drift_command("old", "new", "third", "--data", "a.txt")
    assert [rows.count(name) // 500 for name in ("old", "new", "third")] == [1, 1, 1]


def test_only_a_mean_above_the_limit_exits_with_1(pair, command, monkeypatch):
    def status(limit):
        return command("drift", "old", "new", "--data", "a.txt", "--max-mean", limit).status

    assert [status(limit) for limit in (100, 0, "nan", -1)] == [0, 1, 2, 2]
    monkeypatch.setattr(Drift, "mean", float("nan"))
    assert status(100) == 1
    monkeypatch.setattr(Drift, "mean", property(lambda _: 1 / 0))
    assert status(100) == 2


def test_by_layer_names_the_modules_and_their_share(pair, drift_command, command):
    names = ["transformer.wpe", "transformer.ln_f"]
    model = moved(pair[0], only=[f"{name}.weight" for name in names])
    model.save_pretrained("two")
    found, same = drift_command("old", "two", "old", "--data", "a.txt", "--by-layer")
    expected = drift_by_layer(pair[0], model, padded(ROWS))
    assert list(expected) == names
    assert found["by_layer"] == pytest.approx(expected, rel=1e-4)
    share = sum(expected.values()) / kl_per_token(pair[0], model, ROWS).item()
    assert found["explained"] == pytest.approx(share, rel=1e-4)
    assert (same["by_layer"], same["explained"]) == ({}, None)
    printed = command("drift", "old", "two", "--data", "a.txt", "--by-layer").out
    assert all(words in printed for words in [*names, f"{share:.0%} of the whole"])


def test_timm_folders_with_a_new_head_by_layer(drift_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = moved(anchor := timm.create_model("test_resnet").eval(), 0.01)
    model.reset_classifier(3)
    timm.models._hub.save_for_hf(anchor, "old", safe_serialization=True)
    timm.models._hub.save_for_hf(model, "new", safe_serialization=True)
    (tmp_path / "images").mkdir()
    images = [
        Image.fromarray(one) for one in np.random.randint(256, size=(3, 40, 50, 3), dtype="u1")
    ]
    for number, image in enumerate(images):
        image.save(f"images/{number}.png")
    settings = timm.data.resolve_model_data_config(anchor) | {"interpolation": "bilinear"}
    inputs = torch.stack(list(map(timm.data.create_transform(**settings), images)))
    old, new = (n.global_pool(n.forward_features(inputs)) for n in (anchor, model.eval()))
    found = drift_command("old", "new", "--data", "images", "--layer", "global_pool")
    assert found["mean"] == pytest.approx((new - old).square().sum().item() / 6, rel=1e-3)


def test_plain_checkpoints_with_their_code(drift_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.py").write_text("import torch\ndef net():\n    return torch.nn.Linear(3, 2)")
    model, x = moved(anchor := torch.nn.Linear(3, 2)), torch.randn(10, 3)
    for name, content in {
        "a.pt": anchor.state_dict(),
        "b.pt": model.state_dict(),
        "x.pt": x,
    }.items():
        torch.save(content, name)
    found = drift_command("a.pt", "b.pt", "--model", "m.py:net", "--data", "x.pt")
    assert found["mean"] == pytest.approx((model(x) - anchor(x)).square().sum().item() / 20)


def edit_config(**changes):
    path = Path("new/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


FAULTS = {
    "which would be random": lambda _: edit_config(n_layer=2),
    "--trust-remote-code": lambda _: edit_config(
        architectures=["A"], auto_map={"AutoModel": "a.A"}
    ),
    "number their tokens differently": lambda _: save_tokenizer("new", range(VOCABULARY)[::-1]),
    "[pretrained]": lambda monkeypatch: monkeypatch.setitem(sys.modules, "transformers", None),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_fault_is_named(pair, command, monkeypatch, words):
    FAULTS[words](monkeypatch)
    done = command("drift", "old", "new", "--data", "a.txt")
    assert done.status == 2
    assert words in done.err


@pytest.mark.parametrize("page", ["drift.md", "fine-tuning.md"])
def test_the_manuals_example_runs_on_the_real_model(page, tmp_path, monkeypatch):
    try:
        transformers.AutoConfig.from_pretrained("distilbert/distilgpt2")
    except OSError:
        pytest.skip("distilgpt2 cannot be downloaded")
    monkeypatch.chdir(tmp_path)
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.S)
    exec(code, names := {})
    if page == "drift.md":
        rows = names["tokenizer"](names["texts"])["input_ids"]
        assert names["found"].positions == sum(map(len, rows))
        assert 0 < names["found"].mean < 0.5
    else:
        assert names["penalty"](names["model"]) > 0
        assert names["summary"].nbytes < 1e6
