"""Task arithmetic and TIES on cases worked by hand, and the search for their λ."""

import pytest
import torch

from fsdbench.harness.training.task_vectors import summed, ties, ties_by_tensor, tried_scales

VECTORS = torch.tensor([[5.0, -4, 1, 0, 2], [3, 6, -1, 2, 0.5], [-9, 1, 0, 0.5, -7]]).unbind()


def test_task_arithmetic_adds_the_vectors():
    assert summed(VECTORS).tolist() == [-1, 3, 0, 2.5, -4.5]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [-9, 6, 0, 0, 0]),  # 5, 6 and −9 are kept, and −9 outweighs 5.
        ({"share": 0.4}, [-9, 6, 0, 0, -7]),  # The sum elects −9, though 5 and 3 are more.
        ({"share": 1}, [-9, 3.5, 0, 1.25, -7]),  # Zeros are not averaged, and 1 and −1 cancel.
    ],
)
def test_ties_trims_elects_and_averages(options, expected):
    assert ties(VECTORS, **options).tolist() == expected


@pytest.mark.parametrize("peak", [0.03, 0.43, 4.0])
def test_the_search_reaches_past_its_best_and_closes_in(peak):
    tried = tried_scales(lambda scale: -abs(scale - peak), [0.2, 0.6, 1.0], 4)
    best = max(tried, key=tried.get)
    assert min(tried) < best < max(tried)
    assert best == pytest.approx(peak, rel=0.03)


def test_a_score_that_rises_forever_ends_the_search_at_its_edge():
    tried = tried_scales(lambda scale: scale, [1.0, 2.0], 2)
    assert max(tried, key=tried.get) == max(tried) > 20


def test_by_tensor_a_large_change_in_one_does_not_crowd_out_the_others():
    vector = torch.tensor([9.0, 8, 7, 6, 5, 0.1, 0.4, 0.2, 0.3, 0])
    assert ties([vector]).nonzero().flatten().tolist() == [0, 1]
    assert ties_by_tensor([vector], [5, 5]).nonzero().flatten().tolist() == [0, 6]
