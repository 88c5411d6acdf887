"""Calls leave the caller's model as it was, and ignore how it is set up for training."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from accelerate import Accelerator
from problems import mlp, moved
from torch import nn
from torch.ao import quantization

from fsdbench.estimators import FsdError, estimate_together, fit, true_fsd

INPUTS = torch.randn(40, 4)


@pytest.mark.parametrize("name", ["coreset", "ntk", "laftr", "ewc"])
def test_threads_share_a_model_in_train_mode(name):
    anchor = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
    summary, model = fit(name, anchor, INPUTS), moved(anchor)
    before = copy.deepcopy(model.state_dict())
    expected = summary(model, draw=0).item(), true_fsd(anchor, model, INPUTS)

    def work(_):
        fit(name, model, INPUTS[:4])
        return summary(model).item(), true_fsd(anchor, model, INPUTS)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            assert set(threads.map(work, range(16))) == {expected}
    finally:
        sys.setswitchinterval(interval)
    assert summary.calls == 16
    assert all(module.training for module in model.modules())
    assert torch.backends.mha.get_fastpath_enabled()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
def test_observers_for_quantization_do_not_move():
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 3))
    model.qconfig = quantization.get_default_qat_qconfig()
    model = quantization.prepare_qat(model)
    model(INPUTS)
    frozen = copy.deepcopy(model).apply(quantization.disable_observer)
    before = copy.deepcopy(model.state_dict())
    with suppress(FsdError):
        true_fsd(model, model, 5 * INPUTS)
    fit("coreset", frozen, 5 * INPUTS)(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_cache_that_grows_during_a_call_stays_with_its_size():
    class Cached(nn.Linear):
        def forward(self, x):
            if len(x) > self.size:
                self.size, self.ones = len(x), torch.ones(len(x), 1)
            return super().forward(x) * self.ones[: len(x)]

    model = Cached(4, 3)
    model.size, model.ones = 2, nn.Buffer(torch.ones(2, 1))
    assert true_fsd(model, model, INPUTS) == 0
    assert model(INPUTS).shape == (40, 3)


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
@pytest.mark.parametrize("name", ["coreset", "laftr"])
def test_a_training_pass_may_come_between_a_call_and_its_backward_pass(norm, name):
    model = nn.Sequential(norm(nn.Linear(4, 6)), nn.ReLU(), nn.Linear(6, 3))
    summary = fit(name, model, INPUTS)
    model[2].weight.data += 0.1
    expected = torch.autograd.grad(summary(model), list(model.parameters()))
    (summary(model) + 0 * model(INPUTS).sum()).backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], list(expected))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["coreset", "mixture", "laftr", "bgln-s", "ntk", "ewc"])
def test_accelerates_bfloat16_changes_no_value(name):
    plain = mlp(4, 32, 3).float()
    later = moved(plain, 0.01)
    model = Accelerator(mixed_precision="bf16", cpu=True).prepare(copy.deepcopy(plain))
    assert not torch.equal(model(INPUTS), plain(INPUTS))
    summaries = [fit(name, anchor, INPUTS) for anchor in (plain, model)]
    assert true_fsd(plain, model, INPUTS) == 0
    for network in (plain, model):
        assert estimate_together(summaries, network).tolist() == pytest.approx([0, 0], abs=1e-12)
    model.load_state_dict(later.state_dict())
    found = [s(network, draw=9).item() for s in summaries for network in (later, model)]
    assert found == pytest.approx(found[:1] * 4, rel=1e-4)


def test_no_advice_rounds_the_anchor():
    summary = fit("ntk", anchor := mlp(4, 32, 3).float(), INPUTS)
    rounded = copy.deepcopy(anchor).bfloat16()
    with pytest.raises(FsdError, match=r"cast the model to torch\.float32") as caught:
        summary(rounded)
    assert "summary.to" not in str(caught.value)
    assert summary(rounded.float()) > 0
