"""The order of jobs, and failures that stay with their job."""

import os
import time
from dataclasses import dataclass

import pytest

from fsdbench.harness.engine.executor import _in_order, execute
from fsdbench.harness.engine.jobs import Job, Result
from fsdbench.harness.engine.store import JobStore
from fsdbench.harness.engine.worker import Outcome


@dataclass(frozen=True, eq=False)
class Step(Job):
    name: str
    after: tuple = ()

    @property
    def title(self):
        return self.name

    def needs(self):
        return self.after

    def run(self, *needed):
        return Result()


class Timed(Step):
    alone = True


class Recorder:
    """Two workers. The job called `slow` ends only when nothing else runs."""

    def __init__(self):
        self.running, self.moments = [], []

    def start(self, jobs):
        taken = jobs[: 1 if jobs and jobs[0].alone else 2 - len(self.running)]
        self.running += taken
        return taken

    def wait(self):
        self.moments.append("+".join(job.name for job in self.running))
        ended = min(self.running, key=lambda job: job.name == "slow")
        self.running.remove(ended)
        return [(ended.key, Outcome("failed" if ended.name == "bad" else "done"))]


def test_a_job_waits_for_its_needs_only_and_timings_come_last_and_singly():
    anchor, bad = Step("anchor"), Step("bad")
    pairs, orphan = Step("pairs", (anchor,)), Step("orphan", (bad,))
    timing = Timed("t1", (anchor,))
    jobs = [timing, Timed("t2"), Step("slow"), Step("scores", (pairs,)), pairs, anchor]
    jobs += [bad, orphan, Step("heir", (orphan,)), Step("sum", (timing,))]
    backend = Recorder()
    outcomes = dict(_in_order({job.key: job for job in jobs}, backend))
    together = [f"slow+{name}" for name in ("anchor", "pairs", "scores", "bad")]
    assert backend.moments == [*together, "slow", "t1", "sum", "t2"]
    failed = [job.name for job in jobs if outcomes[job.key].status == "failed"]
    assert failed == ["bad", "orphan", "heir"]


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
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

    jobs = [Faulty(title) for title in ("hangs", "killed", "greedy", "sound")]
    outcomes = execute(jobs, JobStore(tmp_path), 2, timeout=4)
    assert [outcomes[job.key].status for job in jobs] == ["failed", "failed", "failed", "done"]
    for job, words in zip(jobs, ("--timeout of 4 s", "crashed", "MemoryError"), strict=False):
        assert words in outcomes[job.key].message
    assert sorted((tmp_path / "starts").read_text().split()) == sorted(job.title for job in jobs)
