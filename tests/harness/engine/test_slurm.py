"""`--slurm`, with submitit's local executor, and with a stand-in for sbatch."""

import json
import os
import pickle
import signal
from unittest.mock import Mock

import pytest
import submitit
from plugins import write_plugin
from submitit.core.job_environment import SignalHandler
from submitit.core.utils import DelayedSubmission, UncompletedJobError

from fsdbench.harness.engine import slurm
from fsdbench.harness.engine.store import JobStore
from fsdbench.harness.engine.worker import plugin_sources


def install(scripts, folder, monkeypatch):
    for name, line in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{line}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


def test_the_same_tables_and_a_resubmission_runs_only_what_is_missing(
    run, tiny, tmp_path, monkeypatch
):
    monkeypatch.setattr(slurm, "CLUSTER", "local")
    monkeypatch.setattr(slurm, "_POLL_SECONDS", 0.1)
    tiny["fidelity"]["lrs"] = [1e-3]
    plugin = write_plugin(tmp_path / "p.py", summarize="1 / 0")
    arguments = ["fidelity", "--estimators", "first-rows", "--plugin", plugin]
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


@pytest.mark.skipif(os.name != "posix", reason="runs a shell script")
def test_a_limited_cluster_is_asked_in_a_clean_environment(run, tmp_path, monkeypatch):
    scripts = {
        "sbatch": f"""env > {tmp_path}/sbatch-saw; grep -h array= "$1" >> {tmp_path}/arrays
            grep -q 'array=0-[2-9]' "$1" && echo QOSMaxSubmitJobPerUserLimit >&2 && exit 1
            echo Submitted batch job 7""",
        "squeue": f'(env; echo "$@") > {tmp_path}/squeue-saw',
        "sacct": "exit 1",
        "srun": "",
    }
    install(scripts, tmp_path, monkeypatch)
    monkeypatch.setattr(slurm, "_QUEUE_SECONDS", 0)
    monkeypatch.setattr(slurm, "_POLL_SECONDS", 0)
    for name in ("SLURM_MEM_PER_CPU", "SLURM_CONF", "SBATCH_ACCOUNT", "SQUEUE_PARTITION"):
        monkeypatch.setenv(name, "mine")
    done = run("fidelity", "--estimators", "ewc", "--seeds", "1,2,3,4", "--slurm")
    assert "crashed" in done.err
    sizes = [line.split("-")[-1][0] for line in (tmp_path / "arrays").read_text().splitlines()]
    assert sizes == ["3", "1", "1"]
    sbatch, squeue = ((tmp_path / f"{name}-saw").read_text() for name in ("sbatch", "squeue"))
    assert {"SLURM_CONF=mine", "SBATCH_ACCOUNT=mine"} <= set(sbatch.split())
    assert "SLURM_MEM_PER_CPU" not in sbatch
    assert "--all" in squeue.split()
    assert "SQUEUE_" not in squeue
    assert os.environ["SLURM_MEM_PER_CPU"] == "mine"


class Signalled:
    def __reduce__(self):
        return signal.raise_signal, (submitit.JobEnvironment._usr_sig(),)


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize(("minutes", "error"), [(120, SystemExit), (0, UncompletedJobError)])
def test_a_preemption_or_a_time_limit_is_left_to_submitit(minutes, error, tmp_path):
    (delayed := DelayedSubmission(print)).set_timeout(minutes, 0)
    handler = SignalHandler(cluster := Mock(global_rank=0), None, delayed)
    (tmp_path / "jobs").write_bytes(pickle.dumps(Signalled()))
    number = submitit.JobEnvironment._usr_sig()
    before = signal.signal(number, handler.checkpoint_and_try_requeue)
    try:
        with pytest.raises(error):
            slurm._run_element(
                tmp_path / "jobs", JobStore(tmp_path), plugin_sources(()), "cpu", "key"
            )
    finally:
        signal.signal(number, before)
    assert cluster._requeue.called == (error is SystemExit)
