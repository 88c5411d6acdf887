"""The true FSD of a few changed anchors on a sample of the data, to check estimates against."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import Self

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.precision import widened
from fsdbench.estimators.core.interface import Context
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.inputs.selection import Selection
from fsdbench.estimators.networks.copies import freeze, frozen_copy
from fsdbench.estimators.networks.handling import forward
from fsdbench.estimators.networks.modes import evaluating

# The sample holds about this many input or output values, within these numbers of rows.
_VALUES, _MIN_ROWS, _MAX_ROWS = 2**21, 64, 8192
# A change is this share of each tensor's root mean square, and follows the gradient on a few rows.
_STEP, _GRADIENT_ROWS = 0.03, 8
_CHANGES = 5


@dataclass(frozen=True)
class Reliability:
    """Estimates beside the true FSD, with one item for each model in every list."""

    truths: list[float]
    estimates: list[float]
    """Each is the mean of several calls."""
    errors: list[float]
    """The relative standard error of estimate ÷ truth, from sampling the data and the draws."""

    @property
    def ratios(self) -> list[float]:
        return [found / truth for found, truth in zip(self.estimates, self.truths, strict=True)]

    @property
    def factor(self) -> float:
        """How far off the estimates are in either direction, as a geometric mean. 1 is exact."""
        return self._factor(0)

    @property
    def min_factor(self) -> float:
        """`factor`, less what two standard errors could explain."""
        return self._factor(2)

    def __str__(self) -> str:
        return (
            f"typically a factor of {self.factor:.3g} off the true FSD, with estimate ÷ truth "
            f"from {min(self.ratios):.3g} to {max(self.ratios):.3g} over {len(self.truths)} models"
        )

    def _factor(self, standard_errors: float) -> float:
        gaps = [abs(math.log(ratio)) if ratio > 0 else math.inf for ratio in self.ratios]
        proven = (gap - standard_errors * e for gap, e in zip(gaps, self.errors, strict=True))
        return math.exp(fmean(max(0, gap) for gap in proven))


@dataclass(frozen=True)
class Reference:
    models: Iterable[nn.Module]
    truths: list[tuple[float, float]]
    """For each model, with the standard error."""
    inputs: Tensor
    """The sample. It has all the rows that lie far out."""

    @classmethod
    def of(
        cls,
        anchor: nn.Module,
        data: Batches,
        context: Context,
        models: Iterable[nn.Module] | None = None,
        rows: int | None = None,
        selection: Selection | None = None,
    ) -> Self:
        """Takes one pass. By default, the models are small changes of the anchor."""
        context, view = replace(context, stream="reference"), (selection or Selection()).view
        if rows is None:
            with torch.no_grad():
                values = max(
                    x[0].numel() for x in (data.sample(), forward(view(anchor), data.sample()))
                )
            rows = min(max(_VALUES // values, _MIN_ROWS), _MAX_ROWS)
        inputs, chances = _priority_sample(data, rows, context)
        weights = 1 / chances / (1 / chances).sum()
        if models is None:
            typical = weights.argsort(descending=True, stable=True)[: _CHANGES * _GRADIENT_ROWS]
            models = _SmallChanges(anchor, view, inputs[typical.to(inputs.device)], context)
        with torch.no_grad():
            outputs = forward(view(anchor), inputs)
        truths = []
        for model in models:
            with torch.no_grad(), evaluating(model, context.device):
                each = context.distance.per_example(outputs, forward(view(model, True), inputs))
            mean = weights @ each
            variance = (weights * (each - mean)).square() @ (1 - chances)
            truths.append((float(mean), math.sqrt(variance)))
        return cls(models, truths, inputs)

    def compare(self, calls: Callable[[nn.Module], Sequence[float]]) -> Reliability | None:
        """`calls` gives several estimates for a model. None if no truth is positive and finite."""
        found = Reliability([], [], [])
        for model, (truth, error) in zip(self.models, self.truths, strict=True):
            if 0 < truth < math.inf:
                with torch.no_grad():
                    values = calls(model)
                mean = fmean(values)
                scatter = stdev(values) / mean if 0 < mean < math.inf else 0
                found.truths.append(truth)
                found.estimates.append(mean)
                found.errors.append(math.hypot(error / truth, scatter / math.sqrt(len(values))))
        return found if found.truths else None


def _priority_sample(data: Batches, size: int, context: Context) -> tuple[Tensor, Tensor]:
    """Rows, and the chance that each had. The further out a row lies, the likelier it is kept.

    One outlier can make up most of the FSD, and a uniform sample would miss it. See Duffield, Lund
    and Thorup, "Priority Sampling for Estimation of Arbitrary Subset Sums".
    """
    first = next(iter(data))[0]
    first = widened(first.reshape(len(first), -1) * 1.0)
    centre = first.median(0).values

    def spread(inputs: Tensor) -> Tensor:
        lengths: Tensor = (inputs.reshape(len(inputs), -1) - centre).norm(dim=1)
        return lengths.cpu().double().square()

    typical = float(spread(first).median()) or 1.0
    held: list[tuple[Tensor, Tensor, Tensor]] = []

    def thin() -> None:
        priorities, weights, rows = (torch.cat(column) for column in zip(*held, strict=True))
        kept = priorities.argsort(descending=True)[: size + 1]
        held[:] = [(priorities[kept], weights[kept], rows[kept.to(rows.device)])]

    for inputs, _ in data:
        weights = 1 + (spread(inputs) / typical).nan_to_num(posinf=1e100)
        held.append((weights / (1 - context.uniform(len(inputs)).cpu()), weights, inputs))
        if sum(len(part[0]) for part in held) > 2 * size:
            thin()
    thin()
    priorities, weights, rows = held[0]
    threshold = priorities[size] if len(rows) > size else 0
    return rows[:size], (weights[:size] / threshold).clamp_max(1)


@dataclass(frozen=True)
class _SmallChanges:
    """Each is like a first step of Adam, which pushes the outputs of a few rows in some direction.

    Random changes of the weights would flatter EWC, which is exact for them on average.
    """

    anchor: nn.Module
    view: Callable[[nn.Module], nn.Module]
    inputs: Tensor
    context: Context

    def __iter__(self) -> Iterator[nn.Module]:
        """One copy of the anchor serves for all in turn."""
        model = frozen_copy(self.anchor)
        origins = dict(self.anchor.named_parameters())
        floats = {name: p for name, p in model.named_parameters() if p.is_floating_point()}
        for number in range(_CHANGES):
            context = replace(self.context, stream="changes", draw=number)
            rows = self.inputs[number % len(self.inputs) :: _CHANGES]
            with torch.enable_grad():
                for parameter in floats.values():
                    parameter.requires_grad_()
                outputs = forward(self.view(model), rows)
                if outputs.requires_grad:
                    (outputs * context.normal(*outputs.shape[1:])).sum().backward()
            with torch.no_grad():
                for name, parameter in floats.items():
                    origin, gradient = origins[name], parameter.grad
                    signs = context.normal(*origin.shape) if gradient is None else gradient.sign()
                    size = _STEP * (float(widened(origin).square().mean().sqrt()) or 0.1)
                    parameter.copy_(origin + size * signs.nan_to_num(0))
            yield freeze(model)
