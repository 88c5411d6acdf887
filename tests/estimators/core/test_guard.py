"""State that is neither parameter nor buffer, and estimates that are not finite."""

import copy
import math
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from devices import NoFloat64
from peft import LoraConfig, get_peft_model
from problems import labelled, mlp, moved
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from fsdbench.estimators import (
    Estimator,
    FsdError,
    NotFiniteWarning,
    Penalty,
    Unsupported,
    estimate_together,
    fit,
    load,
    register,
    true_fsd,
)
from fsdbench.estimators.basics.archive import read_archive, write_archive
from fsdbench.estimators.core.guard import PERIOD
from fsdbench.estimators.core.signature import disagree, first_outputs, signature
from fsdbench.estimators.networks import displacement

INPUTS = torch.randn(30, 4, dtype=torch.float64)
UNSEEN = "does not give the anchor's outputs"
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 6), nn.Linear(6, 9)

    def forward(self, ids, mask=None, scale=None):
        hidden = self.embed(ids) if mask is None else self.embed(ids) * (mask * scale)[..., None]
        return self.head(hidden)


def adapted(size=0.05):
    model = get_peft_model(Tokens(), LoraConfig(r=2, target_modules=["head"])).eval()
    model.head.lora_B["default"].weight.data.normal_(0, size)
    return model


IDS = torch.randint(9, (20, 4))
SEVERAL = {"ids": IDS, "mask": IDS > 1, "scale": torch.rand(20, 1)}
SWITCHES = {
    "off": lambda model: model.disable_adapter_layers(),
    "merged": lambda model: model.merge_adapter(),
    "scaled": lambda model: model.head.set_scale("default", 2),
    "hooked": lambda model: model.head.register_forward_hook(lambda _, __, z: z.tanh()),
}


@pytest.mark.parametrize("name", ["ewc", "ntk", "weights"])
@pytest.mark.parametrize("calls_before", [0, 20])
@pytest.mark.parametrize("switch", SWITCHES.values(), ids=SWITCHES)
def test_a_switch_is_noticed_whenever_it_is_thrown(switch, calls_before, name):
    summary = fit(name, model := adapted(), IDS)
    for _ in range(calls_before):
        assert summary(model) == 0
    switch(model)
    for _ in range(2):
        with pytest.raises(Unsupported, match=UNSEEN):
            summary(model)


CALLS = {
    "alone": lambda summary, model: summary(model),
    "together": lambda summary, model: estimate_together([summary], model)[0],
    "penalty": lambda summary, model: Penalty(summary)(model),
    "one pool": lambda summary, model: Penalty(summary, samples=30)(model),
}


@pytest.mark.parametrize("name", ["ewc", "laftr"])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_switch_that_is_thrown_often_is_refused_each_time_and_accepted_when_back(call, name):
    model = moved(anchor := mlp(4, 6, 3, activation=nn.LeakyReLU))
    expected = (summary := fit(name, anchor, INPUTS))(model).item()
    for _ in range(12):
        model[1].negative_slope = 0.9
        for _ in range(2):
            with pytest.raises(Unsupported, match="Undo that, or fit coreset"):
                call(summary, model)
        model[1].negative_slope = 0.01
        assert call(summary, model).item() == pytest.approx(expected)
    model[1].negative_slope = 0.9
    found = call(fit("coreset", anchor, INPUTS), model)
    assert found.item() == pytest.approx(true_fsd(anchor, model, INPUTS))


@pytest.mark.parametrize("switch", ["off", "scaled"])
def test_the_switch_of_an_adapter_that_was_zero_in_the_anchor_is_noticed(switch):
    summary = fit("ntk", model := adapted(0), IDS)
    model.head.lora_B["default"].weight.data.normal_()
    assert summary(model).item() == pytest.approx(true_fsd(summary.anchor, model, IDS), rel=1e-4)
    SWITCHES[switch](model)
    with pytest.raises(Unsupported, match=UNSEEN):
        summary(model)


def test_a_slope_that_the_anchors_weights_hide_is_noticed():
    anchor = mlp(4, 6, 3, activation=nn.LeakyReLU)
    anchor[0].bias.data.fill_(10)
    model = copy.deepcopy(anchor)
    model[1].negative_slope = 0.9
    with pytest.raises(Unsupported, match="negative_slope"):
        fit("ewc", anchor, INPUTS)(model)


def test_a_counter_is_accepted_until_it_acts_as_a_switch():
    class Warming(nn.Linear):
        step = 0

        def forward(self, x):
            return super().forward(x) * (2 if self.step > 20 else 1)

    summary = fit("ewc", model := Warming(4, 3), INPUTS)
    for model.step in range(21):
        assert summary(model) == 0
    model.step = 21
    with pytest.raises(Unsupported, match=UNSEEN):
        summary(model)


def test_a_small_change_is_noticed_in_16_bits():
    model = mlp(4, 16, 3, activation=nn.LeakyReLU).bfloat16()
    summary = fit("weights", model, INPUTS)
    model.register_forward_hook(lambda _, __, z: 1.08 * z)
    with pytest.raises(Unsupported, match="'hooks' is 1 in the model and 0"):
        summary(model)


def test_what_lies_too_deep_to_be_read_is_found_within_a_hundred_calls():
    class Deep(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.nested[0][0][0][0][0]

    model = Deep(4, 3)
    model.nested = [[[[[1.0]]]]]
    (summary := fit("ewc", model, INPUTS))(model)
    model.nested[0][0][0][0][0] = 2.0
    with pytest.raises(Unsupported, match=UNSEEN):
        [summary(model) for _ in range(PERIOD)]
    with pytest.raises(Unsupported, match=UNSEEN):
        summary(model)


@pytest.mark.parametrize("name", ["coreset", "laftr"])
def test_checkpointing_that_is_switched_on_after_the_fit_is_refused(name):
    class Saving(nn.Sequential):
        saves = False

        def forward(self, x):
            run = super().forward
            return checkpoint(run, x, use_reentrant=False) if self.saves else run(x)

    summary = fit(name, model := Saving(*mlp(4, 6, 3)), INPUTS)
    model.saves = True
    with pytest.raises(Unsupported, match="Switch that off"):
        summary(model)
    model.saves = False
    assert summary(model) == 0


@pytest.mark.parametrize("name", ["ewc", "kfac", "ntk", "laftr"])
def test_a_changed_slope_is_named_and_a_harmless_attribute_is_not(name):
    summary = fit(name, model := mlp(4, 6, 3, activation=nn.LeakyReLU), INPUTS)
    model[1].inplace, model.epoch = True, 3
    summary(model)
    del model.epoch
    model[1].inplace, model[1].negative_slope = False, 0.2
    with pytest.raises(Unsupported, match=r"'1\.negative_slope' is 0\.2 in the model and 0\.01"):
        summary(model)


def test_packed_weights_are_noticed():
    first = nn.Sequential(nn.Linear(4, 3), nn.LayerNorm(3))
    warnings.filterwarnings("ignore", ".*deprecated")
    anchor, model = (
        torch.ao.quantization.quantize_dynamic(network, {nn.Linear}, torch.float16)
        for network in (first, moved(first, only=["0.weight"]))
    )
    summary = fit("weights", anchor, INPUTS)
    assert summary(anchor) == 0
    with pytest.raises(Unsupported, match="packed weights"):
        summary(model)


@pytest.mark.parametrize("name", ["coreset", "ewc"])
@pytest.mark.parametrize("calls_before", [0, 3])
def test_an_anchor_that_follows_a_global_is_refused(name, calls_before):
    scale = [1.0]

    class Scaled(nn.Linear):
        def forward(self, x):
            return scale[0] * super().forward(x)

    model = moved(anchor := Scaled(4, 3).double(), only=["bias"])
    summary, expected = fit(name, anchor, INPUTS), true_fsd(anchor, model, INPUTS)
    for _ in range(calls_before):
        summary(model)
    scale[0] = 2
    for use in (summary, summary, lambda _: summary.to(torch.float32)):
        with pytest.raises(FsdError, match="no longer gives the outputs that it gave"):
            use(model)
    assert fit(name, anchor, INPUTS)(model).item() == pytest.approx(4 * expected)
    scale[0] = 1
    assert summary(model).item() == pytest.approx(expected)


def test_later_calls_do_not_run_the_model_and_the_check_leaves_no_trace():
    class Counting(nn.Sequential):
        def forward(self, x):
            runs.append(self)
            return super().forward(x)

    runs, model = [], Counting(*mlp(4, 6, 3))
    prune.l1_unstructured(model[0], "weight", 0.5)
    summary = fit("ewc", model, INPUTS)
    model[0].weight_orig.data += 1
    model.held = [summary]
    for step in range(30):
        model(INPUTS)
        weight, runs[:] = model[0].weight, []
        summary(model)
        assert model[0].weight is weight
        assert step == 0 or not runs


@pytest.mark.parametrize("data", [IDS, SEVERAL], ids=["ids", "several"])
@pytest.mark.parametrize("size", [0.05, 1e-4])
def test_a_summary_fitted_with_an_adapter_off_is_not_loaded_with_it_on(data, size, tmp_path):
    model, path = adapted(size), tmp_path / "summary"
    keys = {"input_key": list(data)} if data is SEVERAL else {}
    with model.disable_adapter():
        base = copy.deepcopy(model)
        fit("coreset", model, data, **keys).save(path)
        summary = load(path, model)
    expected = true_fsd(base, model, data, **keys)
    assert summary(model).item() == pytest.approx(expected, rel=1e-3, abs=0)
    with pytest.raises(FsdError, match="adapters"):
        load(path, model)


def test_made_up_ids_stay_within_each_columns_own_range(tmp_path):
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.few, self.many = nn.Embedding(2, 3), nn.Embedding(500, 3)

        def forward(self, x):
            assert x[:, 0].max() < 2 or pytest.fail("On a GPU, this ends the process.")
            return self.few(x[:, 0]) + self.many(x[:, 1])

    ids = torch.stack([torch.randint(2, (50,)), torch.randint(500, (50,))], 1)
    fit("ewc", model := Table(), ids).save(tmp_path / "summary")
    assert load(tmp_path / "summary", model)(model) == 0


def rewritten(path, share=0.0, **fields):
    tensors, header = read_archive(path)
    header |= fields
    if header["signature"]:
        header["signature"] = [value * (1 + share) for value in header["signature"]]
    write_archive(path, tensors, header)
    return path


def test_only_the_first_format_can_have_outputs_of_ten_bits(tmp_path):
    model, path = moved(anchor := mlp(4, 5, 3).float()), tmp_path / "summary"
    (summary := fit("ewc", anchor, INPUTS)).save(path)
    with pytest.raises(FsdError, match="kind of device that saved it"):
        load(rewritten(path, 2e-3), model)
    rewritten(path, 2e-3, format_version=1, signature=first_outputs(anchor, (4,)))
    assert load(path, model)(model) == summary(model)


def test_a_network_that_magnifies_rounding_is_loaded_where_it_rounds_otherwise(tmp_path):
    class Cancelling(nn.Linear):
        def forward(self, x):
            return super().forward(x) + 2e4 - 2e4

    anchor, path = Cancelling(4, 3), tmp_path / "summary"
    (summary := fit("weights", anchor, INPUTS)).save(path)
    exact = signature(copy.deepcopy(anchor).double(), summary.spans, None)
    assert disagree(exact, summary.guard.signature, 1e-4, torch.float32)
    assert load(rewritten(path, signature=exact), anchor)(anchor) == 0


class OnSimplex(nn.Sequential):
    def forward(self, x):
        if not torch.allclose(x.sum(1), x.new_ones(())):
            raise ValueError("Shares must add up to 1.")
        return super().forward(x)


def test_without_outputs_to_compare_the_settings_must_be_the_anchors(tmp_path):
    anchor, path = OnSimplex(*mlp(4, 5, 3, activation=nn.LeakyReLU)), tmp_path / "summary"
    (summary := fit("weights", anchor, INPUTS.softmax(1))).save(path)
    expected = summary(model := moved(anchor))
    model[1].negative_slope = 0.5
    for use in (summary, lambda model: load(path, model)):
        with pytest.raises(FsdError, match=r"'1\.negative_slope' is 0\.5 in the model and 0\.01"):
            use(model)
    model[1].negative_slope = 0.01
    assert summary(model) == load(path, model)(model) == expected
    tensors, header = read_archive(path)
    del header["settings"]  # As earlier releases wrote it.
    write_archive(path, tensors, header)
    assert load(path, model)(model) == expected


class Masked(nn.Linear):
    def forward(self, x):
        return super().forward(x).masked_fill(torch.arange(4, device=x.device) == 3, -math.inf)


@pytest.mark.parametrize("call", [lambda s, m: s(m), lambda s, m: estimate_together([s], m)])
def test_an_estimate_that_is_not_finite_is_named(call):
    model = moved(anchor := Masked(4, 4))
    with pytest.warns(NotFiniteWarning, match="masked with infinity"):
        call(fit("coreset", anchor, INPUTS), model)
    summary = fit("coreset", anchor, INPUTS, distance="kl")
    assert 0 < call(summary, model) < math.inf
    model.bias.data[0] = math.nan
    with pytest.warns(NotFiniteWarning, match="parameter 'bias'"):
        call(summary, model)


def test_off_the_cpu_one_bad_estimate_is_named_later():
    model, inputs = nn.Linear(4, 3), INPUTS.float()
    with NoFloat64(), warnings.catch_warnings(record=True, action="always") as caught:
        summary, counts = fit("weights", model, inputs), []
        for call in range(2 * PERIOD + 2):
            model.bias.data.fill_(math.inf if call == 5 else 0)
            summary(model)
            counts.append(len(caught))
    assert 5 < counts.index(1) <= 5 + PERIOD
    assert counts[-1] == 1


def test_several_labels_under_a_softmax_are_refused():
    model, several = mlp(4, 3), (torch.rand(30, 3) > 0.5).float()
    for function, first in ((fit, "coreset"), (true_fsd, model)):
        with pytest.raises(FsdError, match="Use 'bernoulli-kl'"):
            function(first, model, (INPUTS, several), distance="kl")
        function(first, model, (INPUTS, several), distance="bernoulli-kl")
        function(first, model, (INPUTS, torch.eye(3).repeat(10, 1)), distance="kl")


def test_a_sparse_buffer_is_counted_and_named(tmp_path):
    model = mlp(4, 3)
    model.register_buffer("graph", torch.eye(50).to_sparse())
    summary = fit("ewc", model, INPUTS)
    assert summary.anchor_nbytes == 15 * 8 + 50 * (4 + 2 * 8)
    assert summary.working_nbytes == 0
    with pytest.raises(FsdError, match="graph' is sparse"):
        summary.save(tmp_path / "summary")
    assert not list(tmp_path.iterdir())


def test_a_changed_configuration_is_noticed():
    class Tempered(nn.Linear):
        def forward(self, x):
            return super().forward(x) / self.config.temperature

    model = Tempered(4, 3)
    model.config = SimpleNamespace(temperature=1.0)
    (summary := fit("ewc", model, INPUTS))(model)
    model.config.temperature = 2.0
    with pytest.raises(Unsupported, match=UNSEEN):
        summary(model)


def test_made_up_inputs_have_the_scale_of_wide_data():
    model = nn.Sequential(nn.Linear(100, 8), nn.Hardtanh(-50, 50), nn.Linear(8, 2))
    summary = fit("ntk", model, 100 * torch.randn(300, 100))
    model[1].max_val = 20.0
    with pytest.raises(Unsupported, match="max_val"):
        summary(model)


@pytest.mark.parametrize("runs_the_model", [False, True])
def test_a_plugin_is_checked_if_it_does_not_run_the_model(runs_the_model):
    @register("mine")
    @dataclass(frozen=True)
    class Mine(Estimator):
        def summarize(self, anchor, data, context):
            return {}

        def estimate(self, state, anchor, model, context):
            return (model(INPUTS) if runs_the_model else model[0].weight).sum()

    summary = fit("mine", model := mlp(4, 6, 3), INPUTS)
    model[1] = nn.Tanh()
    for _ in range(2):
        with nullcontext() if runs_the_model else pytest.raises(Unsupported, match="mine cannot"):
            summary(model)


@pytest.mark.parametrize("name", ["ewc", "bgln-s"])
def test_a_model_that_was_accepted_is_checked_again_once_its_parameters_change(name):
    anchor = mlp(4, 5, 3)
    summary, model = fit(name, anchor, labelled()), moved(anchor)
    summary(model)
    model[2].bias.data = torch.zeros(1, dtype=torch.float64)
    with pytest.raises(FsdError, match=r"'2\.bias' has shape"):
        summary(model)


def test_off_the_cpu_a_buffer_is_read_only_when_it_may_have_changed(monkeypatch):
    anchor, reads, compare = mlp(4, 5, 3).float(), [], displacement.unequal
    anchor.register_buffer("table", torch.ones(3))
    monkeypatch.setattr(displacement, "unequal", lambda *pair: reads.append(1) or compare(*pair))
    with NoFloat64():
        summary, model = fit("ewc", anchor, torch.randn(9, 4)), moved(anchor)
        for _ in range(5):
            summary(model)
        assert len(reads) == 1
        model.table += 1
        with pytest.raises(FsdError, match="'table' differs"):
            summary(model)
