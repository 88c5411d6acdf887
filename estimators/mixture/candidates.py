"""Three ways to fit a mixture, and choosing among them by a check against the true FSD."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, pstdev

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.distinct import MIN_EXAMPLES
from fsdbench.estimators.basics.errors import Unsupported
from fsdbench.estimators.basics.precision import wide, widened
from fsdbench.estimators.core.interface import Context, State
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.mixture.draws import (
    draw_inputs,
    draw_probe,
    expand,
    uncertainty_of_draws,
)
from fsdbench.estimators.mixture.fit import fit_mixture
from fsdbench.estimators.mixture.quantiles import MAX_BINS, Bins, has_long_tails, quantile_nbytes
from fsdbench.estimators.mixture.sizes import UNIT_NBYTES, Shape, SizeOptions, choose_sizes
from fsdbench.estimators.mixture.texture import texture_nbytes, wants_texture
from fsdbench.estimators.mixture.tuning import tune
from fsdbench.estimators.statistics import calibration
from fsdbench.estimators.statistics.changes import Changes
from fsdbench.estimators.statistics.reliability import Reference, Reliability
from fsdbench.estimators.statistics.sampling import Classes
from fsdbench.estimators.statistics.screening import Screened

_GOOD = 1.05
"""A fit that is further off the true FSD than this has the next way tried."""
_PROBES, _CHECK_NUMBERS = 8, 2**20
# Under `kl`, the smaller a change, the fewer examples make up its FSD.
_CHECKED_CHANGES: Changes = (
    ("step", 0.03),
    ("step", 0.01),
    ("noise", 0.01),
    ("step", 0.003),
    ("noise", 0.03),
)
# The robust fits hold a random share of the rows, with about this many values.
_HELD_VALUES, _MIN_HELD = 2**23, 128
_OUTLIER_DISTANCE = 10
"""From the median, as a multiple of the distance within which nine rows in ten lie."""


def plain_mixture(data: Batches, context: Context) -> State:
    """Of the default size, neither tuned, weighted nor checked."""
    return _sized_fit(data, SizeOptions(None, None, None, None), 0, context)


def _sized_fit(
    data: Batches, size_options: SizeOptions, further_nbytes: int, context: Context
) -> State:
    d, classes = data.sample()[0].numel(), Classes.of(data, context.device)
    fixed = (wide(context.dtype).itemsize + 2) * d + UNIT_NBYTES + further_nbytes
    sizes = choose_sizes(Shape(d, data.count(), len(classes.counts), fixed), size_options)
    return fit_mixture(data, classes, sizes, context)


def _factor(found: Reliability, noise: float, margin: float = 0) -> float:
    """How far off it is, as a root mean square of logarithms.

    Args:
        found: The check's result.
        noise: How many standard errors of sampling are taken off each change's error.
        margin: How many standard errors of the mean over the changes are added.
    """
    if not all(0 < ratio < math.inf for ratio in found.ratios):
        return math.inf
    pairs = zip(found.ratios, found.errors, strict=True)
    squares = [math.log(ratio) ** 2 - (noise * error) ** 2 for ratio, error in pairs]
    most = fmean(squares) + margin * pstdev(squares) / math.sqrt(len(squares))
    return math.exp(math.sqrt(max(0, most)))


@dataclass(frozen=True)
class Candidates:
    size_options: SizeOptions
    anchor: nn.Module
    whole: Batches
    """The fits see it screened, but the truth is taken on all of it."""
    context: Context
    tuning_steps: int

    def best(self, max_factor: float | None) -> State:
        """Refused if even the best is further off than this."""
        # The noise of a check is no reason to doubt a fit, unless long tails cause it.
        noise = 0 if has_long_tails(self._reference.inputs) else 1
        chosen: tuple[State, Reliability] | None = None
        refusals = []
        for fit in (self._plain, self._without_outliers, self._with_quantiles):
            try:
                if (state := fit()) is None:
                    continue
                state = self._weighted(state)
                found = self._check(state)
            except Unsupported as refusal:
                refusals.append(refusal)
                continue
            if found is None:
                return state
            if chosen is None or _factor(found, 0) < _factor(chosen[1], noise):
                chosen = state, found
            if _factor(chosen[1], 2 * noise) <= _GOOD:
                break
        if chosen is None:
            raise refusals[0]
        # Where few examples make up the FSD, the error differs widely between changes.
        factor = _factor(chosen[1], noise, margin=0 if self._uncertainties is None else 2)
        if max_factor is not None and factor > max_factor:
            raise Unsupported(
                f"Under small changes of the anchor, mixture may be a factor of {factor:.2f} off "
                f"the true FSD, which is beyond max_factor={max_factor:g}. A few unusual examples "
                "may make up most of the FSD, or the budget may be too small. Use balanced, which "
                "finds such examples and stores them, or accept the error with max_factor=None."
            )
        return chosen[0]

    def _weighted(self, state: State) -> State:
        if self._uncertainties is None:
            return state
        drawn = uncertainty_of_draws(state, self.anchor, self.context)
        return state | calibration.calibrate(*self._uncertainties, drawn)

    def _check(self, state: State) -> Reliability | None:
        context = replace(self.context, stream="check")
        expanded, inputs = expand(state, context), self._reference.inputs
        draws = max(len(inputs), calibration.affordable_draws(self.anchor, inputs, _CHECK_NUMBERS))
        rows = 2 * math.ceil(draws / (2 * _PROBES))
        probes = [draw_probe(expanded, self.anchor, rows, context) for _ in range(_PROBES)]
        return self._reference.compare(
            lambda model: [
                float(context.distance(p.outputs, p.run(model), p.weights)) for p in probes
            ]
        )

    def _plain(self) -> State:
        return self._fit(self.data)

    def _without_outliers(self) -> State | None:
        """Far rows, too many to be screened, would set the units and leave the rest no digits."""
        samples = self._held[0], self._reference.inputs
        usual, extreme = (widened(rows.reshape(len(rows), -1)) for rows in samples)
        centre = usual.median(0).values
        distances = (usual - centre).norm(dim=1)
        limit = _OUTLIER_DISTANCE * distances.quantile(0.9, interpolation="lower")
        if ((extreme - centre).norm(dim=1) <= limit).all():
            return None
        return self._fit(self._batches(self._held[0], distances <= limit))

    def _with_quantiles(self) -> State | None:
        rows, context = widened(self._held[0]), self.context
        d, itemsize = rows[0].numel(), wide(context.dtype).itemsize
        affordable = self.size_options.limit(d) // (4 * d * itemsize)  # With half the budget.
        count = min(MAX_BINS, affordable, len(rows) // MIN_EXAMPLES)
        if count < 4 or wants_texture(self.anchor, rows):
            return None
        bins = Bins(rows, count)
        state = self._fit(self._batches(bins.scores), quantile_nbytes(d, count, itemsize))
        draws = max(_MIN_HELD, min(2**16, _HELD_VALUES // d))
        return state | bins.state(draw_inputs(expand(state, context), draws, context), context)

    def _fit(self, data: Batches, further_nbytes: int = 0) -> State:
        sample, context = data.sample(), self.context
        itemsize = wide(context.dtype).itemsize
        textured = self.tuning_steps > 0 and wants_texture(self.anchor, sample)
        further_nbytes += texture_nbytes(sample.shape[1], itemsize) if textured else 0
        further_nbytes += 0 if self._uncertainties is None else calibration.NBYTES
        state = _sized_fit(data, self.size_options, further_nbytes, context)
        return tune(state, self.anchor, data, context, self.tuning_steps) if textured else state

    @cached_property
    def _reference(self) -> Reference:
        """Where few examples decide the truth, it takes more changes to see the usual error."""
        changes = _CHECKED_CHANGES * (1 if self._uncertainties is None else 3)
        return Reference.of(self.anchor, self.whole, self.context, changes=changes)

    @cached_property
    def data(self) -> Batches:
        return Screened(self.whole)

    @cached_property
    def _uncertainties(self) -> calibration.Uncertainties | None:
        return calibration.data_uncertainty(self.anchor, self.data, self.context.distance)

    @cached_property
    def _held(self) -> tuple[Tensor, Tensor]:
        """Inputs, and their classes."""
        data, classes = self.data, Classes.of(self.data, self.context.device)
        chance = max(_MIN_HELD, _HELD_VALUES / data.sample()[0].numel()) / data.count()
        parts = []
        for inputs, labels in data:
            kept = self.context.uniform(len(inputs)) < chance
            parts.append((inputs[kept], classes.index(inputs, labels)[kept]))
        return torch.cat([x for x, _ in parts]), torch.cat([y for _, y in parts])

    def _batches(self, inputs: Tensor, kept: Tensor | slice = slice(None)) -> Batches:
        return Batches((inputs[kept], self._held[1][kept]), inputs.dtype, inputs.device)
