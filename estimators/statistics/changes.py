"""Small changes of an anchor, which stand in for the models that it will be compared with."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypeAlias

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.precision import widened
from fsdbench.estimators.core.interface import Context
from fsdbench.estimators.networks.copies import freeze, frozen_copy
from fsdbench.estimators.networks.running import forward

Changes: TypeAlias = tuple[tuple[Literal["step", "noise", "shrink"], float], ...]
"""Each one's kind, and how far a parameter moves, as a share of its tensor's root mean square."""

_GRADIENT_ROWS, _MAX_TRIAL_ROWS, _TRIALS = 8, 64, 2


@dataclass(frozen=True)
class SmallChanges:
    """One copy of the anchor serves for all in turn.

    A `step` is like Adam's first, and pushes the outputs of a few rows in some direction. `noise`
    is like rounding, and `shrink` like pruning. Noise alone would flatter EWC, which is exact for
    it on average.
    """

    anchor: nn.Module
    inputs: Tensor
    """The first few give the gradients."""
    context: Context
    changes: Changes
    view: Callable[[nn.Module], nn.Module] = lambda network: network
    trial_rows: int | None = None
    """If set, a change's size is how far the outputs move, as a share of how far examples' outputs
    lie apart. Trials on so many rows find the step for that, which differs a hundredfold between
    networks."""

    def __iter__(self) -> Iterator[nn.Module]:
        model, count = frozen_copy(self.anchor), len(self.changes)
        steps_per_size = dict.fromkeys((kind for kind, _ in self.changes), 0.05)
        for number, (kind, size) in enumerate(self.changes):
            context = replace(self.context, stream="changes", draw=number)
            if kind == "step":
                rows = self.inputs[number % len(self.inputs) :: count][:_GRADIENT_ROWS]
                self._move(model, "shrink", 0, context)
                self._backward(model, rows, context)
            if self.trial_rows is not None:
                for _ in range(_TRIALS):
                    self._move(model, kind, size * steps_per_size[kind], context)
                    if (moved := self._relative_change(model)) is not None:
                        steps_per_size[kind] *= min(max(size / moved, 0.03), 10)
                size = min(1, size * steps_per_size[kind])
            self._move(model, kind, size, context)
            yield freeze(model)

    @torch.enable_grad()
    def _backward(self, model: nn.Module, rows: Tensor, context: Context) -> None:
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
        outputs = forward(self.view(model), rows)
        if outputs.requires_grad:
            (outputs * context.normal(*outputs.shape[1:])).sum().backward()

    @torch.no_grad()
    def _move(self, model: nn.Module, kind: str, share: float, context: Context) -> None:
        """From the anchor. Each call for one change has the same noise."""
        context = replace(context, stream="noise")
        for origin, parameter in zip(self.anchor.parameters(), model.parameters(), strict=True):
            if not origin.is_floating_point():
                continue
            size = share * (float(widened(origin).square().mean().sqrt()) or 0.1)
            if kind == "shrink":
                change = -origin.clamp(-size, size)
            elif parameter.grad is None:
                change = size * context.normal(*origin.shape)
            else:
                change = size * parameter.grad.to_dense().sign().nan_to_num(0)
            parameter.copy_(origin + change)

    @torch.no_grad()
    def _relative_change(self, model: nn.Module) -> float | None:
        """None where the examples' outputs are all alike."""
        rows, old = self._trial
        spread = float(self.context.distance(old, old.mean(0).expand_as(old)))
        moved = float(self.context.distance(old, forward(self.view(model), rows)))
        if not 0 < spread < math.inf:
            return None
        return math.sqrt(max(moved / spread, 1e-12)) if moved < math.inf else math.inf

    @cached_property
    def _trial(self) -> tuple[Tensor, Tensor]:
        rows = self.inputs[: max(2, min(_MAX_TRIAL_ROWS, self.trial_rows or 0))]
        return rows, forward(self.view(self.anchor), rows)
