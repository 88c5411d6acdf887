"""Anchors and plans, as the command line would make them."""

from fsdbench.datasets import load_dataset
from fsdbench.harness.architectures import Architecture
from fsdbench.harness.options import RunOptions
from fsdbench.harness.planning.experiment import Request
from fsdbench.harness.runs.paper_outputs import subsets_of
from fsdbench.harness.runs.plans import Plan
from fsdbench.harness.training.anchors import Anchor


def anchor_on(dataset, training):
    data = load_dataset(dataset)
    return Anchor(data, training, 1, "cpu", Architecture.named(data.network))


def entries_of(experiments, profile, data, methods, seeds=(1,), named=()):
    """`named`: which of `estimators` and `seeds` count as the user's choice."""
    given = {"estimators": [method.label for method in methods], "seeds": seeds}
    options = RunOptions(out="no results", **{name: given[name] for name in named})
    architecture = Architecture.named(data.network)
    request = Request(profile, data, architecture, methods, seeds, options=options)
    return Plan.of(request, subsets_of(experiments)).entries
