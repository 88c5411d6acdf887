"""A `Penalty` whose strengths adapt."""

import copy
import math

import pytest
import torch
from problems import assert_same, labelled, mlp, moved

from fsdbench.estimators import FsdError, Penalty, fit, true_fsd


def train(model, penalty, inputs, steps, optimizer=None):
    """The task pulls the outputs far away."""
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.005)
    for _ in range(steps):
        optimizer.zero_grad()
        ((model(inputs) - 3).square().mean() + penalty(model)).backward()
        optimizer.step()


@pytest.mark.parametrize("strength", [0.01, 100])
@pytest.mark.parametrize("target", [0.05, 1])
def test_the_true_fsd_ends_near_the_target_from_any_strength(target, strength):
    anchor, (inputs, _) = mlp(4, 6, 3), labelled()
    penalty = Penalty(target=target).add(
        fit("exact", anchor, inputs, samples=16, reuse=1), strength
    )
    train(model := copy.deepcopy(anchor), penalty, inputs, 500)
    assert true_fsd(anchor, model, inputs) == pytest.approx(target, rel=0.25)


def test_the_value_is_the_sum_under_the_strengths_and_they_keep_their_ratios():
    model, data = mlp(4, 6, 3), labelled()
    summaries = [fit("ewc", moved(model), data) for _ in range(3)]
    penalty = Penalty(summaries[0], target=1e-4).add(summaries[1], 0.25)
    for _ in range(5):
        first, second = penalty.strengths
        assert_same(
            penalty(model), first * summaries[0](model) + second * summaries[1](model), model
        )
    penalty.add(summaries[2], 2)
    assert penalty.strengths == pytest.approx([math.exp(0.25) * s for s in (1, 0.25, 2)])


@pytest.mark.filterwarnings("ignore::fsdbench.estimators.NotFiniteWarning")
def test_neither_evaluation_nor_an_overflow_changes_it():
    anchor = mlp(4, 6, 3)
    penalty, model = Penalty(fit("coreset", anchor, labelled()), target=1e-4), moved(anchor)
    with torch.no_grad():
        penalty(model)
    penalty(moved(anchor, math.nan))
    assert penalty.strengths == [1]


@pytest.mark.parametrize(("scale", "strength"), [(1e-3, 1e-6), (0, 1)])
def test_the_strength_is_bounded_and_waits_while_the_model_is_the_anchor(scale, strength):
    model = moved(anchor := mlp(4, 3), scale)
    penalty = Penalty(fit("weights", anchor, labelled()), target=1)
    for _ in range(300):
        penalty(model)
    assert penalty.strengths == pytest.approx([strength])


def test_accumulated_gradients_do_not_speed_it_up():
    anchor, (inputs, _), ends = mlp(4, 6, 3), labelled(), []
    for batches in (1, 8):
        model, penalty = copy.deepcopy(anchor), Penalty(fit("ewc", anchor, inputs), target=1e-4)
        optimizer = torch.optim.Adam(model.parameters(), 0.005, fused=True)
        for _ in range(30):
            optimizer.zero_grad()
            for _ in range(batches):
                (((model(inputs) - 3).square().mean() + penalty(model)) / batches).backward()
            optimizer.step()
        ends += penalty.strengths
    assert ends[0] > 3
    assert ends[1] == pytest.approx(ends[0], rel=0.1)


def test_a_resumed_run_ends_with_the_same_weights():
    anchor, (inputs, _) = mlp(4, 6, 3), labelled()
    whole, resumed = copy.deepcopy(anchor), copy.deepcopy(anchor)
    first, second = (Penalty(fit("mixture", anchor, inputs), target=0.1) for _ in range(2))
    train(whole, first, inputs, 40)
    train(resumed, second, inputs, 20, optimizer := torch.optim.Adam(resumed.parameters(), 0.005))
    (restored := Penalty()).load_state_dict(second.state_dict())
    train(resumed, restored, inputs, 20, optimizer)
    assert restored.strengths == first.strengths != [1]
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("saved", [None, 0.5])
def test_a_given_target_outlasts_a_restore(saved):
    (penalty := Penalty(target=0.1)).load_state_dict(Penalty(target=saved).state_dict())
    assert penalty.target == 0.1


@pytest.mark.parametrize("target", [0, -1, math.inf, "0.1"])
def test_a_wrong_target(target):
    with pytest.raises(FsdError, match="target must be"):
        Penalty(target=target)
