import pytest
import torch
from expectations import first_probe
from problems import labelled, mlp
from tables import classifier, mean_factor
from torch import nn
from transformers_zoo import VOCABULARY, gpt2

from fsdbench.estimators import Unsupported, fit
from fsdbench.estimators.checks import toys
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.statistics import responses


def mismatch(anchor, data, inputs):
    """Layer by layer of a Sequential, whose channels are on axis 1."""
    total = 0
    for layer in anchor.eval():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            old, new = (x.transpose(0, 1).flatten(1) for x in (data, inputs))
            means = (new.mean(1) - old.mean(1)).square()
            deviations = (new.std(1, correction=0) - old.std(1, correction=0)).square()
            total = total + (means + deviations).sum() / old.var(1, correction=0).sum()
        data, inputs = layer(data), layer(inputs)
    return float(total.detach())


def made_up(anchor, data, **options):
    return first_probe(fit("synthetic", anchor, data, **options)).inputs


@pytest.mark.parametrize("make", [toys.table, toys.images])
@pytest.mark.parametrize("limit", [2**30, 1])
def test_the_mismatch_is_that_of_each_channels_mean_and_deviation(make, limit, monkeypatch):
    monkeypatch.setattr(responses, "PASS_LIMIT", limit)
    anchor, inputs, others, _ = make(31)
    batches = Batches(inputs, torch.float64, torch.device("cpu"))
    found = responses.ChannelStatistics(anchor.eval(), batches).mismatch(others[:9])
    assert found.item() == pytest.approx(mismatch(anchor, inputs, others[:9]), rel=1e-3)


@pytest.mark.parametrize("make", [toys.table, toys.images])
def test_the_steps_bring_the_statistics_near_the_datas(make):
    anchor, inputs, _, labels = make(200)
    start, end = (made_up(anchor, (inputs, labels), size=16, steps=n) for n in (0, 80))
    assert mismatch(anchor, inputs, end) < mismatch(anchor, inputs, start) / 5
    assert inputs.min() <= end.min() <= end.max() <= inputs.max() + 1e-12


def test_under_kl_the_weights_and_the_held_uncertainty_halve_the_error(monkeypatch):
    def error():
        return sum(mean_factor(classifier("digits"), "synthetic", seed=k) - 1 for k in range(4))

    weighted = error()
    monkeypatch.setattr("fsdbench.estimators.synthetic.data_uncertainty", lambda *_: None)
    assert weighted < error() / 2


def test_no_input_is_an_example():
    inputs, labels = labelled(200)
    assert torch.cdist(made_up(mlp(4, 6, 3), (inputs, labels)), inputs).min() > 1e-3


def test_images_take_a_byte_a_value():
    anchor, inputs, _, labels = toys.images(100)
    summary = fit("synthetic", anchor, (inputs, labels), size=32, steps=2)
    assert sum(tensor.nbytes for tensor in summary.state.values()) < 2 * 32 * inputs[0].numel()


def test_tokens_are_pointed_to_ngram():
    with pytest.raises(Unsupported, match="use ngram"):
        fit("synthetic", gpt2(), torch.randint(VOCABULARY, (9, 5)))
