"""BGLN's statistics: input moments and gate rates, for all the data or class by class.

The state, with K groups (classes, or 1) and d input values:

    share        (K,)               each group's share of the examples
    mean         (K, *input shape)
    covariance   (K, d, d)          or `variance` (K, d); both divide by N, not N − 1
    rate/<i>     (K, *shape)        how often each unit of activation call i is on
"""

from typing import Literal, TypeAlias

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import Unsupported
from fsdbench.estimators.basics.precision import double, wide
from fsdbench.estimators.core.interface import Context, State
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.statistics.screening import screened
from fsdbench.estimators.tracing.gating import record_gates

Spread: TypeAlias = Literal["covariance", "variance"]

MATRIX_LIMIT = 4 * 2**30
"""Bytes of float64 matrices that a fit may accumulate."""


def require_matrix_fits(entries: int, what: str, remedy: str) -> None:
    if 8 * entries > MATRIX_LIMIT:
        raise Unsupported(
            f"{what} would take {8 * entries:,} bytes to accumulate, "
            f"above the limit of {MATRIX_LIMIT:,}. {remedy}"
        )


def gather(
    anchor: nn.Module,
    data: Batches,
    context: Context,
    spread: Spread | None = None,
    classwise: bool = False,
    max_factor: float | None = None,
) -> State:
    """The statistics of the screened data. With no `spread`, only all the data's gate rates."""
    if spread is not None:
        if not (sample := data.sample()).is_floating_point():
            raise Unsupported(f"Gaussian inputs cannot stand for data of type {sample.dtype}.")
        _require_room(1, sample, spread)
        data = screened(data, anchor, context, by_class=classwise, max_factor=max_factor)
    groups: dict[int, _Sums] = {}
    for inputs, labels in data:
        members: dict[int, Tensor | slice] = {0: slice(None)}
        if classwise and labels is not None:
            members = {label: labels == label for label in labels.unique().tolist()}
        _require_room(len(groups.keys() | members.keys()), inputs, spread)
        masks = [gate.slope for gate in record_gates(anchor, inputs, relu_only=True)[1]]
        for label, rows in members.items():
            if label not in groups:
                groups[label] = _Sums(inputs[rows][0], masks, spread)
            groups[label].add(inputs[rows], [mask[rows] for mask in masks])
    each = [groups[label].statistics(data.count()) for label in sorted(groups)]
    dtype = wide(context.dtype)
    return {key: torch.stack([one[key].to(dtype) for one in each]) for key in each[0]}


def _require_room(groups: int, inputs: Tensor, spread: Spread | None) -> None:
    if spread == "covariance":
        d = inputs[0].numel()
        what = f"{groups} × {d} × {d} input covariances"
        require_matrix_fits(groups * d * d, what, "Use bgln-s-var, bgln-d-var or mixture.")


def gate_rates(state: State) -> list[Tensor]:
    return [state[f"rate/{i}"] for i in range(sum(key.startswith("rate/") for key in state))]


class _Sums:
    """One group's running sums, in float64.

    Inputs are measured from the group's first row. That avoids cancellation when the mean is
    large, and gives a constant input a variance of exactly zero.
    """

    def __init__(self, first: Tensor, masks: list[Tensor], spread: Spread | None) -> None:
        self._spread = spread
        self._origin = double(first)
        d = first.numel()
        self._count = 0
        self._linear = self._origin.new_zeros(d)
        self._square = self._origin.new_zeros((d, d) if spread == "covariance" else (d,))
        self._on = [self._origin.new_zeros(mask.shape[1:]) for mask in masks]

    def add(self, inputs: Tensor, masks: list[Tensor]) -> None:
        if [mask.shape[1:] for mask in masks] != [on.shape for on in self._on]:
            raise Unsupported("The network calls different activations for different inputs.")
        self._count += len(inputs)
        for on, mask in zip(self._on, masks, strict=True):
            # A sum casts all that it is given, so a large mask goes in pieces.
            for piece in mask.split(max(1, 2**22 // on.numel())):
                on += piece.to(on.device).sum(0, dtype=torch.float64)
        if self._spread is None:
            return
        x = (double(inputs) - self._origin).reshape(len(inputs), -1)
        self._linear += x.sum(0)
        if self._spread == "covariance":
            self._square.addmm_(x.T, x)
        else:
            self._square += x.square().sum(0)

    def statistics(self, total: int) -> State:
        state = {f"rate/{i}": on / self._count for i, on in enumerate(self._on)}
        state["share"] = self._origin.new_tensor(self._count / total)
        if self._spread is None:
            return state
        shift, second = self._linear / self._count, self._square / self._count
        state["mean"] = self._origin + shift.reshape(self._origin.shape)
        if self._spread == "covariance":
            state["covariance"] = second - shift.outer(shift)
        else:
            state["variance"] = (second - shift.square()).clamp_min(0)
        return state
