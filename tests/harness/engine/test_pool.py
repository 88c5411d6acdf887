"""Failures that stay with their job."""

import os
import time
from concurrent.futures import BrokenExecutor
from contextlib import closing
from dataclasses import dataclass

import pytest

from fsdbench.harness.engine.executor import execute
from fsdbench.harness.engine.jobs import Job, Result
from fsdbench.harness.engine.pool import WorkerPool
from fsdbench.harness.engine.store import JobStore
from fsdbench.harness.engine.worker import Outcome

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends signals")


def test_a_crash_a_kill_and_a_hang_fail_alone(tmp_path):
    @dataclass(frozen=True, eq=False)
    class Faulty(Job):  # Local, so that workers get it by value.
        title: str = ""

        def run(self, *needed):
            with (tmp_path / "starts").open("a") as file:
                print(self.title, file=file)
            match self.title:
                case "killed":  # As the kernel does for want of memory.
                    os.kill(os.getpid(), 9)
                case "hangs":
                    time.sleep(600)
                case "greedy":
                    bytearray(2**60)
            return Result()

    jobs = [Faulty(title) for title in ("hangs", "killed", "greedy", "works")]
    outcomes = execute(jobs, JobStore(tmp_path), 2, timeout=4)
    assert [outcomes[job.key].status for job in jobs] == ["failed", "failed", "failed", "done"]
    for job, words in zip(jobs, ("--timeout of 4 s", "crashed", "MemoryError"), strict=False):
        assert words in outcomes[job.key].message
    assert sorted((tmp_path / "starts").read_text().split()) == sorted(job.title for job in jobs)


def test_a_worker_killed_while_idle_is_replaced_and_no_job_fails(tmp_path):
    @dataclass(frozen=True, eq=False)
    class ProcessId(Job):
        title: str = ""

        def run(self, *needed):
            return Result([{"id": os.getpid()}])

    store, ids = JobStore(tmp_path), set()
    with closing(WorkerPool(1, store, {}, None)) as pool:
        for job in map(ProcessId, "ab"):
            pool.start([job])
            assert pool.wait() == [(job.key, Outcome("done"))]
            ids.add(worker := store.read(job).rows[0]["id"])
            os.kill(worker, 9)
            with pytest.raises(BrokenExecutor):  # Waits until loky has noticed.
                pool._idle[0].submit(int).result()
    assert len(ids) == 2
