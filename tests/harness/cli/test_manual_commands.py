"""The manual's commands work, in a folder that has the files which they name."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from digits import ROOT
from peft import LoraConfig, get_peft_model
from problems import moved
from sklearn.datasets import load_wine
from transformers import AutoModelForCausalLM
from transformers_zoo import gpt2, save_tokenizer

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES.remove(ROOT / "docs/comparing.md")  # test_packaging.py runs it from a wheel.
PLACEHOLDERS = {"DATASET": "split-mnist", "METHOD": "ewc", "docs/results": "published"}
MODEL = """
from torch import nn

def Net(width=8):
    inputs = 13 if width == 8 else 64
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, 3))
"""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [[PLACEHOLDERS.get(w, w) for w in shlex.split(line, comments=True)] for line in lines]


def is_long(words):
    """Runs of all methods, or on real data."""
    return words[1] in ("run", "tune") and ("--profile" in words or "--estimators" not in words)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    (tmp_path / "sbatch").touch(0o700)  # A dry run only looks for it.
    estimator = blocks(ROOT / "docs/adding-an-estimator.md", "python")[0]
    texts = {
        "model.py": MODEL,
        "first_rows.py": estimator,
        "mine.py": estimator.replace("first-rows", "my-estimator"),
        "rehearse.py": blocks(ROOT / "docs/learners.md", "python")[0],
        "spirals.py": blocks(ROOT / "docs/adding-data-and-networks.md", "python")[0],
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    wine = load_wine(as_frame=True).frame.rename(columns={"target": "quality"})
    wine.to_csv("wine.csv", index=False)
    images = np.random.default_rng(0).random((60, 1, 8, 8), np.float32)
    np.savez("images.npz", x=images, y=np.arange(60) % 3)
    exec(MODEL, names := {})
    (tmp_path / "run").mkdir()
    torch.manual_seed(0)
    for name in ("epoch0.pt", "epoch1.pt", "old.pt", "new.pt"):
        torch.save(names["Net"]().state_dict(), name)
    for name in ("best.pt", "best.ckpt", "run/1.ckpt", "run/2.ckpt"):
        torch.save(names["Net"](64).state_dict(), name)
    np.savez("inputs.npz", x=wine.to_numpy(np.float32)[:, :13])


def save_pretrained_models():
    start = gpt2(n_positions=64)
    for name in ("base-model", "fine-tuned-model", "checkpoint-1", "checkpoint-2"):
        moved(start, 0.1).save_pretrained(name)
        save_tokenizer(name)
    base = AutoModelForCausalLM.from_pretrained("base-model")
    lora = LoraConfig(init_lora_weights=False, fan_in_fan_out=True)
    get_peft_model(base, lora).save_pretrained("my-adapter")
    Path("sentences.txt").write_text("w3 w4 w5")
    for name, words in (("old.txt", range(3, 9)), ("new.txt", range(9, 15))):
        numbers = np.random.default_rng(0).choice(words, (200, 10))
        Path(name).write_text("\n".join(" ".join(f"w{n}" for n in line) for line in numbers))


@pytest.mark.parametrize("page", [p for p in PAGES if commands(p)], ids=lambda page: page.name)
def test_a_pages_commands_in_their_order(page, files, command, tiny, monkeypatch):
    monkeypatch.setattr("fsdbench.reports.build.draw", lambda *_: None)
    monkeypatch.setattr("fsdbench.estimators.core.objective._JUDGING_DRAWS", 2)
    monkeypatch.setattr("fsdbench.harness.runs.dry_run.best_seconds", lambda *_: [1e-3])
    if re.search("(base|fine-tuned)-model", page.read_text("utf-8")):
        save_pretrained_models()
    for words in commands(page):
        if words[0] == "make":
            subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)
        elif words[0] not in ("pip", "python3"):
            assert words[0] == "fsdbench"
            if words[1:] == ["run", "figure-3a"]:  # Its results are drawn next.
                words += ["--estimators", "ntk,bgln-s,bgln-d"]
            if words[1] in ("run", "tune"):
                words += ["--dry-run"] if is_long(words) else ["--jobs", "1"]
            if words[1] == "merge":
                words += ["--steps", "2", "--lr", "0.001"]
            if words[1] == "compare":  # No test depends on a time.
                words += ["--slowdown", "1000"]
            done = command(*words[1:])
            lacks_texts = "DATA" in words and "needs DATA/text/" in done.err
            assert done.status == 0 or lacks_texts, f"{shlex.join(words)}\n{done.err}"
