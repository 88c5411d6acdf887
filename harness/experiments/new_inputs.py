"""A control for text and photographs: is the old data needed, or do the new task's inputs serve?"""

import dataclasses

from torch import nn

from fsdbench.estimators import Summary
from fsdbench.harness.planning.methods import Control, Method
from fsdbench.harness.training.anchors import Anchor


class NewInputs(Control):
    """Both real networks on task 2's inputs, as in "Learning without Forgetting"."""

    name = "new-inputs"


def sampling(method: Method, samples: int) -> Method:
    """The method with that many rows a call. The control has no such option of its own."""
    if method.control is NewInputs:
        return dataclasses.replace(method, options={"samples": samples})
    return method.with_samples(samples)


def runner_of(method: Method) -> Method:
    """The estimator that does its work."""
    if method.name != NewInputs.name:
        return method
    return Method.from_spec(f"exact[samples={method.options['samples']}]")


def summary_of(method: Method, anchor: Anchor, network: nn.Module, distance: str) -> Summary:
    examples = anchor.examples(2 if method.name == NewInputs.name else 1)
    return runner_of(method).fit(network, anchor.summarized(examples), distance, anchor.seed)
