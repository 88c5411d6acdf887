"""How long a job will take, roughly: the cost that it states, times a timed training step.

The factors in jobs, estimators and learners were fitted to the standard profile's runs on a CPU.
"""

import torch
from threadpoolctl import threadpool_limits

from fsdbench.datasets import TaskSequence
from fsdbench.estimators.basics.randomness import private_randomness
from fsdbench.estimators.networks.running import placement
from fsdbench.harness.architectures import Architecture
from fsdbench.harness.engine.costs import STEP_ROWS
from fsdbench.harness.engine.jobs import Job
from fsdbench.harness.engine.meters import best_seconds
from fsdbench.harness.training.loop import adam, rows_that_fit

_OVERHEAD = 1.5
"""Of gathering batches, checking and testing."""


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
        return _OVERHEAD * self._steps[key] * cost.rows / STEP_ROWS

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
            return best_seconds([step], 1, 6, self._device)[0] * STEP_ROWS / len(inputs)
