"""Comparing two networks' outputs position by position, without ever holding many in float64."""

import math

import torch
from torch import Tensor

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.basics.float64 import double
from fsdbench.estimators.basics.precision import widened
from fsdbench.estimators.core.drift import Drift
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.distances.averaged import chunk_rows
from fsdbench.estimators.inputs.picking import IGNORED


class Tally:
    def __init__(self, distance: Distance, per_position: bool) -> None:
        self._distance, self._per_position = distance, per_position
        self._sums: list[Tensor] = []
        self._counts: list[Tensor] = []
        self._values: list[Tensor] = []
        self._examples = self._agreeing = self._labelled = 0
        self._loss_change = 0.0

    def add(self, old: Tensor, new: Tensor, counted: Tensor | None, labels: Tensor | None) -> None:
        """Outputs of a few examples. `counted` may lack the outputs' later axes."""
        self._distance.require_alike(old, new)
        if old.ndim == 1 or (counted is not None and counted.ndim == old.ndim):
            old, new = old[..., None], new[..., None]
        shape, count = old.shape[:-1], len(old)
        if counted is None:
            counted = torch.ones(shape, dtype=torch.bool, device=old.device)
        counted = counted.reshape(*counted.shape, *[1] * (len(shape) - counted.ndim)).expand(shape)
        targets = self._targets(labels, old)
        old, new = old.flatten(0, -2), new.flatten(0, -2)
        values = [torch.zeros(0, dtype=torch.float64, device="cpu")]
        for places in counted.flatten().nonzero()[:, 0].split(chunk_rows(old)):
            z0, z1 = old.index_select(0, places), new.index_select(0, places)
            values.append(self._distance.at_positions(double(z0), double(z1)).cpu())
            self._agreeing += int((z0.argmax(1) == z1.argmax(1)).sum())
            if targets is not None:
                self._add_losses(z0, z1, targets[places])
        counted, found = counted.cpu().reshape(count, -1), torch.cat(values)
        sums = found.new_zeros(counted.shape).masked_scatter_(counted, found).sum(1)
        if not sums.sum().isfinite():
            raise FsdError(
                "The networks' outputs give no finite distance on rows "
                f"{self._examples} to {self._examples + count - 1} of the data."
            )
        self._sums.append(sums)
        self._counts.append(counted.sum(1))
        self._values.append(found if self._per_position else sums)
        self._examples += count

    def result(self) -> Drift:
        sums, counts = torch.cat(self._sums), torch.cat(self._counts)
        if not (positions := int(counts.sum())):
            raise FsdError("The mask leaves no position to count.")
        change = self._loss_change / self._labelled if self._labelled else None
        return Drift(
            sums,
            counts if self._per_position else torch.ones_like(counts),
            torch.cat(self._values),
            positions,
            self._agreeing / positions,
            None if change is None else math.exp(min(change, 700)),
        )

    def _targets(self, labels: Tensor | None, outputs: Tensor) -> Tensor | None:
        """A class for each position, if the labels are such and the outputs are logits."""
        if labels is None or self._distance.definition.activation != "softmax":
            return None
        if labels.is_floating_point() or labels.shape != outputs.shape[:-1]:
            return None
        labels = labels.flatten().long()
        valid = (labels == IGNORED) | ((labels >= 0) & (labels < outputs.shape[-1]))
        return labels if valid.all() else None

    def _add_losses(self, old: Tensor, new: Tensor, targets: Tensor) -> None:
        before, after = (
            torch.nn.functional.cross_entropy(widened(z), targets, reduction="none")
            for z in (old, new)
        )
        self._loss_change += float((after - before).sum())
        self._labelled += int((targets != IGNORED).sum())
