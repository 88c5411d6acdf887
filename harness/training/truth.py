"""The true FSD from one anchor to many models."""

import torch
from torch import Tensor, nn

from fsdbench.datasets import Examples
from fsdbench.datasets.tasks import IGNORED
from fsdbench.estimators.core.heads import compact_outputs
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.networks.copies import frozen_copy
from fsdbench.estimators.networks.running import chunk_rows
from fsdbench.harness.training.loop import outputs_of, rows_that_fit


class Truth:
    """`true_fsd` with the anchor's outputs computed once.

    Large outputs are compared a few rows at a time, and kept as the last layer's inputs.
    """

    def __init__(self, anchor: nn.Module, examples: Examples, distance: str) -> None:
        self._inputs, self._distance = examples.inputs, Distance(distance)
        labels = examples.labels
        has_gaps = labels.ndim > 1 and not labels.is_floating_point() and (labels == IGNORED).any()
        self._ignored = (labels == IGNORED)[..., None] if has_gaps else None
        self._rows, self._head = rows_that_fit(anchor, examples.inputs), None
        if self._rows >= len(self._inputs):
            self._kept = self._counted(outputs_of(anchor, self._inputs)).double()
        else:
            # The head must stay the anchor's, and the caller goes on to train this network.
            self._kept, self._head = compact_outputs(frozen_copy(anchor), self._inputs)

    def __call__(self, model: nn.Module) -> float:
        if self._rows >= len(self._inputs):
            return float(
                self._distance(self._kept, self._counted(outputs_of(model, self._inputs)).double())
            )
        return self.with_error(model)[0]

    def with_error(self, model: nn.Module) -> tuple[float, float]:
        """Also the standard error, as if the examples were drawn anew."""
        if self._rows >= len(self._inputs):
            outputs = self._counted(outputs_of(model, self._inputs)).double()
            mean = float(self._distance(self._kept, outputs))
            each = self._distance.per_example(self._kept, outputs)
        else:
            starts = range(0, len(self._inputs), self._rows)
            each = torch.cat([self._each(model, slice(at, at + self._rows)) for at in starts])
            mean = float(each.mean())
        return mean, float(each.std()) / len(each) ** 0.5

    def _each(self, model: nn.Module, rows: slice) -> Tensor:
        old = self._kept[rows] if self._head is None else self._head(self._kept[rows])
        old, new = (self._counted(z, rows) for z in (old, outputs_of(model, self._inputs[rows])))
        step = max(1, chunk_rows(new) // new[0, ..., 0].numel())
        pairs = zip(old.split(step), new.split(step), strict=True)
        return torch.cat([self._distance.per_example(*pair) for pair in pairs])

    def _counted(self, outputs: Tensor, rows: slice = slice(None)) -> Tensor:
        """0 at the positions without a label, as for `fit`."""
        return outputs if self._ignored is None else outputs.masked_fill(self._ignored[rows], 0)
