"""Which draw serves which call, and how many are held."""

import pytest
import torch

from fsdbench.estimators.core import sampled


def serve(calls, slots, reuse):
    """The number of the draw that each call got, and of each draw that was made."""
    made, drawn = [], sampled.Pool(slots, reuse)

    def draw(number):
        made.append(number)
        return torch.tensor(number)

    return [int(drawn.take(call, draw)) for call in calls], made


def test_calls_take_turns_and_each_draw_is_made_once():
    assert serve(range(8), 2, 3) == ([0, 1, 0, 1, 0, 1, 2, 3], [0, 1, 2, 3])


def test_the_order_of_calls_changes_no_draw():
    assert serve([7, 0, 6, 3], 2, 3)[0] == [3, 0, 2, 1]


@pytest.mark.parametrize(
    ("limit", "again"), [(1, [0, 1, 2, 3]), (16, [1, 2, 3]), (24, [2, 3]), (32, [])]
)
def test_draws_beyond_the_limit_are_made_again(monkeypatch, limit, again):
    monkeypatch.setattr(sampled, "POOL_LIMIT", limit)
    assert serve(range(8), 4, 2) == ([0, 1, 2, 3] * 2, [0, 1, 2, 3, *again])
