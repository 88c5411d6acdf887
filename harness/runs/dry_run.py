"""What `--dry-run` prints: the jobs that a run would start, each with an estimate of its time.

An estimate is the cost that the job states, times a timed training step. The factors in jobs,
estimators and learners were fitted to the standard profile's runs on a CPU.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
from threadpoolctl import threadpool_limits

from fsdbench.datasets import TaskSequence
from fsdbench.estimators.basics.randomness import private_randomness
from fsdbench.estimators.networks.running import placement
from fsdbench.harness.architectures import Architecture
from fsdbench.harness.engine.jobs import STEP_ROWS, Job
from fsdbench.harness.engine.meters import best_seconds, work_clock
from fsdbench.harness.engine.store import JobStore
from fsdbench.harness.runs.plans import Plan
from fsdbench.harness.training.loop import adam, rows_that_fit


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


class Forecast:
    def __init__(self, device: str) -> None:
        self._device = device
        self._steps: dict[tuple[str, str], float] = {}

    def seconds(self, job: Job) -> float | None:
        """On one core, or on the GPU. None for a job that states no cost."""
        if (cost := job.cost()) is None:
            return None
        key = cost.data.name, cost.architecture.name
        if key not in self._steps:
            self._steps[key] = self._step_seconds(cost.data, cost.architecture)
        return cost.overhead * self._steps[key] * cost.rows / STEP_ROWS

    def _step_seconds(self, data: TaskSequence, architecture: Architecture) -> float:
        network, first = architecture.new(data, 0).to(self._device), data.examples(1, "train")
        inputs = first.inputs[torch.arange(STEP_ROWS) % len(first.inputs)].to(self._device)
        if inputs.is_floating_point():
            inputs = inputs.to(placement(network)[0])
        inputs = inputs[: max(2, rows_that_fit(network, inputs))]
        optimizer = adam(network.parameters(), 0)

        def step() -> None:
            optimizer.zero_grad()
            network(inputs).sum().backward()
            optimizer.step()

        with threadpool_limits(1), private_randomness(0, inputs.device):
            (seconds,) = best_seconds([step], 1, 6, self._device, work_clock)
        return seconds * STEP_ROWS / len(inputs)
