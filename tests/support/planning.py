"""Anchors and plans, as the command line would make them."""

from fsdbench.datasets import load_dataset
from fsdbench.harness.architectures import Architecture
from fsdbench.harness.planning.experiment import Request
from fsdbench.harness.runs.paper_outputs import subsets_of
from fsdbench.harness.runs.plans import Plan
from fsdbench.harness.training.anchors import Anchor


def anchor_on(dataset, training):
    data = load_dataset(dataset)
    return Anchor(data, training, 1, "cpu", Architecture.named(data.network))


def entries_of(experiments, profile, data, methods, seeds=(1,), **fields):
    request = Request(profile, data, Architecture.named(data.network), methods, seeds, **fields)
    return Plan.of(request, subsets_of(experiments)).entries
