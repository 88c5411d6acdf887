"""What `--dry-run` prints: the jobs that a run would start, each with an estimate of its time."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from fsdbench.harness.engine.jobs import Job
from fsdbench.harness.engine.store import JobStore
from fsdbench.harness.planning.forecast import Forecast
from fsdbench.harness.runs.run import Request, plan


def describe_jobs(requests: Sequence[Request], store: JobStore, device: str) -> Iterator[str]:
    """`device` is the one that the estimates are for."""
    forecast, known = Forecast(device), set()
    stored, times = 0, defaultdict(list)

    def missing(jobs: Iterable[Job]) -> Iterator[Job]:
        nonlocal stored
        for job in jobs:
            if job.key not in known:
                known.add(job.key)
                if store.has(job):
                    stored += 1
                else:
                    yield from missing(job.needs())
                    yield job

    for request in requests:
        heading = f"{request.data.name}: {', '.join(request.experiments)}"
        if jobs := list(missing(entry.job for entry in plan(request)[0].values())):
            yield heading
        for job in jobs:
            times[heading].append(forecast.seconds(job))
            yield f"{_duration(times[heading][-1]):>10}  {job.title}"
    yield ""
    for heading, own in times.items():
        yield f"{_duration(sum(own)):>10}  {len(own):>5,} jobs on {heading}"
    every = [seconds for own in times.values() for seconds in own]
    yield f"{len(every):,} jobs to run, {stored:,} already stored. Nothing was run or written."
    if every:
        where = "one core of this machine" if device == "cpu" else device
        yield (
            f"About {_duration(sum(every))} in all on {where}; the longest job takes "
            f"{_duration(max(every))}. An estimate can be off by a factor of 3, or more on a GPU."
        )


def _duration(seconds: float) -> str:
    if math.isnan(seconds):
        return "unknown"
    if seconds < 100:
        return f"{math.ceil(seconds)} s"
    value, unit = (seconds / 60, "min") if seconds < 6000 else (seconds / 3600, "h")
    return f"{float(f'{value:.2g}'):,g} {unit}"
