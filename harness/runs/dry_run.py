"""What `--dry-run` prints: the jobs that a run would start, each with an estimate of its time."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from fsdbench.harness.engine.jobs import Job
from fsdbench.harness.engine.store import JobStore
from fsdbench.harness.runs.forecast import Forecast
from fsdbench.harness.runs.plans import Plan


def describe_jobs(plans: Sequence[Plan], store: JobStore, device: str) -> Iterator[str]:
    """`device` is the one that the estimates are for."""
    forecast, seen = Forecast(device), set()
    stored, times = 0, defaultdict(list)

    def missing(jobs: Iterable[Job]) -> Iterator[Job]:
        nonlocal stored
        for job in jobs:
            if job.key not in seen:
                seen.add(job.key)
                if store.has(job) or store.refusal(job) is not None:
                    stored += 1
                else:
                    yield from missing(job.needs())
                    yield job

    for plan in plans:
        heading = f"{plan.request.data.name}: {', '.join(plan.experiments)}"
        if jobs := list(missing(plan.jobs)):
            yield heading
        for job in jobs:
            times[heading].append(forecast.seconds(job))
            yield f"{_total(times[heading][-1:]):>10}  {job.title}"
    yield ""
    for heading, group in times.items():
        yield f"{_total(group):>10}  {len(group):>5,} jobs on {heading}"
    every = [seconds for group in times.values() for seconds in group]
    yield f"{len(every):,} jobs to run, {stored:,} already stored. Nothing was run or written."
    if known := [seconds for seconds in every if seconds is not None]:
        where = "one core of this machine" if device == "cpu" else device
        yield (
            f"About {_total(known)} in all on {where}; the longest job takes "
            f"{_total([max(known)])}. An estimate can be off by a factor of 3, or more on a GPU."
        )
    if None in every:
        yield f"Jobs that state no cost are not counted: {every.count(None):,}."


def _total(times: Sequence[float | None]) -> str:
    if None in times:
        return "unknown"
    if (seconds := sum(time or 0 for time in times)) < 100:
        return f"{math.ceil(seconds)} s"
    value, unit = (seconds / 60, "min") if seconds < 6000 else (seconds / 3600, "h")
    return f"{float(f'{value:.2g}'):,g} {unit}"
