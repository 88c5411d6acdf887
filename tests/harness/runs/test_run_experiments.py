"""`run_experiments`, and the order in which a run shows its results."""

from dataclasses import dataclass

import numpy as np
import pytest
from digits import write_digits
from plugins import write_plugin

from fsdbench.estimators import Estimator, FsdError, create, load_plugin
from fsdbench.harness import run_experiments
from fsdbench.harness.planning.experiment import listed_experiments
from fsdbench.reports import build


@dataclass(frozen=True)
class Scaled(Estimator):
    scale: float = 1.0

    def summarize(self, anchor, data, context):
        return {str(number): inputs for number, (inputs, _) in enumerate(data)}

    def estimate(self, state, anchor, model, context):
        return self.scale * context.distance(anchor(state["0"]), model(state["0"]))


@pytest.fixture
def launch(tiny, tmp_path):
    write_digits(tmp_path / "data", train=300)
    usual = {"dataset": "permuted-mnist", "data_dir": str(tmp_path / "data"), "jobs": 1}
    return lambda *names, **flags: run_experiments(names, out=tmp_path / "out", **usual | flags)


def test_names_instances_and_unregistered_classes(launch):
    given = [Scaled, Scaled(3.0), "exact", create("coreset", size=300)]
    scores = launch("fidelity", estimators=given, seeds=range(2)).table("fidelity_scores")
    expected = {"Scaled": 1, "Scaled[scale=3.0]": 3, "exact": 1, "coreset[size=300]": 1}
    assert dict(zip(scores["label"], scores["factor"], strict=True)) == pytest.approx(
        expected, 1e-4
    )
    assert set(scores["seeds"]) == {2}


def test_the_flags_for_a_users_files(tiny, tmp_path, capsys):
    np.savez(tmp_path / "mine.npz", x=np.random.default_rng(0).random((60, 4)), y=np.arange(60) % 3)
    flags = {"data": tmp_path / "mine.npz", "mean": 0.5, "out": tmp_path / "out", "dry_run": True}
    assert run_experiments("fidelity", estimators="ewc", network="mlp-2x100", **flags) is None
    assert "fidelity of ewc" in capsys.readouterr().out
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"seed": 1}, "seeds"),
        ({"seeds": 3}, "not a count"),
        ({"jobs": 0}, "jobs=0"),
        ({"estimators": [len]}, "subclasses of Estimator"),
        ({"estimators": []}, "is empty"),
        ({"partition": "a"}, "without --slurm"),
    ],
)
def test_a_wrong_argument_is_named(launch, flags, message):
    with pytest.raises(FsdError, match=message):
        launch("fidelity", **flags)


def test_a_failure_warns_and_the_rest_is_returned(launch, tmp_path):
    load_plugin(write_plugin(tmp_path / "p.py", summarize="1 / 0"))
    with pytest.warns(UserWarning, match="1 of 2 measurements failed"):
        results = launch("fidelity", estimators=["first-rows", "ewc"])
    assert list(results.table("leaderboard")["label"]) == ["ewc"]
    assert "ZeroDivisionError" in results.notes[0]


def test_the_main_comparison_is_shown_before_the_rest_starts(launch, capsys):
    launch("cost", "fidelity", estimators="weights")
    out, err = capsys.readouterr()
    assert err.index("fidelity of weights") < err.index("experiments follow") < err.index("cost of")
    early, last = out.split("Leaderboard")[1:]
    assert "Gradient" not in early
    assert "bytes" in last


def test_only_fidelity_and_minimization_run_first():
    first = [name for name, kind in listed_experiments().items() if kind.runs_first]
    assert first == ["fidelity", "minimization"]


def test_a_run_with_nothing_to_do_shows_the_same_report_and_draws_only_what_is_gone(
    launch, tmp_path, capsys, monkeypatch
):
    flags = {"estimators": ["weights", "bgln-d"], "distance": "kl"}
    launch("fidelity", **flags)
    first = capsys.readouterr().out
    with monkeypatch.context() as patch:
        patch.setattr(build, "png_and_pdf", None)
        launch("fidelity", **flags)
    out, err = capsys.readouterr()
    assert out == first
    assert "\n0 jobs to run" in err
    assert "Skipped: bgln-d" in out
    (tmp_path / "out/figures/figure-3a.pdf").unlink()
    launch("fidelity", **flags)
    assert (tmp_path / "out/figures/figure-3a.pdf").exists()


def test_text_joins_a_quick_run_only_for_its_own_estimators(tmp_path, capsys):
    for name, has_text in (("coreset", False), ("ngram", True)):
        run_experiments("fidelity", estimators=name, out=tmp_path, dry_run=True)
        assert ("text-tiny" in capsys.readouterr().out) == has_text
