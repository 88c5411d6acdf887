"""What holds for every learner."""

import dataclasses
import gc
import weakref

import pytest
import torch
from continual_setups import blob_setup, final_accuracy, states
from torch import nn

from fsdbench.estimators import Unsupported, available
from fsdbench.harness.architectures import Architecture
from fsdbench.harness.experiments.continual.setup import ConfiguredMethod, ContinualSetup
from fsdbench.harness.learners import LEARNERS, interface
from fsdbench.harness.learners.interface import Diverged
from fsdbench.harness.planning.selection import read_method

SHORT = {"epochs": 2, "lr": 0.01, "batch_size": 32, "size": 6, "samples": 8}
NAMES = [*LEARNERS.available(), "mixture", "bgln-s", "ntk", "kfac"]


def learner(name, **changes):
    options = {"var-gp": {"inducing": 4}}.get(name, {})
    return ConfiguredMethod.of(read_method(name), SHORT, options).learner(**changes)


def assert_equal_states(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert torch.equal(found[name], tensor), name


@pytest.mark.parametrize("name", NAMES)
def test_the_state_is_all_that_is_carried_and_is_not_changed(name):
    whole = list(blob_setup().stages(learner(name)))
    copied = {key: tensor.clone() for key, tensor in whole[0][0].items()}
    torch.manual_seed(99)
    resumed = list(blob_setup().stages(learner(name), copied, learned=1))
    assert_equal_states(resumed[-1][0], whole[-1][0])
    assert [rows for _, rows in resumed] == [rows for _, rows in whole[1:]]
    assert_equal_states(copied, whole[0][0])
    assert_equal_states(copied, states(blob_setup(), learner(name))[0])


@pytest.mark.parametrize("name", NAMES)
def test_a_tasks_data_is_gone_when_the_next_begins(name, monkeypatch):
    handed, training_set = [], ContinualSetup.training_set

    def watched(self, task):
        if any(earlier() is not None for earlier in handed):
            gc.collect()
        assert [earlier() for earlier in handed] == [None] * (task - 1)
        examples = training_set(self, task)
        handed.append(weakref.ref(examples.inputs))
        return examples

    monkeypatch.setattr(ContinualSetup, "training_set", watched)
    *_, (state, rows) = blob_setup().stages(learner(name))
    assert rows[0]["nbytes"] == sum(tensor.untyped_storage().nbytes() for tensor in state.values())


@pytest.mark.parametrize("name", NAMES)
def test_divergence_is_noticed(name):
    with pytest.raises(Diverged):
        states(blob_setup(), learner(name, lr=1e200))


@pytest.mark.parametrize("name", ["finetune", "si", "online-ewc", "fromp", "frcl", "s-fsvi", "ntk"])
def test_running_statistics_stay_those_of_task_1(name):
    def build(data):
        layers = nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, data.outputs)
        return nn.Sequential(*layers).double()

    setup = dataclasses.replace(blob_setup(), architecture=Architecture("normalized", "", build))
    first, *_, last = states(setup, learner(name))
    key = next(key for key in first if key.endswith("running_mean"))
    assert first[key].abs().min() > 0
    assert torch.equal(last[key], first[key])


def test_joint_takes_the_steps_of_all_tasks(monkeypatch):
    steps, descend = [], interface.descend
    monkeypatch.setattr(
        interface, "descend", lambda *a, **k: steps.append(a[3]) or descend(*a, **k)
    )
    for name in ("finetune", "joint"):
        states(blob_setup(), learner(name, least_steps=20))
    assert steps == [20, 20, 20, 60]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("multi_head", [True, False])
@pytest.mark.parametrize("name", [*LEARNERS.available(), *available()])
def test_on_a_gpu(name, multi_head):
    setup, method = blob_setup(multi_head, tasks=2, width=16), learner(name, epochs=30, lr=0.02)
    try:
        expected = final_accuracy(setup, method)
    except Unsupported as refusal:
        pytest.skip(str(refusal))
    on_gpu = dataclasses.replace(setup, device="cuda")
    whole = states(on_gpu, method)
    copied = {key: tensor.cpu().cuda() for key, tensor in whole[0].items()}
    assert_equal_states(next(on_gpu.stages(method, copied, learned=1))[0], whole[1])
    assert final_accuracy(on_gpu, method) == pytest.approx(expected, abs=20)
