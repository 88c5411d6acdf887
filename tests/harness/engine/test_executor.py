"""The order of jobs."""

from dataclasses import dataclass

from fsdbench.harness.engine.executor import _in_order
from fsdbench.harness.engine.jobs import Job, Result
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
        status = {"bad": "failed", "refused": "skipped"}.get(ended.name, "done")
        return [(ended.key, Outcome(status))]


def test_a_job_waits_for_its_needs_only_and_timings_come_last_and_singly():
    anchor, bad = Step("anchor"), Step("bad")
    pairs, orphan = Step("pairs", (anchor,)), Step("orphan", (bad,))
    timing = Timed("t1", (anchor,))
    jobs = [timing, Timed("t2"), Step("slow"), Step("scores", (pairs,)), pairs, anchor]
    jobs += [bad, orphan, Step("heir", (orphan,)), Step("sum", (timing,))]
    backend = Recorder()
    outcomes = dict(_in_order({job.key: job for job in jobs}, set(), {}, backend))
    together = [f"slow+{name}" for name in ("anchor", "pairs", "scores", "bad")]
    assert backend.moments == [*together, "slow", "t1", "sum", "t2"]
    failed = [job.name for job in jobs if outcomes[job.key].status == "failed"]
    assert failed == ["bad", "orphan", "heir"]


def test_urgent_jobs_end_before_any_other_starts():
    anchor = Step("anchor")
    urgent = [anchor, Timed("timing", (anchor,))]
    jobs, backend = {job.key: job for job in (Step("later"), *urgent)}, Recorder()
    list(_in_order(jobs, {job.key for job in urgent}, {}, backend))
    assert backend.moments == ["anchor", "timing", "later"]


def test_a_job_that_needs_one_skipped_earlier_is_skipped():
    heir = Step("heir", (refused := Step("refused"),))
    earlier = {refused.key: Outcome("skipped", "No.")}
    ((_, outcome),) = _in_order({heir.key: heir}, set(), earlier, Recorder())
    assert outcome == Outcome("skipped", "It needs refused: No.")


def test_a_skip_does_not_hide_a_failure_from_a_job_that_needs_both():
    needs = Step("refused"), Step("bad")
    both = Step("both", needs)
    outcomes = dict(_in_order({job.key: job for job in (*needs, both)}, set(), {}, Recorder()))
    assert outcomes[both.key].status == "failed"
