"""The search, on made-up accuracies whose peak is known."""

import dataclasses
import math

import pandas as pd
import pytest
from continual_setups import blob_setup

from fsdbench.estimators import FsdError, Unsupported
from fsdbench.harness.engine.jobs import Checkpoint, Result
from fsdbench.harness.experiments.continual.search import Budget, Point, Search, best_of
from fsdbench.harness.experiments.continual.setup import ConfiguredMethod
from fsdbench.harness.planning.selection import read_method
from fsdbench.reports.folder.schema import GROUP
from fsdbench.reports.sections.continual.tuning import tuning_scores


@pytest.fixture
def search(monkeypatch):
    def run(accuracy, spec="ewc", screening=10, checkpoint=None, authors=None):
        monkeypatch.setattr(Search, "_accuracy", lambda _, *trial: accuracy(*trial))
        budget = Budget(24, [0.01, 1, 100, 1e4], 0.1, 0.5, None, screening, long_trials=4)
        configured = ConfiguredMethod.of(method := read_method(spec), {}, {})
        theirs = authors and ConfiguredMethod.of(method, {}, authors)
        job = Search.of(blob_setup(), dataclasses.replace(configured, authors=theirs), budget)
        return job.resume(checkpoint or Checkpoint()).rows

    return run


def peak_at(strength, point):
    return 99 - math.log10(point.strength / strength) ** 2


@pytest.mark.parametrize("screening", [None, 10])
@pytest.mark.parametrize("spec", ["ewc", "si"])
@pytest.mark.parametrize("peak", [1e-3, 0.03, 1, 10, 3000, 1e5])
def test_the_peak_is_found_on_or_off_the_grid(search, spec, peak, screening):
    trials = search(lambda point, _: peak_at(peak, point), spec, screening)
    assert len(trials) == 24
    assert abs(math.log10(best_of(trials).point.strength / peak)) < 0.53
    assert not best_of(trials).at_edge


def test_screening_cannot_win_however_well_it_scores(search):
    def accuracy(point, screening):
        return peak_at(1, point) if screening else peak_at(10, point) - 20

    trials = search(accuracy)
    assert [trial["screening"] for trial in trials] == [True] * 8 + [False] * 16
    assert best_of(trials).point.strength == 10
    table = pd.DataFrame(trials).assign(seed=42, name="", **dict.fromkeys(GROUP, ""))
    assert tuning_scores(table)["strength"].item() == 10


def test_the_better_distance_and_temperature_win(search):
    def accuracy(point, _):
        return peak_at(2, point) + (point.distance == "kl") + (point.temperature == 2)

    assert best_of(search(accuracy)).point[1:3] == ("kl", 2)


def test_a_distance_whose_peak_lies_between_grid_points_still_wins(search):
    def accuracy(point, _):
        return peak_at(1000, point) if point.distance == "kl" else peak_at(1, point) - 0.5

    assert best_of(search(accuracy)).point[:3] == (1000, "kl", 1)


def test_accuracy_that_keeps_rising_ends_at_the_edge(search):
    tuned = best_of(search(lambda point, _: math.log10(point.strength), "si"))
    assert tuned.at_edge
    assert tuned.point.strength > 1e4


def test_diverged_trials_are_kept_and_never_chosen(search):
    trials = search(lambda point, _: None if point.strength > 100 else point.strength / 10)
    assert any(trial["diverged"] for trial in trials)
    assert best_of(trials).point.strength == 100
    with pytest.raises(FsdError, match="diverged at every strength"):
        search(lambda point, _: None)


def test_a_method_that_is_refused_altogether_is_a_skip(search):
    def refuse(point, _):
        raise Unsupported(f"no {point.distance}")

    with pytest.raises(Unsupported, match="no euclidean"):
        search(refuse)


def test_a_stopped_search_goes_on_from_its_last_trial(search):
    whole, calls = search(lambda point, _: peak_at(10, point)), []

    class Stopped(Checkpoint):
        def read(self):
            return Result(whole[:10])

    def accuracy(point, _):
        calls.append(point)
        return peak_at(10, point)

    assert search(accuracy, checkpoint=Stopped()) == whole
    assert len(calls) == 14


@pytest.mark.parametrize("spec", ["ewc", "si"])
@pytest.mark.parametrize("rate", [1e-4, 3e-4, 3e-3])
def test_rate_and_strength_are_found_together(search, spec, rate):
    def accuracy(point, _):
        return peak_at(10, point) - 4 * math.log10(point.lr / rate) ** 2

    best = best_of(search(accuracy, spec)).point
    assert best.strength == 10
    assert best.lr == pytest.approx(rate, rel=0.1)


@pytest.mark.parametrize(("gain", "epochs"), [(1, 10), (-1, 5)])
def test_a_method_keeps_the_schedule_that_suits_it(search, gain, epochs):
    trials = search(lambda point, _: peak_at(1, point) + gain * point.epochs)
    assert {trial["epochs"] for trial in trials} == {5, 10}
    assert best_of(trials).point.epochs == epochs


@pytest.mark.parametrize("gain", [5, -5])
def test_the_authors_settings_are_always_tried(search, gain):
    theirs = {"strength": 7.0, "lr": 0.2, "epochs": 3, "distance": "probability"}
    trials = search(lambda point, _: peak_at(1, point) + gain * point.authors, authors=theirs)
    assert len(trials) == 24
    assert Point(7, "probability", 1, 0.2, 3, True) in map(Point.of, trials)
    assert best_of(trials).point.authors == (gain > 0)


def test_what_the_user_has_set_is_not_searched(search):
    trials = search(lambda point, _: peak_at(1, point) + point.lr, "ewc[lr=0.05,epochs=4]")
    assert {(trial["lr"], trial["epochs"]) for trial in trials} == {(0.05, 4)}
