from dataclasses import dataclass

from fsdbench.harness.executor import _waves
from fsdbench.harness.jobs import Job, Result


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


def test_needs_come_first_and_timings_come_last_and_singly():
    anchor = Step("anchor")
    pairs = Step("pairs", (anchor,))
    jobs = [Timed("t1", (anchor,)), Timed("t2"), Step("estimates", (pairs,)), pairs, anchor]
    waves = [[job.name for job in wave] for wave in _waves({job.key: job for job in jobs})]
    assert waves == [["anchor"], ["pairs"], ["estimates"], ["t2"], ["t1"]]
