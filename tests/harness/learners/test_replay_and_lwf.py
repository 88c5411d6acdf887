"""Against the losses as their papers write them."""

import pytest
import torch
from continual_setups import blob_setup, final_accuracy, states
from problems import assert_same, moved
from torch.nn import functional

from fsdbench.harness.learners.bounds import Finetune
from fsdbench.harness.learners.lwf import Lwf
from fsdbench.harness.learners.replay import DarkExperience, Replay

SCHEDULE = {"epochs": 20, "lr": 0.02, "batch_size": 16}
pytestmark = pytest.mark.parametrize("multi_head", [True, False])


@pytest.mark.parametrize("alpha", [None, 0.7])
def test_the_penalty_is_the_loss_on_each_old_tasks_stored_examples(multi_head, alpha):
    options = SCHEDULE | {"size": 6, "replayed": 12}
    learner = Replay(**options) if alpha is None else DarkExperience(alpha=alpha, **options)
    scenario = (setup := blob_setup(multi_head)).scenario
    *after, _ = states(setup, learner)
    network, expected = moved(scenario.network(after[1])), 0
    for task, state in enumerate(after, 1):
        inputs, data = after[1][f"memory/{task}/inputs"], setup.training_set(task)
        labels = data.labels[torch.cdist(inputs, data.inputs).argmin(1)]
        assert labels.unique(return_counts=True)[1].tolist() == [3, 3]
        now, then = (n(inputs)[:, scenario.head(task)] for n in (network, scenario.network(state)))
        expected += functional.cross_entropy(now, labels)
        expected += (alpha or 0) * (now - then.detach()).square().mean()
    assert_same(learner.penalty(after[1], 3, network, scenario)(), expected, network)
    assert learner.datapoints(after[1]) == 12


def test_lwf_distills_the_old_classes_on_the_given_inputs(multi_head):
    scenario = (setup := blob_setup(multi_head)).scenario
    state, inputs = states(setup, learner := Lwf(**SCHEDULE))[1], setup.training_set(3).inputs
    network = moved(previous := scenario.network(state))
    expected = 0
    for part in (slice(0, 2), slice(2, 4)) if multi_head else (slice(0, 4),):
        p, q = ((n(inputs)[:, part] / 2).log_softmax(1) for n in (previous, network))
        expected += functional.kl_div(q, p.detach(), reduction="batchmean", log_target=True)
    assert_same(learner.penalty(state, 3, scenario)(inputs, network(inputs)), expected, network)
    assert {name.partition("/")[0] for name in state} <= {"network", "classes"}


def test_without_strength_they_only_fine_tune_and_with_it_replay_remembers(multi_head):
    setup = blob_setup(multi_head)
    plain = setup.scenario.network(states(setup, Finetune(**SCHEDULE))[-1]).state_dict()
    for kind in (Replay, DarkExperience, Lwf):
        state = states(setup, kind(strength=0, **SCHEDULE))[-1]
        torch.testing.assert_close(setup.scenario.network(state).state_dict(), plain)
    assert final_accuracy(setup, Replay(size=10, **SCHEDULE)) > 90
