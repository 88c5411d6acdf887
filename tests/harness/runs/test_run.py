"""The job store and the result folder, through `fsdbench run`."""

import json
import shutil

import folders
import pandas as pd
import pytest
from digits import write_digits
from disks import files_in, size_limit
from plugins import write_plugin

from fsdbench.estimators import FsdError
from fsdbench.harness.runs.results import claim


@pytest.fixture
def table(tmp_path):
    return lambda name="fidelity", out="out": pd.read_csv(tmp_path / out / f"tables/{name}.csv")


@pytest.fixture
def statuses(tmp_path):
    def read():
        pieces = json.loads((tmp_path / "out/run.json").read_text())["pieces"]
        return {piece["label"]: (piece["status"], piece["message"]) for piece in pieces}

    return read


def test_numbers_depend_on_neither_order_nor_processes_nor_company(run, tmp_path):
    plugin = [
        "--plugin",
        write_plugin(tmp_path / "p.py", estimate="value = value * torch.rand(())"),
    ]
    both = ["fidelity", "minimization", *plugin]
    done = run(*both, "--estimators", "bgln-s,first-rows", "--seeds", "1,2", out="a", jobs=2)
    assert done.status == 0
    for name, seed in [("first-rows", 2), ("bgln-s", 2), ("bgln-s", 1), ("first-rows", 1)]:
        assert run(*both, "--estimators", name, "--seeds", seed, out="b").status == 0
    for name in ("tables/fidelity.csv", "tables/minimization.csv"):
        assert (tmp_path / "a" / name).read_text() == (tmp_path / "b" / name).read_text()


def test_trained_networks_are_shared_and_finished_jobs_are_not_run_again(run):
    assert "5 jobs to run" in run("fidelity", "--estimators", "ewc").err
    assert "1 jobs to run" in run("fidelity", "--estimators", "ewc,ntk").err
    assert "0 jobs to run" in run("fidelity", "--estimators", "ntk,ewc").err


def test_changed_settings_or_data_are_run_again(run, tiny, tmp_path):
    run("fidelity", "--estimators", "ewc")
    tiny["fidelity"]["steps"] = [1, 2]
    assert "4 jobs to run" in run("fidelity", "--estimators", "ewc").err
    write_digits(tmp_path / "data", train=299)
    assert "5 jobs to run" in run("fidelity", "--estimators", "ewc").err


def test_an_edited_plugin_runs_again_alone(run, table, tmp_path):
    arguments = ["fidelity", "--estimators", "ewc,first-rows", "--plugin", tmp_path / "p.py"]
    write_plugin(tmp_path / "p.py", estimate="value = 1 * value")
    run(*arguments)
    before = table()
    write_plugin(tmp_path / "p.py", estimate="value = 2 * value")
    assert "1 jobs to run" in run(*arguments).err
    assert list(table()["estimate"] / before["estimate"]) == pytest.approx([1] * 4 + [2] * 4)


def test_so_does_a_plugin_whose_neighbour_was_edited(run, tmp_path):
    plugin = write_plugin(tmp_path / "p.py", preamble="from plugin_neighbour import SCALE")
    for scale, jobs in ((1, 5), (1, 0), (2, 1)):
        (tmp_path / "plugin_neighbour.py").write_text(f"SCALE = {scale}")
        done = run("fidelity", "--estimators", "first-rows", "--plugin", plugin)
        assert f"{jobs} jobs to run" in done.err


def test_a_damaged_stored_result_is_made_again(run, table, tmp_path):
    run("fidelity", "--estimators", "ewc")
    before = table()
    for path in (tmp_path / "out/.cache").glob("*.safetensors"):
        path.write_bytes(path.read_bytes()[:-3])
    assert "5 jobs to run" in run("fidelity", "--estimators", "ewc").err
    assert table().equals(before)


def test_a_folder_grows_without_its_cache_and_keeps_variants_apart(run, table, tmp_path):
    run("fidelity", "--estimators", "ewc,coreset")
    before = table()
    shutil.rmtree(tmp_path / "out/.cache")
    run("fidelity", "--estimators", "coreset,coreset[size=5]")
    run("fidelity", "--estimators", "ewc", "--distance", "kl")
    after = table()
    assert len(after) == 4 * (1 + 2 + 2 + 1)  # A coreset has two fits.
    kept = after[after["headline"] & (after["distance"] == "euclidean")]
    assert kept.reset_index(drop=True).equals(before)
    assert set(after["options"][~after["headline"]]) == {"reuse=16,samples=none,size=5"}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"summarize": "raise KeyError('oops')"}, "KeyError: 'oops'"),
        ({"estimate": "raise SystemExit(0)"}, "SystemExit"),
        ({"estimate": "value = value * float('nan')"}, "The estimate is nan"),
        ({"estimate": "os._exit(3)"}, "crashed"),
    ],
)
def test_a_failure_costs_the_others_nothing_and_is_never_stored(
    run, table, statuses, tmp_path, fault, message
):
    plugin = write_plugin(tmp_path / "p.py", **fault)
    arguments = ["fidelity", "--estimators", "first-rows,ewc", "--plugin", plugin]
    jobs = 2 if message == "crashed" else 1
    done = run(*arguments, jobs=jobs)
    assert done.status == 1
    assert message in done.err
    assert list(table()["estimator"]) == ["ewc"] * 4
    assert statuses()["first-rows"][0] == "failed"
    again = run(*arguments, jobs=jobs)
    assert again.status == 1
    assert "1 jobs to run" in again.err


@pytest.mark.parametrize("fault", ["1 / 0", "raise MemoryError", "raise torch.OutOfMemoryError"])
def test_a_failed_rerun_keeps_earlier_rows_and_a_repair_clears_it(
    run, table, statuses, tmp_path, fault
):
    arguments = ["fidelity", "--estimators", "first-rows", "--plugin", tmp_path / "p.py"]
    tables = []
    for code, status in (("", "done"), (fault, "failed"), ("1 / 1", "done")):
        write_plugin(tmp_path / "p.py", summarize=code)
        assert run(*arguments).status == (status == "failed")
        assert (statuses()["first-rows"][0], len(table())) == (status, 4)
        tables.append(table())
    assert tables[1].equals(tables[0])


def test_a_failed_anchor_fails_what_needs_it(run, statuses, monkeypatch):
    monkeypatch.setattr("fsdbench.harness.training.anchors.train", lambda *_, **__: 1 / 0)
    assert run("fidelity", "--estimators", "ewc").status == 1
    assert "needs the anchor of seed 20: ZeroDivisionError" in statuses()["ewc"][1]


def test_unsupported_is_a_skip_with_its_reason(run, statuses):
    assert run("fidelity", "--estimators", "bgln-d,ewc", "--distance", "kl").status == 0
    assert statuses()["bgln-d"][0] == "skipped"
    assert "Euclidean" in statuses()["bgln-d"][1]


def test_a_plugin_that_fails_to_import_is_named_and_breaks_nothing_else(run, table, tmp_path):
    (tmp_path / "bad.py").write_text("def (")
    done = run("fidelity", "--estimators", "ewc", "--plugin", tmp_path / "bad.py")
    assert (done.status, len(table())) == (1, 4)
    assert "bad.py failed to import: SyntaxError" in done.err


def test_somebody_elses_folder_is_left_alone(run, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/index.html").write_text("mine")
    done = run()
    assert (done.status, (tmp_path / "out/index.html").read_text()) == (2, "mine")
    assert "not a result folder" in done.err


def test_a_folder_takes_one_run_at_a_time(run, tmp_path):
    with claim(tmp_path / "out"):
        done = run()
    assert done.status == 2
    assert "Another run" in done.err


def test_a_damaged_table_stops_the_run_before_any_work(run, tmp_path):
    run("fidelity", "--estimators", "ewc")
    path = tmp_path / "out/tables/fidelity.csv"
    path.write_text(path.read_text()[:-4])
    done = run("fidelity", "--estimators", "ntk")
    assert done.status == 2
    assert "cut short" in done.err
    assert "jobs to run" not in done.err


@pytest.mark.parametrize("kept", [0, 300])
def test_the_advice_on_a_damaged_run_json_works(run, command, tmp_path, kept):
    commands = [("fidelity", "--estimators", name) for name in ("ewc", "ntk")]
    for arguments in commands:
        run(*arguments)
    out = tmp_path / "out"
    before = files_in(out)
    (out / "run.json").write_bytes(before["run.json"][:kept])
    for done in (run(*commands[0]), command("report", out)):
        assert done.status == 2
        assert "rename or delete it, and repeat the `fsdbench run` commands" in done.err
    (out / "run.json").unlink()
    assert "repeat the `fsdbench run` commands" in command("report", out).err
    assert "0 jobs to run" in run(*commands[0]).err
    assert "does not have the rows that run.json lists for ntk" in str(folders.notes_of(out))
    assert "0 jobs to run" in run(*commands[1]).err
    assert files_in(out) == before


def test_a_full_disk_leaves_the_tables_and_run_json_in_step(tmp_path):
    before = files_in(folders.write(tmp_path, folders.cost("a", 9)))
    with pytest.raises(FsdError, match=r"run\.json: File too large"), size_limit(3000):
        folders.write(tmp_path, folders.cost("a", 7), notes=["long" * 1000])
    assert files_in(tmp_path) == before


def test_a_users_own_cache_folder_loses_nothing(tmp_path):
    (cache := tmp_path / ".cache").mkdir()
    for name in (".gitignore", ".download.partial", f".{'a' * 32}.partial", "lock"):
        (cache / name).write_text("mine")
    with pytest.raises(FsdError, match=r"has \.cache/lock"), claim(tmp_path):
        pass
    (cache / "lock").rename(cache / "moved")
    with claim(tmp_path):
        kept = {name for name, content in files_in(cache).items() if content == b"mine"}
    assert kept == {".gitignore", ".download.partial", "moved"}


@pytest.mark.parametrize("content", ["[project]\nname = 'mine'\n", '{"mine": 1}'])
@pytest.mark.parametrize("name", ["file", "file/below"])
def test_tune_and_baseline_refuse_a_users_file_before_any_work(command, tmp_path, content, name):
    (tmp_path / "file").write_text(content)
    path, out = tmp_path / name, tmp_path / "out"
    where = ["--dataset", "split-mnist-5k", "--out", out]
    for arguments in (["tune", *where, "--tuned", path], ["baseline", path, "--accept"]):
        done = command(*arguments, "--estimators", "si")
        assert (done.status, done.out) == (2, "")
        assert str(path) in done.err
    assert files_in(tmp_path) == {"file": content.encode()}
