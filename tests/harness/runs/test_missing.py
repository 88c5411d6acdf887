"""`--missing`: completing a result folder that came without its cache."""

import json
import re
import shutil

import pytest

from fsdbench.harness.experiments.continual.experiment import ContinualRun
from fsdbench.reports.folder.reading import read_rows


@pytest.fixture
def learn(command, tiny, tmp_path, monkeypatch):
    """Runs `continual` with an empty cache. Gives the titles of the jobs that it did."""
    tiny["continual"] |= {"tasks": 2}
    tiny["continual"]["options"] |= {"epochs": 1}
    tiny["continual"]["tuning"] |= {"trials": 2, "strengths": [0.01, 100]}
    monkeypatch.setattr("fsdbench.harness.runs.run.show_report", lambda *_: None)

    def call(methods, *flags, out="out", status=0):
        shutil.rmtree(tmp_path / out / ".cache", ignore_errors=True)
        where = "--dataset", "split-mnist-5k", "--out", tmp_path / out, "--jobs", 1
        done = command("run", "continual", "--estimators", methods, *where, *flags)
        assert done.status == status, done.err
        return sorted(re.findall(r"\] (.*): done", done.err.replace(" on split-mnist-5k", "")))

    return call


def files(folder):
    return {path.name: path.read_bytes() for path in (folder / "tables").iterdir()}


def test_the_missing_methods_and_seeds_complete_the_tables_of_a_whole_run(learn, tmp_path):
    learn("finetune")
    asked = "finetune,joint", "--seeds", "20,21"
    done = learn(*asked, "--missing")
    assert done == ["finetune, seed 21", "joint, seed 20", "joint, seed 21"]
    assert len(learn(*asked, "--missing", out="whole")) == 4
    assert files(tmp_path / "out") == files(tmp_path / "whole")

    record = (tmp_path / "out/run.json").read_bytes()
    assert learn(*asked, "--missing") == []
    assert (tmp_path / "out/run.json").read_bytes() == record
    assert files(tmp_path / "out") == files(tmp_path / "whole")


def test_other_options_are_another_piece(learn, tiny):
    learn("finetune")
    tiny["continual"]["options"] |= {"lr": 0.02}
    assert learn("finetune", "--missing") == ["finetune, seed 20"]


def test_a_piece_that_lost_a_row_is_run_again(learn, tmp_path):
    learn("finetune,joint")
    whole, matrix = files(tmp_path / "out"), tmp_path / "out/tables/continual_matrix.csv"
    matrix.write_text("".join(matrix.read_text().splitlines(keepends=True)[:-1]))
    assert learn("finetune,joint", "--missing") == ["joint, seed 20"]
    assert files(tmp_path / "out") == whole


def test_a_failed_piece_is_run_again_though_it_has_earlier_rows(learn, monkeypatch):
    learn("finetune")
    with monkeypatch.context() as patch:
        patch.setattr(ContinualRun, "resume", lambda *_: 1 / 0)
        learn("finetune", status=1)
    assert learn("finetune", "--missing") == ["finetune, seed 20"]


def test_a_search_is_repeated_only_for_a_missing_seed_and_its_trials_are_replaced(
    learn, tiny, tmp_path
):
    untuned = "si[xi=0.5]"
    assert len(learn(untuned)) == 2
    assert learn(untuned, "--missing") == []
    tiny["continual"]["tuning"] |= {"strengths": [0.5, 5]}
    done = learn(untuned, "--seeds", "20,21", "--missing")
    assert done == [f"{untuned}, seed 21", f"tuning of {untuned}"]
    assert [row["strength"] for row in read_rows(tmp_path / "out", "tuning")] == [0.5, 5]


def test_a_dry_run_lists_what_is_missing_and_a_damaged_folder_is_refused(run, tmp_path):
    run("fidelity", "--estimators", "weights")
    shutil.rmtree(tmp_path / "out/.cache")
    asked = "fidelity", "--estimators", "weights,ewc", "--dry-run"
    assert "weights" in run(*asked).out
    listed = run(*asked, "--missing")
    assert ("ewc" in listed.out, "weights" in listed.out) == (True, False)
    assert "whatever code or settings made them" in listed.err

    (tmp_path / "out/run.json").write_text(json.dumps({"format_version": 1}))
    refused = run(*asked, "--missing")
    assert (refused.status, "run.json is damaged" in refused.err) == (2, True)
