import os
import signal
import subprocess
import sys

import pytest
from digits import ROOT, write_digits


@pytest.mark.skipif(os.name != "posix", reason="kills a process group")
def test_a_run_interrupted_and_then_killed_resumes_to_the_same_tables(
    command, tmp_path, monkeypatch
):
    monkeypatch.setattr("fsdbench.reports.build.draw", lambda *_: None)
    write_digits(tmp_path / "data", train=200)

    def arguments(out, jobs):
        return [
            *("fidelity", "--jobs", jobs),
            *("--estimators", "bgln-s-var[samples=50],weights", "--out", tmp_path / out),
            *("--dataset", "permuted-mnist", "--data-dir", tmp_path / "data"),
        ]

    def stopped(stop):
        """The workers share the pipe, so reading it to its end also waits for them to be gone."""
        with subprocess.Popen(
            [sys.executable, ROOT / "run_all.py", *arguments("killed", "2")],
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            # Started with a shell's `&`, the tests ignore Ctrl-C, and the run would inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            assert any(line.startswith("[5/") for line in process.stderr)
            stop(process.pid)
            return process.stderr.read(), process.wait()

    # A terminal sends Ctrl-C to the workers too.
    message, status = stopped(lambda pid: os.killpg(pid, signal.SIGINT))
    assert (status, "Traceback" in message) == (130, False)
    assert message.endswith("the same command goes on from here.\n")
    stopped(lambda pid: os.kill(pid, signal.SIGKILL))
    assert not (tmp_path / "killed/tables").exists()

    resumed, whole = (command("run", *arguments(out, 1)) for out in ("killed", "whole"))
    assert resumed.status == whole.status == 0
    assert 0 < resumed.err.count(": done") <= whole.err.count(": done") - 10
    tables = sorted((tmp_path / "whole/tables").iterdir())
    assert [table.stem for table in tables] == [
        "claims",
        "fidelity",
        "fidelity_scores",
        "leaderboard",
    ]
    for table in tables:
        assert (tmp_path / "killed/tables" / table.name).read_bytes() == table.read_bytes()
