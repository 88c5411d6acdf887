"""Networks that pack their sequences, and so make demands on a batch as a whole."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


def lengths_in(values: Tensor) -> Tensor:
    """An input's own numbers if it has one for each row; else its steps that are not all zero."""
    if values.ndim == 1:
        return values.long()
    return values.reshape(*values.shape[:2], -1).ne(0).any(2).sum(1)


def of_length(values: Tensor, length: int) -> Tensor:
    """An input like this one, for which `lengths_in` gives that length."""
    if values.ndim == 1:
        return torch.full_like(values, length)
    filled = torch.zeros_like(values)
    filled[:, :length] = 1
    return filled


@dataclass(frozen=True)
class Packing:
    """How to arrange any rows so that each has outputs of its own."""

    part: int
    """The position of the input that has the lengths."""
    sorts: bool
    """Whether the network wants the longest row first."""
    longest: int | None
    """The data's greatest length, if outputs are only as long as their batch's longest row."""

    def arrange(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
        """The batch to run, and where in its outputs the given rows are."""
        count, batch = len(inputs[0]), list(inputs)
        if self.longest is not None:
            extra = [values[:1] for values in batch]
            extra[self.part] = of_length(extra[self.part], self.longest)
            batch = [torch.cat(pair) for pair in zip(batch, extra, strict=True)]
        if not self.sorts:
            return batch, torch.arange(count, device=batch[0].device)
        order = lengths_in(batch[self.part]).argsort(descending=True, stable=True)
        return [values[order] for values in batch], order.argsort()[:count]
