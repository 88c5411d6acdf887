"""`--slurm`, with submitit's local executor, and with a stand-in for sbatch."""

import json
import os

import pytest
from plugins import write_plugin

from fsdbench.harness.engine import slurm


def install(scripts, folder, monkeypatch):
    for name, line in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{line}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


def test_the_same_tables_and_a_resubmission_runs_only_what_is_missing(
    run, tiny, tmp_path, monkeypatch
):
    monkeypatch.setattr(slurm, "CLUSTER", "local")
    tiny["fidelity"]["lrs"] = [1e-3]
    plugin = write_plugin(tmp_path / "p.py", summarize="1 / 0")
    arguments = ["fidelity", "--estimators", "ewc,first-rows", "--plugin", plugin]
    first = run(*arguments, "--slurm")
    assert first.status == 1
    assert "ZeroDivisionError" in first.err
    write_plugin(plugin)
    again = run(*arguments, "--slurm")
    assert (again.status, run(*arguments, out="here").status) == (0, 0)
    assert "1 jobs to run" in again.err
    assert len(list((tmp_path / "out/.cache/slurm").glob("*/*_result.pkl"))) == 4 + 1
    assert not list((tmp_path / "out/.cache/slurm").glob("*/jobs.pickle"))
    there, here = (tmp_path / out / "tables/fidelity.csv" for out in ("out", "here"))
    assert there.read_text() == here.read_text()
    (record,) = json.loads((tmp_path / "out/run.json").read_text())["runs"].values()
    assert record["hardware"]["device"] == "cpu, under Slurm"


@pytest.mark.skipif(os.name != "posix", reason="runs a shell script")
def test_the_options_reach_sbatch_and_its_refusal_reaches_the_user(run, tmp_path, monkeypatch):
    script = f'cp "$1" "{tmp_path}/script"; echo no room >&2; exit 1'
    install({"sbatch": script, "srun": ""}, tmp_path, monkeypatch)
    flags = [
        "--slurm",
        "--partition",
        "long",
        "--time",
        "45",
        "--memory",
        "3",
        "--device",
        "cuda",
        "--seeds",
        "1,2,3",
    ]
    done = run("fidelity", "--estimators", "ewc", *flags, jobs=2)
    assert done.status == 2
    assert "Slurm refused the jobs: no room" in done.err
    lines = (tmp_path / "script").read_text().splitlines()
    for option in ("partition=long", "time=45", "gpus-per-node=1", "mem=3GB", "array=0-2%2"):
        assert f"#SBATCH --{option}" in lines


@pytest.mark.skipif(os.name != "posix", reason="runs a shell script")
def test_every_experiment_is_planned_on_a_login_node_without_a_gpu(run, tmp_path, monkeypatch):
    install({"sbatch": "echo no room >&2; exit 1", "srun": ""}, tmp_path, monkeypatch)
    done = run("--estimators", "coreset", "--slurm", "--device", "cuda")
    assert "Slurm refused the jobs: no room" in done.err


@pytest.mark.skipif(os.name != "posix", reason="runs a shell script")
def test_a_job_that_vanishes_from_a_cluster_without_accounts_fails(run, tmp_path, monkeypatch):
    scripts = {"sbatch": "echo Submitted batch job 7", "sacct": "exit 1", "squeue": "", "srun": ""}
    install(scripts, tmp_path, monkeypatch)
    monkeypatch.setattr(slurm, "_QUEUE_SECONDS", 0)
    done = run("fidelity", "--estimators", "ewc", "--slurm")
    assert done.status == 1
    assert "Slurm's job 7 crashed" in done.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--partition", "long"], "no effect without --slurm"),
        (["--slurm", "--timeout", "5"], "Leave --timeout out"),
        (["--slurm", "--gpus", "1"], "without --device cuda"),
        (["--slurm", "--partition", "a\nrm -rf"], "cannot name a partition"),
        (["--timeout", "0"], "positive number of seconds"),
        (["--slurm"], "not on the PATH"),
    ],
)
def test_refusals(run, flags, message, monkeypatch):
    monkeypatch.setenv("PATH", "")
    done = run("fidelity", *flags)
    assert done.status == 2
    assert message in done.err
