import os
import subprocess
import sys

import folders
import pytest
from digits import ROOT
from plugins import write_plugin
from problems import NAMES


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run fidelty", "Did you mean 'fidelity'"),
        ("run --profile standart", "Did you mean 'standard'"),
        ("run --dataset permuted_mnist", "Did you mean 'permuted-mnist'"),
        ("run --estimators ewc,kfca", "Did you mean 'kfac'"),
        ("run --estimators bgln-s[sampels=3]", "Did you mean 'samples'"),
        ("run --estimators bgln-s[samples=0]", "at least 1"),
        ("run --estimators ,", "empty"),
        ("run --estimator ewc", "--estimators"),
        ("run --distance KL", "Did you mean 'kl'"),
        ("run --seeds 1-3", "such as 20,21"),
        ("run --jobs 0", "--jobs"),
        ("run --device gpu", "cuda"),
        ("run --device cuda:99", "not available"),
        ("run --plugin absent.py", "no plugin file"),
        ("check ntkk", "Did you mean 'ntk'"),
        ("report nowhere", "no run.json"),
        ("repot", "report"),
    ],
)
def test_a_wrong_call_exits_2_with_help_and_writes_nothing(
    command, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    done = command(*arguments.split())
    assert (done.status, done.out) == (2, "")
    assert message in done.err
    assert list(tmp_path.iterdir()) == []


def test_list(command, tmp_path):
    done = command("list", "--plugin", write_plugin(tmp_path / "p.py"))
    assert done.status == 0
    for text in [*NAMES, "The first rows.", "rows=64", "minimization", "permuted-mnist-5k"]:
        assert text in done.out


def test_a_terminal_without_utf8(tmp_path):
    folders.write(tmp_path, folders.fidelity("größe", 0))
    code = "from fsdbench.harness.cli.app import main; main()"
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    out = subprocess.check_output([sys.executable, "-c", code, "report", tmp_path], env=ascii_only)
    assert rb"gr\xf6\xdfe" in out


def test_check_exits_1_for_a_broken_plugin(command, tmp_path):
    plugin = write_plugin(tmp_path / "p.py", estimate="value = value + 1")
    assert command("check", "ntk[size=5]").status == 0
    done = command("check", "first-rows", "ewc", "--plugin", plugin)
    assert done.status == 1
    for text in ("first-rows: FAILED", "failed: zero at the anchor", "ewc: ok"):
        assert text in done.out


def test_a_run_ends_with_the_leaderboard_and_the_page(command, tiny, tmp_path):
    plugin = write_plugin(tmp_path / "p.py", summarize="raise ValueError('[bold]oops')")
    chosen = ["--estimators", "ntk[size=9],first-rows", "--plugin", plugin]
    done = command(
        "run", "fidelity", "minimization", "cost", *chosen, "--out", tmp_path / "out", "--jobs", 1
    )
    assert done.status == 1
    assert "Leaderboard: permuted-mnist-5k, quick profile" in done.out
    assert "To measure FSD: ntk[size=9]" in done.out
    assert "ValueError: [bold]oops" in done.out
    assert done.out.endswith(f"{tmp_path / 'out/index.html'}\n")
    assert "jobs to run" in done.err
    figures = {path.name for path in (tmp_path / "out/figures").iterdir()}
    assert figures == {
        f"{n}.{k}"
        for n in ("figure-3a", "figure-3a-ratio", "figure-3b", "cost")
        for k in ("png", "pdf")
    }
    early, _, closing = done.out.partition("index.html\n")
    assert "Factor" in early
    assert "Gradient" not in early  # Cost is not waited for.
    assert command("report", tmp_path / "out").out == closing


def test_entry_points_are_found_and_a_broken_one_is_named(tmp_path):
    write_plugin(tmp_path / "sound_plugin.py")
    (info := tmp_path / "some_plugins-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: some-plugins\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[fsdbench.estimators]\na = absent\nb = sound_plugin\n")
    done = subprocess.run(
        [sys.executable, ROOT / "run_all.py", "cost", "--estimators", "first-rows", "--dry-run"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "cost of first-rows" in done.stdout
    assert "The plugin a (absent) failed to import" in done.stderr
