"""Training a model on summaries alone: the least of Σᵢ sᵢ D(θ, θᵢ, pᵢ) over θ."""

import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import (
    FsdError,
    NotFiniteWarning,
    Unsupported,
    describe,
    is_interruption,
)
from fsdbench.estimators.basics.options import Count, checked
from fsdbench.estimators.basics.precision import widened
from fsdbench.estimators.basics.progress import report, showing, track
from fsdbench.estimators.core.conjugate_gradients import Quadratic
from fsdbench.estimators.core.objective import Objective, weighted_terms
from fsdbench.estimators.core.summary import Summary
from fsdbench.estimators.networks.checks import require_finite, require_module
from fsdbench.estimators.networks.running import CALL_FAULTS, tensors_of

_FEWEST_STEPS, _MOST_STEPS = 200, 1000
_TRIAL_DRAWS = 8
_MOST_TRIALS, _RETRIES = 12, 2
_TRIAL_SHARE, _WARMING_SHARE = 1 / 15, 0.05
_RATE_SPACING = 10**0.5


@dataclass(frozen=True)
class Minimum:
    """What `minimize` reached."""

    before: float
    """The summed estimate at the start, on draws that the training did not see."""
    after: float
    """The same at the end, on the same draws. It is never above `before`."""
    steps: int
    """That the model has taken. 0: nothing better was found, and it is as it was."""
    lr: float | None = None
    """Adam's highest rate. None if Adam was not needed, or gained nothing."""


def minimize(
    model: nn.Module,
    *summaries: Summary,
    steps: int | None = None,
    lr: float | None = None,
    strengths: Sequence[float] | None = None,
    keep_zeros: bool = False,
    progress: bool = True,
) -> Minimum:
    """Train the parameters that need gradients, in place, to lower the summed estimate.

    A sum that proves quadratic is solved by conjugate gradients, and any other by Adam. If that
    gains nothing, fails or is interrupted, the model is left as it was.

    Args:
        model: Such as a pruned or quantized copy of a summary's anchor.
        *summaries: From `fit` or `load`. They are not changed.
        steps: None: 1000 for a small network, and down to 200 for a large one.
        lr: Use Adam at this rate, which falls linearly to 0. None: short trials find one.
        strengths: Each summary's weight in the sum. None: 1 for all.
        keep_zeros: Whether weights that are 0 stay so, as a pruned model needs. A matrix of nothing
            but zeros, as in a new LoRA, is trained all the same.
        progress: Whether to show a bar on standard error, if it takes long.
    """
    require_module(model, "model")
    steps, lr = checked("steps", Count | None, steps), checked("lr", PositiveFloat | None, lr)
    terms = weighted_terms(summaries, strengths)
    require_finite(model, "model")
    size = sum(parameter.numel() for parameter in model.parameters())
    steps = steps or min(max(round(2e6 / size**0.5), _FEWEST_STEPS), _MOST_STEPS)
    with (
        showing("minimize" if progress else None),
        torch.inference_mode(False),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", NotFiniteWarning)  # A trial may well diverge.
        training = _Training(model, terms, steps, keep_zeros)
        found = None
        try:
            found = training.run(lr)
        finally:
            training.finish(keep=bool(found and found.steps))
    return found


class _Training:
    """One model under one sum. It holds the activations of one summary at a time."""

    def __init__(
        self, model: nn.Module, terms: list[tuple[Summary, float]], steps: int, keep_zeros: bool
    ) -> None:
        summaries = [summary for summary, _ in terms]
        trainable = _trainable(summaries[0].guard.unwrap(model), summaries)
        self._model, self._names, self._parameters = model, [*trainable], [*trainable.values()]
        self._expanded_at = [tensors_of(one.anchor) for one in summaries if one.estimator.is_local]
        self._steps, self._objective = steps, Objective(terms, steps)
        try:
            self._before = self._objective.judged(self._model)
        except CALL_FAULTS as error:
            if is_interruption(error):
                raise
            raise FsdError(f"The model fails on a summary's inputs: {describe(error)}") from error
        self._checked_before = self._objective.checked(model)
        if not math.isfinite(self._before):
            raise FsdError("The estimate is not finite at the start, so it cannot be minimized.")
        self._start = [parameter.detach().clone() for parameter in self._parameters]
        # A matrix of nothing but zeros is a new adapter's, and not a pruned one.
        self._zeros = [
            start == 0 if keep_zeros and (start.ndim < 2 or start.any()) else None
            for start in self._start
        ]
        self._callers_gradients = [parameter.grad for parameter in self._parameters]
        self._calls = 0

    def run(self, lr: float | None) -> Minimum:
        steps = self._steps
        before, unchanged = self._before, Minimum(self._before, self._before, 0)
        if before <= 0:
            return unchanged
        if (
            lr is None
            and not self._objective.is_random
            and (taken := self._solve(steps)) is not None
        ):
            if not (after := self._objective.judged(self._model)) < before:
                return unchanged
            if self._passes_check():
                return Minimum(before, after, taken)
        rates = [lr]
        if lr is None:  # A rate that was stable in a trial may not be so for long.
            best = self._best_rate(max(min(steps, 5), round(_TRIAL_SHARE * steps)))
            rates = [best / _RATE_SPACING**retry for retry in range(1 + _RETRIES)]
        for rate in rates:
            assert rate is not None
            after = self._adam(rate, steps, "training")
            if after < before and self._passes_check():
                return Minimum(before, after, steps, rate)
        return unchanged

    def finish(self, keep: bool) -> None:
        if not keep:
            self._set(self._start)
        for parameter, gradient in zip(self._parameters, self._callers_gradients, strict=True):
            parameter.grad = gradient

    def _passes_check(self) -> bool:
        before, after = self._checked_before, self._objective.checked(self._model)
        return before is None or after is None or after < before

    def _solve(self, steps: int) -> int | None:
        """The steps to the minimum, where the model then is. None if Adam must serve.

        An expansion such as K-FAC's is nearly flat along the weights of rarely active units, so its
        minimum can be a ruined network, far from where it holds. Adam's steps are bounded.
        """
        sizes = [start.numel() for start in self._start]

        def gradient_at(point: Tensor) -> Tensor:
            self._set(point.split(sizes))
            return _flat(self._gradients())

        # An estimator refuses a change in what it cannot see. Adam leaves that alone.
        with suppress(Unsupported):
            point, taken = _flat(self._start), 0
            if not (quadratic := Quadratic(gradient_at, point)).is_one():
                return None
            reaches = self._reaches()
            for taken, point in enumerate(islice(quadratic.toward_minimum(), steps), 1):
                report("solving", taken, steps)
                for new, start, reach in zip(point.split(sizes), self._start, reaches, strict=True):
                    if reach < math.inf and (new - start.flatten()).norm() > reach:
                        return None
            self._set(point.split(sizes))
            return taken
        return None

    def _reaches(self) -> list[float]:
        """How far each parameter may move: by its own size, and twice its way to the anchors."""
        if not self._expanded_at:
            return [math.inf] * len(self._start)
        return [
            float(widened(start).norm())
            + 2 * math.hypot(*(widened(start - one[name]).norm() for one in self._expanded_at))
            for name, start in zip(self._names, self._start, strict=True)
        ]

    def _best_rate(self, steps: int) -> float:
        """From the rate of a step of length 1, half a decade at a time, until both sides lose."""
        guess = sum(start.numel() for start in self._start) ** -0.5
        self._set(self._start)
        to_beat, values, power = self._objective.judged(self._model, _TRIAL_DRAWS), {}, 0
        for _ in range(_MOST_TRIALS):
            rate = guess * _RATE_SPACING**power
            values[power] = self._adam(rate, steps, f"trying a rate of {rate:.1e}", _TRIAL_DRAWS)
            best = min(values, key=lambda power: (min(values[power], to_beat), power))
            if not (untried := {best - 1, best + 1} - values.keys()):
                break
            power = min(untried)
        return float(guess * _RATE_SPACING**best)

    def _adam(self, rate: float, steps: int, title: str, draws: int | None = None) -> float:
        """From the start, on the same draws each time. Gives the judged estimate at the end."""
        self._set(self._start)
        self._calls, warming = 0, math.ceil(_WARMING_SHARE * steps)
        # Sixteen bits would lose small steps, so such parameters follow float32 copies.
        wide = [widened(parameter.detach()) for parameter in self._parameters]
        is_plain = all(one.is_contiguous() and one.is_floating_point() for one in wide)
        optimizer = torch.optim.Adam(wide, betas=(0.9, 0.99), fused=is_plain)
        for step in track(range(steps), title):
            for one, gradient in zip(wide, self._gradients(), strict=True):
                one.grad = gradient
            optimizer.param_groups[0]["lr"] = rate * min(
                (step + 1) / warming, (steps - step) / (steps - warming + 1)
            )
            optimizer.step()
            optimizer.zero_grad()
            self._set(wide)
        del optimizer
        is_finite = all(parameter.isfinite().all() for parameter in self._parameters)
        value = self._objective.judged(self._model, draws) if is_finite else math.inf
        return value if math.isfinite(value) else math.inf

    def _gradients(self) -> list[Tensor]:
        """Of the next draw, in units of the estimate at the start, whatever its scale."""
        for parameter in self._parameters:
            parameter.grad = None
        with torch.enable_grad():
            for strength, value in self._objective.terms(self._model, self._calls):
                if value.requires_grad:
                    (value * (strength / self._before)).backward(inputs=self._parameters)
        if all(parameter.grad is None for parameter in self._parameters):
            raise FsdError("The estimates do not depend on any parameter that needs a gradient.")
        self._calls += 1
        gradients = []
        for parameter, zeros in zip(self._parameters, self._zeros, strict=True):
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradient, parameter.grad = widened(gradient.to_dense()), None
            gradients.append(gradient if zeros is None else gradient.masked_fill_(zeros, 0))
        return gradients

    @torch.no_grad()
    def _set(self, values: Sequence[Tensor]) -> None:
        for parameter, value in zip(self._parameters, values, strict=True):
            if value.data_ptr() != parameter.data_ptr():
                parameter.copy_(value.reshape(parameter.shape))


def _trainable(model: nn.Module, summaries: Sequence[Summary]) -> dict[str, nn.Parameter]:
    found = {name: one for name, one in model.named_parameters() if one.requires_grad}
    if not found:
        raise FsdError("No parameter of the model needs a gradient. Call requires_grad_() on some.")
    anchors = {one.data_ptr() for summary in summaries for one in summary.anchor.parameters()}
    for name, parameter in found.items():
        if parameter.is_inference():
            raise FsdError(f"{name!r} cannot be trained: it was made under torch.inference_mode.")
        if parameter.numel() and parameter.data_ptr() in anchors:
            raise FsdError(
                f"The model shares {name!r} with an anchor, which would move with it. Freeze it, "
                "or train a copy of the model."
            )
    return found


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([widened(tensor).flatten() for tensor in tensors])
