"""Equation 2: the penalty against the true FSD of each old task, and what is carried."""

import dataclasses
from functools import partial

import pytest
import torch
from continual_setups import blob_setup, final_accuracy, states
from problems import NAMES, assert_same, moved
from torch import nn

from fsdbench.estimators import Unsupported, bgln_s, create, fit
from fsdbench.estimators.core import weighted_sum
from fsdbench.estimators.distances import Distance
from fsdbench.harness.learners.bounds import Finetune, Joint
from fsdbench.harness.learners.penalized import Penalized

HEADS = pytest.mark.parametrize("multi_head", [True, False], ids=["multi-head", "single-head"])


def penalized(spec, **options):
    return Penalized(
        estimator=create(spec), **{"epochs": 3, "lr": 0.02, "batch_size": 16} | options
    )


def before_task_3(learner, multi_head):
    """The setup, the anchors of tasks 1 and 2, a network that has moved on, and its penalty."""
    setup = blob_setup(multi_head)
    first, second, _ = states(setup, learner)
    anchors = [setup.scenario.network(state) for state in (first, second)]
    network = moved(anchors[1])
    state = second | {f"task/2/anchor/{k}": v for k, v in anchors[1].state_dict().items()}
    return setup, anchors, network, learner.penalty(state, 3, network, setup.scenario)


def true_sum(setup, anchors, network, distance, rows=None):
    total = 0
    for task, anchor in enumerate(anchors, 1):
        inputs = setup.training_set(task).inputs if rows is None else rows[task - 1]
        head = slice(2 * task - 2, 2 * task) if setup.data.multi_head else slice(None)
        total = total + distance(anchor(inputs)[:, head].detach(), network(inputs)[:, head])
    return total


@HEADS
@pytest.mark.parametrize("anchors", ["each", "latest"])
@pytest.mark.parametrize(
    "distance",
    [Distance(), Distance("kl", 2.0), Distance("probability"), Distance("bernoulli-kl")],
    ids=lambda distance: distance.name,
)
def test_the_shared_pass_is_the_sum_of_the_true_fsds(multi_head, anchors, distance):
    # 21 rows a task in each of 32 slots: whole rounds through both 48 and 56 examples.
    options = {"distance": distance.name, "temperature": distance.temperature, "anchors": anchors}
    setup, old, network, penalty = before_task_3(
        penalized("exact[samples=42]", **options), multi_head
    )
    old = old if anchors == "each" else [old[1], old[1]]
    mean = sum(penalty() for _ in range(32)) / 32
    assert_same(mean, true_sum(setup, old, network, distance), network)


@HEADS
def test_gates_stay_with_their_rows_in_the_shared_pass(multi_head):
    setup, old, network, penalty = before_task_3(penalized("laftr[samples=42]"), multi_head)
    view, expected = setup.scenario.view, 0
    for task, anchor in enumerate(old, 1):
        expected += fit("laftr", view(anchor, task), setup.training_set(task))(view(network, task))
    assert_same(sum(penalty() for _ in range(32)) / 32, expected, network)


@pytest.mark.parametrize("spec", ["mixture", "bgln-s", "coreset[size=10]"])
def test_a_step_is_one_pass_of_the_same_size_at_every_task(spec):
    setup, learner = blob_setup(tasks=5), penalized(spec, epochs=1)
    learner = dataclasses.replace(learner, estimator=create(spec, samples=24), anchors="each")
    state = states(setup, learner)[-1]
    for task in (2, 3, 4, 5):
        network, seen = setup.scenario.network(state), []
        penalty = learner.penalty(state, task, network, setup.scenario)
        penalty()  # The first call checks the network.
        network.register_forward_pre_hook(lambda _, given, seen=seen: seen.append(len(given[0])))
        penalty()
        assert seen == [24]


def test_a_pool_is_drawn_anew_after_its_reuses(monkeypatch):
    monkeypatch.setattr(weighted_sum, "_MAX_SLOTS", 2)
    penalty = before_task_3(penalized("mixture[samples=8,reuse=3]"), True)[3]
    values = [penalty().item() for _ in range(8)]
    assert values[:2] == values[2:4] == values[4:6]
    assert len({*values}) == 4


@HEADS
@pytest.mark.parametrize("visits", [None, 1])
def test_visiting_one_task_a_step_has_the_sum_as_its_mean(multi_head, visits):
    setup, old, network, penalty = before_task_3(penalized("ewc", visits=visits), multi_head)
    view, expected = setup.scenario.view, 0
    for task, anchor in enumerate(old, 1):
        expected += fit("ewc", view(anchor, task), setup.training_set(task))(view(network, task))
    first, second = penalty(), penalty()
    assert_same((first + second) / 2, expected, network)
    assert torch.isclose(first, second) == (visits is None)


@pytest.mark.parametrize("spec", ["ewc", "bgln-d", "ntk", "bgln-s"])
def test_the_mean_is_the_sum_over_the_number_of_old_tasks(spec):
    setup, learner = blob_setup(tasks=4), penalized(spec, epochs=1)
    state = states(setup, learner)[-1]
    network = setup.scenario.network(state)
    total, mean = (
        dataclasses.replace(learner, reduction=reduction).penalty(state, 4, network, setup.scenario)
        for reduction in ("sum", "mean")
    )
    assert_same(mean(), total() / 3, network)


@HEADS
def test_ntk_compares_the_probabilities_of_the_linearized_network(multi_head):
    setup, old, network, penalty = before_task_3(
        penalized("ntk", distance="probability"), multi_head
    )
    expected = 0
    for task, anchor in enumerate(old, 1):
        inputs, head = setup.training_set(task).inputs, setup.scenario.head(task)
        origin = {name: p.detach() for name, p in anchor.named_parameters()}
        run = partial(torch.func.functional_call, anchor, args=inputs)
        z0, jacobian = run(origin), torch.func.jacrev(run)(origin)
        z1 = z0 + sum(
            jacobian[name].flatten(2) @ (p - origin[name]).flatten()
            for name, p in network.named_parameters()
        )
        expected += (z1[:, head].softmax(1) - z0[:, head].softmax(1)).square().sum(1).mean() / 2
    assert_same(penalty(), expected, network)


def test_bgln_s_compares_the_probabilities_on_its_draws(monkeypatch):
    pool = weighted_sum._SharedPool
    drawn, draw = [], pool._draw
    monkeypatch.setattr(weighted_sum, "_MAX_SLOTS", 1)
    monkeypatch.setattr(pool, "_draw", lambda *given: drawn.append(draw(*given)) or drawn[-1])
    _, _, network, penalty = before_task_3(penalized("bgln-s", distance="probability"), False)
    found = penalty()
    gaps = [probe.run(network).softmax(1) - probe.outputs.softmax(1) for probe in drawn[-2:]]
    assert_same(found, sum(gap.square().sum(1).mean() / 2 for gap in gaps), network)


def test_each_task_keeps_its_own_anchor():
    setup = blob_setup()
    *earlier, last = states(setup, penalized("coreset[size=6,samples=8]"))
    for task, state in enumerate(earlier, 1):
        assert torch.equal(last[f"task/{task}/anchor/0.weight"], state["network/0.weight"])
    assert not torch.equal(earlier[0]["network/0.weight"], earlier[1]["network/0.weight"])


@pytest.mark.parametrize(
    ("spec", "anchors", "networks", "values", "datapoints"),
    [
        ("coreset[size=6]", "each", 3, 3 * 6 * 5, 18),
        ("coreset[size=6]", "latest", 1, 3 * 6 * 5, 18),
        ("ewc", "each", 6, 0, 0),
        ("bgln-s-var", "each", 3, 3 * (1 + 16 + 5 + 5), 6),
        ("bgln-d-cw", "each", 3, 3 * 2 * (1 + 16 + 5 + 25), 12),
    ],
)
def test_what_is_carried_by_hand(spec, anchors, networks, values, datapoints):
    *_, (state, rows) = blob_setup().stages(penalized(spec, anchors=anchors, epochs=1))
    weights = 6 * 8 + 9 * 8 + 9 * 6
    assert rows[0]["datapoints"] == datapoints
    if spec.startswith("coreset"):
        assert state["task/1/summary/inputs"].shape == (6, 5)
    assert rows[0]["nbytes"] == 8 * (networks * weights + values)


@pytest.mark.parametrize("anchors", ["each", "latest"])
def test_a_mixtures_weights_follow_its_anchor(anchors):
    learner = penalized("mixture[max_factor=none]", distance="kl", anchors=anchors, epochs=3)
    first, second = states(blob_setup(tasks=2), learner)
    same = {name for name in first if "summary" in name and torch.equal(first[name], second[name])}
    assert "task/1/summary/components" in same
    assert ("task/1/summary/uncertainty/lines" in same) == (anchors == "each")


def test_a_summary_of_the_anchor_cannot_take_the_latest():
    with pytest.raises(Unsupported, match="ewc describes its anchor"):
        states(blob_setup(), penalized("ewc", anchors="latest"))


@HEADS
@pytest.mark.parametrize("name", NAMES)
def test_every_estimator_holds_the_old_outputs(name, multi_head):
    setup, moves = blob_setup(multi_head, tasks=2, width=16), []
    for strength in (0, 10):
        learner = penalized(name, strength=strength, epochs=10)
        anchor, network = map(setup.scenario.network, states(setup, learner))
        moves.append(true_sum(setup, [anchor], network, Distance()))
    assert moves[1] < moves[0] / 2


def test_the_bounds_enclose_a_penalty():
    setup, schedule = (
        blob_setup(multi_head=False, width=16),
        {"epochs": 60, "lr": 0.02, "batch_size": 16},
    )
    kept = final_accuracy(setup, penalized("mixture[max_factor=none]", distance="kl", **schedule))
    assert final_accuracy(setup, Finetune(**schedule)) < 60 < 85 < kept
    assert kept <= final_accuracy(setup, Joint(**schedule)) + 1
    assert final_accuracy(blob_setup(width=16), Joint(**schedule)) > 95


def test_each_covariance_is_factorized_once_and_a_resumed_run_ends_alike(monkeypatch):
    def learner():
        return Penalized(estimator=create("bgln-s", samples=8), epochs=1, keep_adam=True)

    calls, root, setup = [], bgln_s._root, blob_setup(tasks=4)
    monkeypatch.setattr(bgln_s, "_root", lambda matrix: calls.append(1) or root(matrix))
    whole = states(setup, learner())
    assert len(calls) == 4
    *_, (resumed, _) = setup.stages(learner(), whole[1], 2)
    torch.testing.assert_close(resumed, whole[-1], rtol=0, atol=0)


def test_one_adam_serves_all_tasks():
    setup, options = blob_setup(False), {"epochs": 2, "batch_size": 100, "decay": "none"}
    learner = Penalized(estimator=create("weights"), strength=0, keep_adam=True, **options)
    network = setup.scenario.build()
    optimizer = torch.optim.Adam(network.parameters(), learner.lr)
    for task in (1, 1, 2, 2, 3, 3):
        inputs, labels = setup.training_set(task)
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(inputs), labels).backward()
        optimizer.step()
    found = setup.scenario.network(states(setup, learner)[-1])
    torch.testing.assert_close(found.state_dict(), network.state_dict())
