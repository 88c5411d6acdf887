"""The sample pool. Drawing costs more than evaluating, so a draw serves several calls."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch
from torch import Tensor

from fsdbench.estimators.basics.footprint import tensors_in
from fsdbench.estimators.core.interface import Context

POOL_LIMIT = 2**29
"""Bytes that a pool may hold, unless one draw alone has more."""

Draw = TypeVar("Draw")


@dataclass
class Pool(Generic[Draw]):
    """Calls take turns among `slots` draws, each of which is replaced after `reuse` turns.

    So neighbouring steps of an optimizer see different rows. A draw depends on its number alone,
    not on which calls came before. Draws that do not fit are made again at each turn.
    """

    slots: int
    reuse: int
    held: dict[int, tuple[int, Draw]] = field(default_factory=dict)
    capacity: int = 1

    def take(self, call: int, draw: Callable[[int], Draw]) -> Draw:
        """What serves the call of this number. `draw` makes the draw of a given number."""
        slot = call % self.slots
        number = call // (self.slots * self.reuse) * self.slots + slot
        if slot not in self.held or self.held[slot][0] != number:
            self.held.pop(slot, None)
            if len(self.held) >= self.capacity:
                del self.held[max(self.held)]  # So that the others stay until their next turn.
            # A draw made during evaluation may later serve a training step.
            with torch.inference_mode(False), torch.no_grad():
                self.held[slot] = number, draw(number)
            nbytes = sum(tensor.nbytes for tensor in tensors_in(self.held[slot]))
            self.capacity = max(1, POOL_LIMIT // nbytes)
        return self.held[slot][1]


def choose_rows(stored: int, samples: int, context: Context) -> Tensor:
    """`samples` random row numbers. No row comes again before every row has come."""
    rounds = [
        torch.randperm(stored, generator=context.generator, device=context.device)
        for _ in range(-(-samples // stored))
    ]
    return torch.cat(rounds)[:samples]
