"""Three ways to fit a mixture, and choosing among them by a check against the true FSD."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import FarOffWarning, Unsupported, warn
from fsdbench.estimators.basics.precision import wide, widened
from fsdbench.estimators.core.interface import Context, State
from fsdbench.estimators.core.reference import Reference, Reliability
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.mixture.clusters import MIN_MEMBERS
from fsdbench.estimators.mixture.draws import draw_inputs, draw_probe, expand
from fsdbench.estimators.mixture.fit import fit_mixture
from fsdbench.estimators.mixture.quantiles import MAX_BINS, Bins, has_long_tails, quantile_nbytes
from fsdbench.estimators.mixture.quantized import UNIT_NBYTES
from fsdbench.estimators.mixture.sizes import Shape, Wishes, choose_sizes
from fsdbench.estimators.mixture.texture import texture_nbytes, wants_texture
from fsdbench.estimators.mixture.tuning import tune
from fsdbench.estimators.statistics.strata import Classes

# Factors off the true FSD: above these, another way is tried, and the user is warned.
_GOOD, _FAR_OFF = 1.05, 1.3
_PROBES = 8
# The robust fits hold a random share of the rows, with about this many values.
_HELD_VALUES, _MIN_HELD = 2**23, 128
_OUTLIER_DISTANCE = 10
"""From the median, as a multiple of the distance within which nine rows in ten lie."""


@dataclass(frozen=True)
class Candidates:
    wishes: Wishes
    anchor: nn.Module
    data: Batches
    context: Context
    tuning_steps: int

    def best(self) -> State:
        """With a warning if even the best is far off."""
        # The noise of a check is no reason to doubt a fit, unless long tails cause it.
        long_tails = has_long_tails(self._reference.inputs)
        doubt = attrgetter("factor" if long_tails else "min_factor")
        chosen: tuple[State, Reliability] | None = None
        refusals = []
        for fit in (self.plain, self._without_outliers, self._with_quantiles):
            try:
                if (state := fit()) is None:
                    continue
                found = self._check(state)
            except Unsupported as refusal:
                refusals.append(refusal)
                continue
            if found is None:
                return state
            if chosen is None or found.factor < doubt(chosen[1]):
                chosen = state, found
            if doubt(chosen[1]) <= _GOOD or (not long_tails and self._suits_the_data(chosen[0])):
                break
        if chosen is None:
            raise refusals[0]
        if doubt(chosen[1]) > _FAR_OFF:
            message = (
                f"Under small changes of the anchor, mixture is {chosen[1]}. A few unusual "
                "examples may make up most of the FSD, or the budget may be too small. "
                "`reliability` shows whether another estimator does better on this data."
            )
            warn(message, FarOffWarning)
        return chosen[0]

    def _suits_the_data(self, state: State) -> bool:
        """Whether it is good under the Euclidean distance, although not under the chosen one.

        Then the FSD comes from the few examples near a class boundary, which no other fit finds.
        """
        if self.context.distance.provides("half_squared_error"):
            return False
        found = replace(self, context=replace(self.context, distance=Distance()))._check(state)
        return found is not None and found.min_factor <= _GOOD

    def _check(self, state: State) -> Reliability | None:
        context = replace(self.context, stream="check")
        expanded = expand(state, context)
        rows = 2 * math.ceil(len(self._reference.inputs) / (2 * _PROBES))
        with torch.no_grad():
            probes = [draw_probe(expanded, self.anchor, rows, context) for _ in range(_PROBES)]
        return self._reference.compare(
            lambda model: [float(context.distance(p.outputs, p.run(model))) for p in probes]
        )

    def plain(self) -> State:
        return self._fit(self.data)

    def _without_outliers(self) -> State | None:
        """A few rows far out would set the units, and leave the others no digits."""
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
        affordable = self.wishes.limit(d) // (4 * d * itemsize)  # With half the budget.
        count = min(MAX_BINS, affordable, len(rows) // MIN_MEMBERS)
        if count < 4 or wants_texture(self.anchor, rows):
            return None
        bins = Bins(rows, count)
        state = self._fit(self._batches(bins.scores), quantile_nbytes(d, count, itemsize))
        draws = max(_MIN_HELD, min(2**16, _HELD_VALUES // d))
        return state | bins.state(draw_inputs(expand(state, context), draws, context), context)

    def _fit(self, data: Batches, further_nbytes: int = 0) -> State:
        sample, context = data.sample(), self.context
        d, itemsize = sample[0].numel(), wide(context.dtype).itemsize
        textured = self.tuning_steps > 0 and wants_texture(self.anchor, sample)
        classes = Classes.of(data, context.device)
        fixed = (itemsize + 2) * d + UNIT_NBYTES + further_nbytes
        fixed += texture_nbytes(sample.shape[1], itemsize) if textured else 0
        sizes = choose_sizes(Shape(d, data.count(), len(classes.counts), fixed), self.wishes)
        state = fit_mixture(data, classes, sizes, context)
        return tune(state, self.anchor, data, context, self.tuning_steps) if textured else state

    @cached_property
    def _reference(self) -> Reference:
        return Reference.of(self.anchor, self.data, self.context)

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
