"""What S-FSVI and VCL share: the Gaussian networks, and how both behave in a run."""

import dataclasses

import pytest
import torch
from torch import nn

from fsdbench.datasets import Examples, load_dataset
from fsdbench.estimators import FsdError, Unsupported
from fsdbench.harness.architectures import Architecture
from fsdbench.harness.experiments.continual.setup import ContinualSetup
from fsdbench.harness.learners.interface import Diverged, Scenario
from fsdbench.harness.learners.linear_layers import last_layer, mlp_layers
from fsdbench.harness.learners.variational.mean_field import MeanFieldMlp, MeanFieldNetwork, predict
from fsdbench.harness.learners.variational.s_fsvi import SFsvi
from fsdbench.harness.learners.variational.vcl import Vcl, VclCoreset

SHORT = {"epochs": 1, "batch_size": 100, "samples": 2, "prediction_samples": 3}
LEARNERS = [
    SFsvi(**SHORT, size=6, contexts=4),
    SFsvi(**SHORT, size=6, box=3.0, context_dropout=True, first_points="mixed"),
    Vcl(**SHORT),
    VclCoreset(**SHORT, size=6, coreset_epochs=2),
]


def mlp(outputs=2):
    return nn.Sequential(nn.Linear(2, 5), nn.ReLU(), nn.Linear(5, outputs))


def other(outputs=2):
    return nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Dropout(0.2), nn.Linear(5, outputs))


def setup_for(network, multi_head=False):
    data = dataclasses.replace(load_dataset("toy-plane", "unused"), multi_head=multi_head)
    return ContinualSetup(
        data, Architecture("tiny", "", lambda data: network(data.outputs)), 0, tasks=3
    )


def logits_under_weight_samples(posterior, inputs, count):
    noise = torch.randn(count, len(posterior.mean))
    w, b, v, c = posterior.split(posterior.mean + noise * posterior.log_variance.exp().sqrt())
    return (inputs @ w.mT + b[:, None]).relu() @ v.mT + c[:, None]


@pytest.mark.parametrize("predicting", [False, True])
@pytest.mark.parametrize("local", [False, True])
def test_logits_are_distributed_as_under_weight_samples(local, predicting):
    network, inputs, count = mlp(), torch.randn(3, 2), 3000
    posterior = MeanFieldMlp(network[::2], {}, 0) if local else MeanFieldNetwork(network, {}, 0)
    with torch.no_grad():
        posterior.log_variance.uniform_(-4, -1)
        expected = logits_under_weight_samples(posterior, inputs, 50_000)
        if predicting:
            logits = torch.cat(list(posterior.sampler(count)(inputs)), 1)
        else:
            logits = posterior.sample(inputs, count)
    assert ((logits.mean(0) - expected.mean(0)).abs() < 0.08 * expected.std(0)).all()
    torch.testing.assert_close(logits.std(0), expected.std(0), rtol=0.08, atol=0)


def test_prediction_is_the_log_of_the_mean_probability_within_the_head():
    logits = 3 * torch.randn(7, 5, 6)
    predicted = predict(lambda inputs: logits.split(2, 1), torch.zeros(5, 1), slice(2, 4))
    torch.testing.assert_close(predicted, logits[..., 2:4].softmax(-1).mean(0).log())


def test_only_plain_mlps_count_as_such():
    shared, frozen, hooked = nn.Linear(2, 2), mlp(), mlp()
    frozen[0].requires_grad_(False)
    hooked[1].register_forward_hook(lambda *given: given[2] * 2)
    tied = nn.Sequential(shared, nn.ReLU(), shared)
    for network in (other(), frozen, hooked, tied, nn.Sequential(mlp(), nn.ReLU())):
        assert mlp_layers(network, (2,)) is None
    assert mlp_layers(mlp(), (3, 2)) is None
    inner = mlp()
    assert mlp_layers(nn.Sequential(nn.Flatten(), inner), (1, 2)) == [inner[0], inner[2]]


def test_the_last_layer_is_the_last_to_run():
    class Backwards(nn.Module):
        def __init__(self):
            super().__init__()
            self.top, self.bottom = nn.Linear(2, 2), nn.Linear(2, 2)

        def forward(self, inputs):
            return self.top(self.bottom(inputs))

    assert last_layer(Backwards(), torch.ones(3, 2), "It") == "top"


@pytest.mark.parametrize("end", [nn.Tanh(), nn.ReLU(inplace=True)])
def test_logits_that_are_changed_after_the_last_layer_are_refused(end):
    with pytest.raises(Unsupported, match="ends in a trainable Linear"):
        last_layer(nn.Sequential(mlp(), end), torch.ones(3, 2), "It")


@pytest.mark.parametrize("multi_head", [False, True])
@pytest.mark.parametrize("network", [mlp, other])
@pytest.mark.parametrize("learner", LEARNERS)
def test_a_resumed_run_is_the_same_and_changes_no_state(learner, network, multi_head):
    run = setup_for(network, multi_head)
    stages = [(s, {k: v.clone() for k, v in s.items()}, rows) for s, rows in run.stages(learner)]
    for state, copy, _ in stages:
        torch.testing.assert_close(state, copy, rtol=0, atol=0)
    *_, (state, rows) = run.stages(learner, stages[0][1], 1)
    torch.testing.assert_close(state, stages[-1][0], rtol=0, atol=0)
    assert rows == stages[-1][2]
    predictor, inputs = run.predictor(learner, state, 3), torch.randn(4, 2)
    assert torch.equal(predictor(2, inputs), predictor(2, inputs))
    torch.testing.assert_close(predictor(2, inputs).exp().sum(1), torch.ones(4))


@pytest.mark.parametrize("learner", LEARNERS)
def test_a_cnn_is_learned(learner):
    def build():
        layers = nn.Conv2d(3, 2, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.1), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(2, 4))

    scenario = Scenario(build, 2, 2, True, "cross-entropy", (3, 4, 4), 0, torch.device("cpu"))
    labels = torch.arange(40) % 2
    examples = Examples(torch.rand(40, 3, 4, 4) + 2 * labels.view(-1, 1, 1, 1) - 1.5, labels)
    learner, state = dataclasses.replace(learner, epochs=30, lr=0.05, strength=1e-3), {}
    for task in (1, 2):
        state = learner.learn(state, task, examples, scenario)
    assert torch.equal(learner.predictor(state, 2, scenario)(2, examples.inputs).argmax(1), labels)


@pytest.mark.parametrize("learner", LEARNERS)
def test_divergence_is_reported_as_such(learner):
    with pytest.raises(Diverged):
        list(setup_for(mlp).stages(dataclasses.replace(learner, lr=1e30)))


@pytest.mark.parametrize("strength", [0, 1e5])
@pytest.mark.parametrize("learner", LEARNERS)
def test_extreme_strengths_give_a_result(learner, strength):
    *_, (_, rows) = setup_for(mlp, True).stages(dataclasses.replace(learner, strength=strength))
    assert [0 <= row["accuracy"] <= 100 for row in rows] == [True] * 3


@pytest.mark.parametrize("learner", LEARNERS)
def test_regression_is_refused(learner):
    run = ContinualSetup(load_dataset("toy-curve", "unused"), Architecture.named("mlp-2x100"), 0)
    with pytest.raises(Unsupported, match="classification"):
        next(run.stages(learner))


@pytest.mark.parametrize("kind", [SFsvi, VclCoreset])
@pytest.mark.parametrize("name", ["size", "samples", "prediction_samples", "prior_variance"])
def test_options_are_checked(kind, name):
    with pytest.raises(FsdError, match=name):
        kind(**{name: 0})
