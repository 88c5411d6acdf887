"""The minimization score, and the front of trade-offs."""

import folders
import numpy as np
import pytest
from folders import frame
from hypothesis import given
from hypothesis import strategies as st

from fsdbench.reports import open_results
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


def test_the_overlay_is_the_geometric_mean_of_the_seeds_fronts(tmp_path):
    pieces = [
        folders.minimization("a", [(1, 95, 9), (10, 91, 2), (100, 86, 1)], seed=1),
        folders.minimization("a", [(1, 93, 16), (3, 88, 20), (10, 92, 8), (9, None, None)], seed=2),
        folders.minimization("missed", [(1, 89, 3)], seed=1),
        folders.minimization("missed", [(1, 95, 3)], seed=2),
    ]
    results = open_results(folders.write(tmp_path, *pieces))
    figure = results.figure("figure-3b-paper", estimators=["a", "missed"])
    reached, missed, _ = figure.axes[0].lines
    products = {-6: 8, -4: 8, -2: 16, 0: 16, 1: 16, 2: 72, 3: 144}
    assert dict(reached.get_xydata()) == pytest.approx({x: y**0.5 for x, y in products.items()})
    assert list(reached.get_xdata()[reached.get_markevery()]) == [0]
    assert max(missed.get_xdata()) == -1
    assert figure.legends[0].texts[1].get_text() == "missed, missed the target"


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 5)), min_size=1, max_size=12))
def test_the_front_holds_the_unbeaten_points(points):
    rows = frame(folders.minimization("a", [(1, a, float(fsd)) for a, fsd in points]))
    unbeaten = {
        p for p in points if not any(q != p and q[0] >= p[0] and q[1] <= p[1] for q in points)
    }
    assert list(map(tuple, front(rows)[["accuracy", "true_fsd"]].values)) == sorted(unbeaten)
