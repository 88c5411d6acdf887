import folders
import numpy as np
import pandas as pd
import pytest
from digits import ROOT
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fsdbench.reports.sections.fidelity import SCORES, fidelity_scores, score
from fsdbench.reports.sections.minimization import front, minimization_scores


def frame(*pieces):
    return pd.DataFrame([piece.columns | row for piece in pieces for row in piece.rows])


@given(seed=st.integers(0, 1000), pairs=st.integers(30, 70), ties=st.booleans())
def test_scores_against_scipy(seed, pairs, ties):
    generator = np.random.default_rng(seed)
    true = generator.lognormal(0, 2, pairs)
    estimate = true * generator.lognormal(0.3, 1, pairs)
    if ties:
        true[:6], estimate[:8] = np.repeat(true[:3], 2), np.repeat(estimate[:4], 2)
    bands = np.array_split(np.argsort(true, kind="stable"), 6)
    expected = [
        stats.spearmanr(true, estimate).statistic,
        stats.kendalltau(true, estimate).statistic,
        np.mean([stats.spearmanr(true[band], estimate[band]).statistic for band in bands]),
        np.exp(np.median(np.abs(np.log(estimate) - np.log(true)))),
        np.exp(np.median(np.log(estimate) - np.log(true))),
    ]
    np.testing.assert_allclose(score(true[None], estimate[None])[0], expected, atol=1e-12)


@pytest.mark.parametrize("factor", [0, -1])
def test_estimates_that_are_not_positive_are_infinitely_far_off(factor):
    (row,) = fidelity_scores(frame(folders.fidelity("a", factor))).itertuples()
    assert row.factor == row.factor_low == np.inf
    assert np.isnan(row.spearman) if factor == 0 else row.spearman == -1


def test_seeds_are_scored_apart_then_averaged_and_variants_never():
    table = frame(
        folders.fidelity("a", 2, seed=1),
        folders.fidelity("a", 1 / 4, seed=2),
        folders.fidelity("a", 7, options="size=3"),
        folders.fidelity("a", 9, profile="standard"),
    )
    scores = fidelity_scores(table)
    assert list(scores["factor"]) == pytest.approx([3, 7, 9])
    assert scores["spearman"][0] == 1
    assert (scores["factor_low"][0], scores["factor_high"][0]) == pytest.approx((2, 4))


def test_intervals_resample_whole_runs():
    """Each run is off by a factor of its own, so its 20 pairs are worth one."""
    offsets = np.random.default_rng(0).lognormal(2, 0.5, 15)
    rows = [
        {"task": task, "lr": 1, "steps": n, "true_fsd": n, "estimate": n * offset}
        for task, offset in enumerate(offsets)
        for n in range(1, 21)
    ]
    scores = fidelity_scores(frame(folders.piece("fidelity", "a", rows))).iloc[0]
    # A 95% interval for the median of 15 runs reaches about the 4th and the 12th.
    ranked = np.sort(offsets)
    assert ranked[2] < scores["factor_low"] < ranked[5]
    assert ranked[9] < scores["factor_high"] < ranked[12]
    assert all(scores[f"{name}_low"] <= scores[f"{name}_high"] for name in SCORES)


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


def test_every_interval_holds_its_score_on_real_pairs():
    table = pd.read_csv(ROOT / "docs/results/tables/fidelity.csv", keep_default_na=False)
    row = fidelity_scores(table.query("label == 'ewc' and dataset == 'permuted-mnist'")).iloc[0]
    for name in SCORES:
        assert row[f"{name}_low"] < row[name] < row[f"{name}_high"]
