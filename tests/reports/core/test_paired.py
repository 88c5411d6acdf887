"""The paired test: against SciPy, by simulation, and on folders."""

import dataclasses

import folders
import numpy as np
import pytest
from folders import CURVE, fidelity, fitted, minimization, study_of
from scipy import stats

from fsdbench.estimators import FsdError
from fsdbench.reports.core.paired import LEVEL, paired_test, versus
from fsdbench.reports.core.section import Observed


def verdicts(folder, a, b):
    return versus([study_of(folder)], a, b).set_index("score")


def test_with_several_seeds_it_is_scipys_paired_t_test():
    a, b = np.random.default_rng(0).normal(0.9, 0.02, (2, 5, 3))
    found = paired_test("kendall", [*map(Observed, a)], [*map(Observed, b)])
    expected = stats.ttest_rel(a.mean(1), b.mean(1)).confidence_interval()
    assert (found["low"], found["high"]) == pytest.approx(expected)
    assert found["difference"] == pytest.approx(a.mean() - b.mean())


@pytest.mark.parametrize("spreads", [(1, 5), (5, 1)])
def test_with_one_seed_it_is_the_wider_of_welchs_and_students(spreads):
    generator = np.random.default_rng(0)
    a, b = (generator.normal(0, spread, n) for spread, n in zip(spreads, (4, 12), strict=True))
    found = paired_test("kendall", *([Observed(fits, np.zeros(9), 10)] for fits in (a, b)))
    both = [stats.ttest_ind(a, b, equal_var=same).confidence_interval() for same in (True, False)]
    assert (found["low"], found["high"]) == pytest.approx((np.min(both), np.max(both)))


def share_settled(seeds, fits, of_fit, of_run, worse=1.0, trials=1000):
    """A method's log error is a fit's luck plus a run's, on a scale that the anchor sets."""
    generator, runs, settled = np.random.default_rng(42), 10, 0
    resamples = generator.integers(runs, size=(50, runs))

    def observed(count, scale):
        errors = of_fit * generator.normal(size=(count, 1)) + of_run * generator.normal(size=runs)
        errors = np.abs(scale * errors)
        over_runs = np.exp(np.median(errors[:, resamples], -1)).mean(0)
        return Observed(np.exp(np.median(errors, -1)), over_runs, runs)

    for _ in range(trials):
        scales = generator.lognormal(0, 0.5, seeds)
        a, b = ([observed(n, k * s) for s in scales] for n, k in zip(fits, (worse, 1), strict=True))
        found = paired_test("factor", a, b)
        settled += found["low"] > 0 or found["high"] < 0
    return settled / trials


@pytest.mark.parametrize(
    ("seeds", "fits", "of_fit", "of_run"),
    [
        (1, (20, 20), 0.1, 0),
        (1, (3, 20), 0.1, 0),
        (1, (3, 3), 0.1, 0.02),
        (1, (1, 1), 0, 0.1),
        (3, (3, 20), 0.1, 0.02),
    ],
)
def test_equal_methods_are_called_different_no_more_often_than_claimed(seeds, fits, of_fit, of_run):
    share = share_settled(seeds, fits, of_fit, of_run)
    assert stats.binomtest(round(1000 * share), 1000, LEVEL, "greater").pvalue > 0.05


def test_three_times_the_error_is_found_with_one_seed():
    assert share_settled(1, (20, 20), 0.1, 0.02, worse=3, trials=100) > 0.9


def test_the_verdict_is_on_the_first_and_turns_with_the_order(tmp_path):
    folders.write(tmp_path, fitted("a", [1.1, 1.12, 1.14]), fitted("b", [2, 2.1, 2.2]))
    one, other = (verdicts(tmp_path, *pair).loc["factor"] for pair in ("ab", "ba"))
    assert (one["verdict"], other["verdict"]) == ("better", "worse")
    assert one["low"] < one["difference"] == pytest.approx(1.12 - 2.1)
    assert (one["low"], one["high"]) == pytest.approx((-other["high"], -other["low"]))
    folders.write(tmp_path, fitted("twin", [1.1, 1.12, 1.14]))
    assert set(verdicts(tmp_path, "a", "twin")["verdict"]) == {"not settled"}


def test_one_fit_of_one_seed_settles_nothing_but_several_seeds_do(tmp_path):
    def pieces(seed):
        worse = [(strength, accuracy, (9 + seed) * fsd) for strength, accuracy, fsd in CURVE]
        yield from (fidelity("a", 1.1, seed=seed), fidelity("b", 3 + seed / 10, seed=seed))
        yield from (minimization("a", CURVE, seed=seed), minimization("b", worse, seed=seed))

    for seeds, verdict in (([1], "not settled"), ([2, 3], "better")):
        folders.write(tmp_path, *(piece for seed in seeds for piece in pieces(seed)))
        found = verdicts(tmp_path, "a", "b")["verdict"]
        assert list(found[["factor", "penalty_fsd"]]) == [verdict] * 2


def test_rows_from_other_networks_are_named_and_never_paired(tmp_path):
    other = fitted("b", [2, 3], seed=2)
    rows = [row | {"true_fsd": 1.01 * row["true_fsd"]} for row in other.rows]
    folders.write(tmp_path, fitted("a", [1.1, 1.2], seed=2), dataclasses.replace(other, rows=rows))
    with pytest.raises(FsdError, match=r"other networks.*--estimators a --against b"):
        verdicts(tmp_path, "a", "b")
    assert any("on other networks" in note for note in folders.notes_of(tmp_path))
    folders.write(tmp_path, fitted("a", [1.1, 1.2]), fitted("b", [2, 3]))
    assert set(verdicts(tmp_path, "a", "b")["seeds"]) == {1}


def test_a_missing_rival_is_named_with_its_command(tmp_path):
    folders.write(tmp_path, fitted("a", [1.1]))
    with pytest.raises(FsdError, match=r"no results of b\[size=2\].*`fsdbench run fidelity"):
        verdicts(tmp_path, "a", "b[size=2]")


def test_a_method_is_not_tested_against_itself():
    with pytest.raises(FsdError, match="against itself"):
        versus([], "mine[a=1,b=2]", "mine[b=2,a=1]")


def test_the_rows_that_a_failed_run_left_give_no_verdict(tmp_path):
    folders.write(tmp_path, fitted("a", [1.1]), fitted("b", [2]))
    folders.write(tmp_path, folders.failed(fitted("a", [1.1]), "Broke."))
    with pytest.raises(FsdError, match="failed"):
        verdicts(tmp_path, "a", "b")
