"""`drift`, any pair of models, large vocabularies and shared weights."""

import copy
import math

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from problems import NAMES, assert_same, labelled, mlp, moved
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune
from transformers_zoo import divergences, gpt2, kl_per_token, padded, sentences

from fsdbench.estimators import FsdError, Unsupported, drift, estimate_together, fit, load, true_fsd
from fsdbench.harness.engine.meters import Meter

ROWS = sentences(40)
KL = {"distance": "kl", "per": "position"}


def test_every_figure_is_that_of_a_plain_computation():
    model, data = moved(anchor := gpt2().double(), 0.2), padded(ROWS)
    labelled = data | {"labels": data["input_ids"]}
    found = drift(anchor, model, labelled, batch_size=7, mask_key="attention_mask")
    each = [values.detach() for values in divergences(anchor, model, ROWS)]
    torch.testing.assert_close(found.per_example, torch.stack([values.mean() for values in each]))
    assert found.quantile(0.9) == pytest.approx(np.quantile(torch.cat(each), 0.9))
    assert found.worst(3).tolist() == sorted(range(40), key=lambda n: -each[n].mean())[:3]
    logits = [[n(torch.tensor([row])).logits[0] for row in ROWS] for n in (anchor, model)]
    old, new = (torch.cat(rows).argmax(1) for rows in logits)
    assert found.agreement == pytest.approx((old == new).double().mean().item())
    targets = torch.tensor([token for row in ROWS for token in row[1:]])
    old, new = (functional.cross_entropy(torch.cat([z[:-1] for z in r]), targets) for r in logits)
    assert found.perplexity_ratio == pytest.approx(math.exp((new - old).item()))
    resamples = np.random.default_rng(0).integers(40, size=(4000, 40))
    means = [torch.cat([each[n] for n in rows]).mean() for rows in resamples]
    assert found.standard_error == pytest.approx(np.std(means), rel=0.08)
    assert drift(anchor, model, data, **KL).perplexity_ratio is None


def lora(base):
    config = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    return get_peft_model(copy.deepcopy(base), config).eval()


def trained(model):
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.1)
    return model


def pruned(base):
    prune.l1_unstructured((model := copy.deepcopy(base)).transformer.h[0].mlp.c_fc, "weight", 0.5)
    return model


OTHERS = {
    "adapter": lambda base: trained(lora(base)),
    "merged": lambda base: trained(lora(base)).merge_and_unload(),
    "pruned": pruned,
    "bfloat16": lambda base: copy.deepcopy(base).bfloat16(),
    "student": lambda _: gpt2(n_embd=4),
}


@pytest.mark.parametrize("kind", OTHERS)
def test_any_model_with_the_anchors_outputs(kind):
    model, data = OTHERS[kind](anchor := gpt2()), padded(ROWS)
    p, q = (n(**data).logits.double().log_softmax(-1) for n in (anchor, model))
    expected = (p.exp() * (p - q)).sum(-1)[data["attention_mask"] == 1].mean().item()
    summary = fit("exact", anchor, data, **KL)
    found = [true_fsd(anchor, model, data, **KL), summary(model).item()]
    found += estimate_together([summary], model).tolist()
    assert found == pytest.approx([expected] * 3, rel=1e-4)
    if kind != "merged":
        with pytest.raises(FsdError):
            fit("weights", anchor, data)(model)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["exact", "mixture"])
def test_quantized_and_16_bit_copies_of_a_network_with_real_inputs(name):
    anchor, x = mlp(4, 32, 3).float(), torch.randn(300, 4)
    quantized = torch.ao.quantization.quantize_dynamic(anchor, {nn.Linear}, torch.qint8)
    for model, inputs in ((quantized, x), (copy.deepcopy(anchor).half(), x.half())):
        expected = (model(inputs).double() - anchor(x)).square().sum().item() / 600
        assert true_fsd(anchor, model, x) == pytest.approx(expected)
        found = fit(name, anchor, x)(model).item()
        assert found == pytest.approx(expected, rel=1e-4 if name == "exact" else 0.6)


@pytest.mark.parametrize("name", NAMES)
def test_estimators_see_through_torch_compile(name, tmp_path):
    model, data = moved(anchor := mlp(4, 6, 3)), labelled()
    expected = fit(name, anchor, data)(model)
    compiled = [torch.compile(network, backend="eager") for network in (anchor, model)]
    fit(name, compiled[0], data).save(tmp_path / "summary")
    assert_same(load(tmp_path / "summary", compiled[1])(compiled[1]), expected, model)


def test_sharded_weights_are_refused_by_what_reads_them():
    summaries = [fit(name, model := mlp(4, 3), labelled()) for name in ("coreset", "ewc")]
    model[0].weight.ds_id = 0
    assert summaries[0](model) > 0
    with pytest.raises(Unsupported, match="sharded"):
        summaries[1](model)


@pytest.mark.parametrize("capped", [False, True])
@pytest.mark.parametrize("in_passes", [False, True])
def test_a_large_vocabularys_outputs_are_not_kept(capped, in_passes, monkeypatch):
    if in_passes:
        monkeypatch.setattr("fsdbench.estimators.core.passes.WHOLE_LIMIT", 100)
        monkeypatch.setattr("fsdbench.estimators.core.passes.PASS_LIMIT", 100)
    anchor, rows = gpt2(vocab_size=5000).double(), sentences(6, vocabulary=5000)
    if capped:
        anchor.lm_head.register_forward_hook(lambda _, __, logits: logits.tanh())
        anchor.register_forward_hook(lambda _, __, out: type(out)(logits=2 * out.logits))
    summary, model = fit("coreset", anchor, padded(rows), **KL), moved(anchor, 0.05)
    assert_same(summary(model), kl_per_token(anchor, model, rows), model)
    assert summary.working_nbytes < 6 * 7 * 100


def test_the_truths_memory_does_not_grow_with_the_data(monkeypatch):
    for limit in ("_PASS_OUTPUTS", "_HEAD_OUTPUTS"):
        monkeypatch.setattr(f"fsdbench.estimators.core.drift.{limit}", 2**17)
    anchor, peaks = gpt2(vocab_size=5000), []
    for count in (20, 200):
        with Meter() as meter:
            true_fsd(anchor, anchor, padded(sentences(count)), **KL)
        peaks.append(meter.peak_nbytes)
    assert peaks[1] < 1.1 * peaks[0] < 200 * 7 * 5000 * 4 / 3


@pytest.mark.parametrize("name", ["coreset", "ntk"])
def test_frozen_weights_are_shared_and_left_out_of_the_file(name, tmp_path):
    model, data, path = lora(gpt2()), padded(ROWS), tmp_path / "summary"
    whole, shared = (fit(name, model, data, share_frozen=share, **KL) for share in (False, True))
    adapter = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    assert shared.anchor_nbytes == adapter
    trained(model)
    shared.save(path)
    assert load(path, model)(model).item() == shared(model).item() == whole(model).item() > 0
    with pytest.raises(FsdError, match=r"It shares .* other values"):
        load(path, lora(gpt2()))


@pytest.mark.parametrize(
    "change",
    [lambda model: model.merge_adapter(), lambda model: model.lm_head.weight[3, 1].add_(1)],
    ids=["merged", "one value"],
)
def test_a_change_of_a_shared_weight_is_refused(change, tmp_path):
    summary = fit("coreset", model := lora(gpt2()), padded(ROWS), share_frozen=True)
    change(trained(model))
    for use in (lambda: summary(model), lambda: summary.save(tmp_path / "summary")):
        with pytest.raises(FsdError, match="anchor is lost"):
            use()
