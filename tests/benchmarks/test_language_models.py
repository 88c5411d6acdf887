"""distilgpt2: the truth, a penalty and a summary, each beside plain PyTorch."""

import copy
from functools import cache

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from problems import moved
from torch.nn import functional

from fsdbench.estimators import Penalty, drift, fit, true_fsd
from fsdbench.harness.engine.meters import Meter

_MB = 1e6
_OPTIONS = {"distance": "kl", "per": "position", "progress": False}


@cache
def pair():
    try:
        anchor = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except OSError:
        pytest.skip("distilgpt2 cannot be downloaded")
    return anchor.eval(), moved(anchor, 0.001)


def tokens(count, length=32):
    """Time and memory do not depend on what they say."""
    ids = torch.randint(
        50257, (count // length, length), generator=torch.Generator().manual_seed(0)
    )
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


@pytest.mark.parametrize("count", [4000, 40_000])
def test_working_memory_of_the_truth(sized, count):
    """`true_fsd` is `drift`'s mean. The data is one batch."""
    anchor, model = pair()
    with Meter() as meter:
        assert true_fsd(anchor, model, tokens(count), **_OPTIONS) > 0
    sized(f"drift on {count:,} tokens: working MB", meter.peak_nbytes / _MB, "≤ 1000")


def test_size_of_a_lora_summary(sized, tmp_path):
    config = LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    model = get_peft_model(copy.deepcopy(pair()[0]), config)
    summary = fit("coreset", model, tokens(2048), share_frozen=True, **_OPTIONS)
    summary.save(path := tmp_path / "summary")
    assert summary(model).item() == pytest.approx(0, abs=1e-6)
    sized("Cached outputs: kB a token", summary.working_nbytes / 2048e3, "≤ 4")
    sized(
        "LoRA summary: MB in memory, with them",
        (summary.nbytes + summary.working_nbytes) / _MB,
        "≤ 10",
    )
    sized("LoRA summary: MB on disk", path.stat().st_size / _MB, "≤ 10")


@pytest.mark.parametrize("way", ["ours", "two passes"])
def test_drift(timed, way):
    (anchor, model), data = pair(), tokens(4096)

    @torch.no_grad()
    def two_passes():
        for ids in data["input_ids"].split(16):
            last = [network(ids).logits for network in (anchor, model)]
        return float((last[0] - last[1]).abs().max())

    ours = lambda: drift(anchor, model, data, **_OPTIONS).mean  # noqa: E731
    assert timed(ours if way == "ours" else two_passes, rounds=3) > 0


@pytest.mark.parametrize("way", ["ours", "plain", "own step"])
def test_text_penalty(timed, way):
    (anchor, model), data = pair(), tokens(256)
    penalty, ids = Penalty(fit("coreset", anchor, data, **_OPTIONS)), data["input_ids"]

    def plain():
        with torch.no_grad():
            old = anchor(ids).logits.log_softmax(-1)
        new = model(ids).logits.log_softmax(-1)
        return functional.kl_div(new, old, reduction="sum", log_target=True) / ids.numel()

    ways = {
        "ours": lambda: penalty(model),
        "plain": plain,
        "own step": lambda: model(ids, labels=ids).loss,
    }

    def step():
        model.zero_grad()
        (value := ways[way]()).backward()
        return value

    assert timed(step, rounds=6) > 0
