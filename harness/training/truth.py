"""The true FSD from one anchor to many models."""

from torch import nn

from fsdbench.datasets import Examples
from fsdbench.estimators.core.heads import compact_outputs
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.networks.copies import frozen_copy
from fsdbench.harness.training.loop import outputs_of, rows_that_fit


class Truth:
    """`true_fsd` with the anchor's outputs computed once.

    Large outputs are compared a few rows at a time, and kept as the last layer's inputs.
    """

    def __init__(self, anchor: nn.Module, examples: Examples, distance: str) -> None:
        self._inputs, self._distance = examples.inputs, Distance(distance)
        self._rows, self._head = rows_that_fit(anchor, examples.inputs), None
        if self._rows >= len(self._inputs):
            self._kept = outputs_of(anchor, self._inputs).double()
        else:
            # The head must stay the anchor's, and the caller goes on to train this network.
            self._kept, self._head = compact_outputs(frozen_copy(anchor), self._inputs)

    def __call__(self, model: nn.Module) -> float:
        if self._rows >= len(self._inputs):
            return float(self._distance(self._kept, outputs_of(model, self._inputs).double()))
        total = 0.0
        for kept, inputs in zip(
            *(t.split(self._rows) for t in (self._kept, self._inputs)), strict=True
        ):
            old = kept if self._head is None else self._head(kept)
            total += len(kept) * float(self._distance(old, outputs_of(model, inputs)))
        return total / len(self._inputs)
