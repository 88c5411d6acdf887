import folders
import numpy as np
import pandas as pd
import pytest
from digits import ROOT
from folders import fidelity, frame, study_of
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fsdbench.reports.folder.reading import read_rows
from fsdbench.reports.sections.fidelity import SCORES, fidelity_scores, score
from fsdbench.reports.sections.fidelity_figures import figure_3a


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


def test_fits_are_scored_apart_and_their_spread_is_in_the_interval():
    factors = np.random.default_rng(0).uniform(1.1, 2, 20)
    row = fidelity_scores(frame(folders.fitted("a", factors))).iloc[0]
    assert (row["factor"], row["fits"], row["pairs"]) == (pytest.approx(factors.mean()), 20, 12)
    expected = stats.bootstrap([factors], np.mean, method="percentile").confidence_interval
    assert (row["factor_low"], row["factor_high"]) == pytest.approx(expected, abs=0.02)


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


def test_every_interval_holds_its_score_on_real_pairs():
    table = pd.DataFrame(read_rows(ROOT / "docs/results", "fidelity"))
    row = fidelity_scores(table.query("label == 'ewc' and dataset == 'permuted-mnist'")).iloc[0]
    for name in SCORES:
        assert row[f"{name}_low"] < row[name] < row[f"{name}_high"]


def test_figure_3a_shows_the_tables_pairs_and_says_what_it_cannot(tmp_path):
    folders.write(tmp_path, fidelity("a", 2), fidelity("zero", 0))
    figure = figure_3a(study_of(tmp_path))
    first, second = figure.axes
    points = first.collections[0].get_offsets()
    assert list(points[:, 1] / points[:, 0]) == pytest.approx([2] * 12)
    assert (first.get_xscale(), first.get_yscale()) == ("log", "log")
    assert list(first.lines[0].get_xdata()) == list(first.lines[0].get_ydata())
    assert "12 not positive" in second.texts[0].get_text()
    assert figure.get_suptitle() == "digits, quick profile, euclidean distance, seed 1"
