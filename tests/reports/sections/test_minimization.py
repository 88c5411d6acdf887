"""The minimization score, and the front of trade-offs."""

import folders
import numpy as np
import pytest
from folders import frame
from hypothesis import given
from hypothesis import strategies as st

from fsdbench.reports.sections.minimization import front, minimization_scores


def test_the_minimization_score_is_the_lowest_fsd_on_target():
    table = frame(
        folders.minimization("a", [(1, 95, 9), (10, 90, 2), (100, 89.9, 0.1)], seed=1),
        folders.minimization("a", [(1, 95, 9), (10, 91, 8), (100, None, None)], seed=2),
        folders.minimization("edge", [(1, 95, 9), (10, 91, 8)]),
        folders.minimization("missed", [(1, 95, 9)], seed=1),
        folders.minimization("missed", [(1, 80, 9)], seed=2),
    )
    scores = minimization_scores(table).set_index("label")
    found = scores.loc["a", ["true_fsd", "true_fsd_min", "true_fsd_max", "strength", "accuracy"]]
    assert list(found) == pytest.approx([4, 2, 8, 10, 90.5])
    assert list(scores["at_edge"]) == [False, True, False]
    assert list(scores["diverged_runs"]) == [1, 0, 0]
    assert np.isnan(scores["true_fsd"]["missed"])
    assert scores["seeds_reached"]["missed"] == 1


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 5)), min_size=1, max_size=12))
def test_the_front_holds_the_unbeaten_points(points):
    rows = frame(folders.minimization("a", [(1, a, float(fsd)) for a, fsd in points]))
    unbeaten = {
        p for p in points if not any(q != p and q[0] >= p[0] and q[1] <= p[1] for q in points)
    }
    assert list(map(tuple, front(rows)[["accuracy", "true_fsd"]].values)) == sorted(unbeaten)
