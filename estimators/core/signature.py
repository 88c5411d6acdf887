"""Telling apart networks that have the same weights and yet compute different functions.

Weights say nothing of code, of an adapter's switch or of packed quantized weights. So a summary
also knows its anchor's outputs on a few made-up inputs. They are made up so that it need not hold
any example.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.distinct import MIN_EXAMPLES, FirstCopies
from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.basics.precision import full_precision
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.inputs.selection import Part, join, split
from fsdbench.estimators.networks.checks import MASKED, differ, thinned
from fsdbench.estimators.networks.running import checked_forward, evaluating, placement

_ROWS, _FIRST_ROWS, _VALUES = 4, 2, 64
# Up to this many columns get a range each. Ids need one more than measurements do.
_MAX_REAL_COLUMNS, _MAX_WHOLE_COLUMNS = 64, 4096
_LEAST_EXAMPLES = 3 * MIN_EXAMPLES


@dataclass(frozen=True)
class Span:
    """The usual range of one input, for each column or for all."""

    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...] = (0.0,)
    high: tuple[float, ...] = (1.0,)

    @classmethod
    def of(cls, values: Tensor) -> "Span":
        """From different examples: about the first and last deciles of each column, or of all.

        Each end is the mean of ten values, with nine or more beyond them. Too few examples give
        the default range.
        """
        span = cls(tuple(values.shape[1:]), str(values.dtype).removeprefix("torch."))
        limit = _MAX_REAL_COLUMNS if values.is_floating_point() else _MAX_WHOLE_COLUMNS
        if values.is_complex():
            return span
        lows = highs = table = values.reshape(len(values), -1)
        is_wide = table.shape[1] > limit
        if len(table) < _LEAST_EXAMPLES:
            columns = 1 if is_wide else table.shape[1]
            return replace(span, low=span.low * columns, high=span.high * columns)
        if is_wide:
            # A column of codes may be an index, which the other columns' range would overshoot.
            if ((table == table.long()).all(0) & (table != 0).any(0)).any():
                return span
            rows = table[:, :: table.shape[1] // 2**8 + 1].cpu().double().sort(1).values
            lows, highs = (
                rows[:, rows.shape[1] // 10, None],
                rows[:, -1 - rows.shape[1] // 10, None],
            )
        first = max(len(table) // 10, MIN_EXAMPLES - 1)
        low, high = (
            ends.cpu()
            .double()
            .sort(dim=0, descending=descending)
            .values[first : first + MIN_EXAMPLES]
            for ends, descending in ((lows, False), (highs, True))
        )
        low, high = (ten[0] + (ten - ten[0]).mean(0) for ten in (low, high))
        if not values.is_floating_point():
            low, high = low.round(), high.round()
        if is_wide and low == high:
            return span
        return replace(span, low=tuple(low.tolist()), high=tuple(high.tolist()))

    def fill(self, rows: int) -> Tensor:
        dtype = getattr(torch, self.dtype)
        low, high = (
            torch.tensor(ends, dtype=torch.float64, device="cpu") for ends in (self.low, self.high)
        )
        shares = _even(rows * math.prod(self.shape)).reshape(rows, -1)
        real = dtype.is_floating_point
        values = low + shares * (high - low) if real else (low + shares * (high - low + 1)).floor()
        return values.to(dtype).reshape(rows, *self.shape)


Spans: TypeAlias = tuple[Span, ...]


def choose_spans(view: nn.Module, data: Batches, parts: Sequence[Part] | None) -> Spans | None:
    """Ranges whose made-up inputs the network takes, if there are any."""
    first_copies, held = FirstCopies(), []
    for rows, _ in data:
        held.append(rows[first_copies(rows)])
        if sum(map(len, held)) >= _LEAST_EXAMPLES:
            break
    batch = held[0] if len(held) == 1 else torch.cat(held)
    inputs = [batch] if parts is None else split(batch, parts, placement(view)[0])
    spans = tuple(map(Span.of, inputs))
    narrowed = tuple(replace(span, low=span.high) for span in spans)
    return next((s for s in (spans, narrowed) if _outputs(view, s, parts) is not None), None)


def made_up_inputs(
    view: nn.Module, spans: Spans, parts: Sequence[Part] | None, rows: int = _ROWS
) -> Tensor:
    dtype, device = placement(view)
    filled = [span.fill(rows) for span in spans]
    inputs = filled[0] if parts is None else join(filled)
    return inputs.to(dtype if inputs.is_floating_point() else inputs.dtype).to(device)


def signature(
    view: nn.Module, spans: Spans | None, parts: Sequence[Part] | None
) -> list[float] | None:
    """Signed sums over the outputs. None if the network rejects the inputs."""
    if spans is None or (outputs := _outputs(view, spans, parts)) is None:
        return None
    if outputs.max() > MASKED:
        outputs = outputs.where(outputs > MASKED, 0)
    signed = outputs.where(_even(len(outputs)) < 0.5, -outputs)
    padded = nn.functional.pad(signed, (0, -len(signed) % _VALUES))
    values: list[float] = padded.reshape(-1, _VALUES).sum(0)[: len(outputs)].tolist()
    return values


def first_outputs(view: nn.Module, input_shape: tuple[int, ...]) -> list[float] | None:
    """The signature in files of format version 1."""
    outputs = _outputs(view, (Span(input_shape, "float64"),), None, _FIRST_ROWS)
    return None if outputs is None else outputs[:_VALUES].tolist()


def disagree(
    first: list[float] | None, second: list[float] | None, share: float, *dtypes: torch.dtype
) -> bool:
    """By more than this share of their size, and more than these types' rounding explains."""
    share = max(share, *(16 * torch.finfo(dtype).eps for dtype in dtypes))
    old, new = (torch.tensor(v or [], dtype=torch.float64, device="cpu") for v in (first, second))
    return old.shape != new.shape or differ(old, new, share)


def _outputs(
    view: nn.Module, spans: Spans, parts: Sequence[Part] | None, rows: int = _ROWS
) -> Tensor | None:
    inputs = made_up_inputs(view, spans, parts, rows)
    try:
        with torch.no_grad(), evaluating(view, inputs.device), full_precision():
            outputs = checked_forward(view, inputs, "network")
    except FsdError:
        return None
    outputs = outputs if rows == _FIRST_ROWS else thinned(outputs)
    return outputs.flatten().cpu().double().nan_to_num(0, 0, 0)


def _even(count: int) -> Tensor:
    """Multiples of the golden ratio fill [0, 1) evenly, and need no generator."""
    steps = torch.arange(1, count + 1, dtype=torch.float64, device="cpu")
    return (steps * 0.6180339887498949).frac()
