"""The directions in which a stream of inputs varies most, found without holding the stream."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fsdbench.estimators.basics.precision import add_to, double, double_zeros, like, wide
from fsdbench.estimators.core.interface import Context
from fsdbench.estimators.inputs.batches import Batches

# Up to this many input values, the covariance itself is the cheaper way.
_MAX_DENSE = 1024
_PASSES, _SPARE_DIRECTIONS = 3, 10
_PIECE_VALUES = 2**23


@dataclass(frozen=True)
class Frame:
    """Inputs are measured from their mean, each in units of its range, rounded to a power of two.

    So a table's columns count alike whatever their units, while pixels, which share a range, keep
    their proportions. Units of standard deviations would inflate pixels that are hardly ever on.
    """

    origin: Tensor
    """The mean, in the shape of one input."""
    exponent: Tensor
    """(d,), int8."""

    @classmethod
    def of(cls, data: Batches, context: Context) -> "Frame":
        """Takes one pass."""
        first = data.sample()[0]
        low, high, total = first, first, double_zeros(first, *first.shape)
        for inputs in _pieces(data):
            low, high = low.minimum(inputs.amin(0)), high.maximum(inputs.amax(0))
            total += inputs.to(total.device).sum(0, dtype=torch.float64)
        low, high = double(low), double(high)
        exponent = (high - low).log2().nan_to_num(0, 0, 0).round().clamp(-126, 126)
        # The clamp gives a constant input its very value, and so a variance of exactly zero.
        origin = (total / data.count()).clamp(low, high).to(wide(context.dtype))
        return cls(origin.to(first.device), exponent.flatten().to(torch.int8).to(first.device))

    @property
    def unit(self) -> Tensor:
        return self.exponent.to(self.origin.dtype).exp2()

    def measure(self, inputs: Tensor) -> Tensor:
        """(rows, d)."""
        return (inputs - self.origin).reshape(len(inputs), -1).div_(self.unit)


def principal_axes(data: Batches, frame: Frame, count: int, context: Context) -> Tensor:
    """(at most `count`, d): the covariance's leading eigenvectors, each as long as its spread.

    Wide inputs take subspace iteration (Halko, Martinsson and Tropp, "Finding Structure with
    Randomness"), which holds nothing larger than d × `count`.
    """
    d, dtype = frame.origin.numel(), frame.origin.dtype
    if d <= _MAX_DENSE:
        variances, axes = torch.linalg.eigh(_covariance_times(data, frame, None))
    else:
        shape = (d, min(d, count + _SPARE_DIRECTIONS))
        image = torch.randn(shape, generator=context.generator, device=context.device, dtype=dtype)
        for _ in range(_PASSES):
            span = torch.linalg.qr(image).Q
            del image
            image = _covariance_times(data, frame, span)
        variances, rotation = torch.linalg.eigh(double(span.T @ image))
        axes = span @ like(rotation, span)
    variances, axes = variances[-count:].flip(0), axes[:, -count:].T.flip(0)
    # The rest is rounding error.
    kept = max(1, int((variances > 1e-6 * variances[0]).sum()))
    spreads = like(variances[:kept, None].clamp_min(0).sqrt(), axes)
    return with_fixed_signs(axes[:kept].mul_(spreads)).to(dtype).to(context.device)


def with_fixed_signs(vectors: Tensor) -> Tensor:
    """In place. An eigenvector's sign is arbitrary, and would change the draws."""
    return vectors.mul_(vectors.gather(1, vectors.abs().argmax(1, keepdim=True)).sign())


def _covariance_times(data: Batches, frame: Frame, span: Tensor | None) -> Tensor:
    d = frame.origin.numel()
    total = double_zeros(frame.origin, d, d) if span is None else torch.zeros_like(span)
    for x in map(frame.measure, _pieces(data)):
        if span is None:
            add_to(total, x.T @ x)
        else:
            total.addmm_(x.T, x @ span)
    return total.div_(data.count())


def _pieces(data: Batches) -> Iterator[Tensor]:
    for inputs, _ in data:
        yield from inputs.split(piece_rows(inputs))


def piece_rows(inputs: Tensor) -> int:
    """Rows to work on at a time, so that temporary copies of large images stay small."""
    return max(1, _PIECE_VALUES // inputs[0].numel())
