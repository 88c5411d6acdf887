"""How far a summary is off the true FSD, for a few changed anchors on a sample of the data."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, stdev
from typing import Annotated, ClassVar, Self

import torch
from pydantic import Field
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.basics.options import Count, checked
from fsdbench.estimators.basics.randomness import private_randomness
from fsdbench.estimators.core.interface import Context, Estimator
from fsdbench.estimators.core.summary import Summary
from fsdbench.estimators.inputs.batches import Batches, Data
from fsdbench.estimators.inputs.inspection import inspect_like
from fsdbench.estimators.inputs.selection import Key, Keys, Selection
from fsdbench.estimators.networks.running import evaluating, forward
from fsdbench.estimators.statistics.changes import Changes, SmallChanges
from fsdbench.estimators.statistics.sampling import priority_sample
from fsdbench.estimators.statistics.uncertainty import hessian_varies

MAX_FACTOR = 1.3
"""How far off the true FSD a fit may be by default."""

_CALLS = 16
# The sample holds about this many input or output values, within these numbers of rows.
_VALUES, _MIN_ROWS, _MAX_ROWS = 2**21, 64, 8192


@dataclass(frozen=True)
class CheckedEstimator(Estimator):
    """Base for those whose fit measures an error against the true FSD."""

    later_options: ClassVar[tuple[str, ...]] = ("max_factor",)

    max_factor: Annotated[float, Field(ge=1)] | None = field(default=MAX_FACTOR, kw_only=True)
    """A fit that its own check finds further off the true FSD is refused. None: any is accepted."""

    def accepting_any_error(self) -> Self:
        return replace(self, max_factor=None)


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
    """The true FSD of a few models on a sample of the data, to check estimates against."""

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
        changes: Changes = (("step", 0.03),) * 5,
    ) -> Self:
        """Takes one pass. By default, the models are these changes of the anchor."""
        context, view = replace(context, stream="reference"), (selection or Selection()).view
        with torch.no_grad():
            outputs = forward(view(anchor), data.sample())
        if rows is None:
            values = max(data.sample()[0].numel(), outputs[0].numel())
            rows = min(max(_VALUES // values, _MIN_ROWS), _MAX_ROWS)
        # Over many positions the uncertainty evens out, and is not worth a pass of the anchor.
        is_uneven = outputs.ndim <= 2 and hessian_varies(outputs, context.distance)
        sample = priority_sample(data, rows, context, view(anchor) if is_uneven else None)
        inputs, chances, weights = sample.inputs, sample.chances, sample.shares
        if models is None:
            models = SmallChanges(anchor, sample.typical, context, changes, view)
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

    def compare_with(self, other: "Reference") -> Reliability | None:
        """With the truths of the same models on other data as the estimates."""
        found = Reliability([], [], [])
        for (truth, error), (value, scatter) in zip(self.truths, other.truths, strict=True):
            if 0 < truth < math.inf:
                found.truths.append(truth)
                found.estimates.append(value)
                found.errors.append(math.hypot(error / truth, scatter / (value or 1)))
        return found if found.truths else None


def reliability(
    summary: Summary,
    data: Data,
    *,
    models: Sequence[nn.Module] | None = None,
    rows: int | None = None,
    input_key: Keys | None = None,
    label_key: Key | None = None,
) -> Reliability:
    """Compare a summary's estimates with the true FSD. The summary's later calls are unaffected.

    Args:
        summary: Of any estimator.
        data: What it was fitted to, in any form that `fit` takes.
        models: The networks to compare with the anchor. None: five small changes of the anchor.
        rows: How many examples the truth is taken from. None: up to 8,192, fewer if they are large.
        input_key: The name or position of the inputs in a batch; a list, for several inputs.
        label_key: The name or position of the labels in a batch.
    """
    if not isinstance(summary, Summary):
        raise FsdError(f"reliability takes what fit returned, not a {type(summary).__name__}.")
    rows = checked("rows", Count | None, rows)
    anchor, context = summary.anchor, summary.context.at(0)
    for model in models or ():
        summary.bind(model)
    batches = Batches(data, context.dtype, context.device, input_key=input_key, label_key=label_key)
    with (
        torch.inference_mode(False),
        evaluating(anchor, context.device),
        private_randomness(0, context.device),
    ):
        layout = inspect_like(summary.selection, anchor, batches, summary.distance)
        found = Reference.of(
            anchor, layout.batches, context, models, rows, layout.selection
        ).compare(
            lambda model: [float(summary(model, draw=k)) / summary.scale for k in range(_CALLS)]
        )
    if found is None:
        raise FsdError("No model has a positive, finite true FSD on this data.")
    truths, estimates = ([v * summary.scale for v in vs] for vs in (found.truths, found.estimates))
    return Reliability(truths, estimates, found.errors)
