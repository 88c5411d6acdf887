"""Tiny task sequences in float64, for the learners."""

from dataclasses import dataclass

import torch
from problems import mlp

from fsdbench.datasets import Examples, TaskSequence
from fsdbench.harness.architectures import Architecture
from fsdbench.harness.experiments.continual.setup import ContinualSetup


@dataclass(frozen=True, eq=False)
class Blobs(TaskSequence):
    """Two classes a task, around centres of their own. Task t has 40 + 8t examples."""

    def examples(self, task, split):
        centres = torch.randn(2, self.features, generator=torch.Generator().manual_seed(task))
        generator = torch.Generator().manual_seed(100 * task + (split == "test"))
        labels = torch.arange(40 + 8 * task) % 2
        noise = torch.randn(len(labels), self.features, generator=generator)
        first = 0 if self.multi_head else 2 * (task - 1)
        return Examples((centres[labels] + 0.3 * noise).double(), labels + first)


def blob_setup(multi_head=True, tasks=3, width=8, **fields):
    classes = 2 if multi_head else 2 * tasks
    data = Blobs("blobs", "tiny", "", 5, classes, tasks=tasks, multi_head=multi_head)
    network = Architecture("tiny", "", lambda data: mlp(data.features, width, width, data.outputs))
    return ContinualSetup(data, network, seed=3, **fields)


def states(setup, learner):
    return [state for state, _ in setup.stages(learner)]


def final_accuracy(setup, learner):
    *_, (_, rows) = setup.stages(learner)
    return sum(row["accuracy"] for row in rows) / len(rows)
