"""A few made-up inputs, to which the anchor's layers respond as they do to the data.

They start as draws from an untuned `mixture`. Adam then changes them until each channel that
enters a layer has the data's mean and standard deviation. "Dreaming to Distill" (DeepInversion)
and "ZeroQ" match the statistics that BatchNorm stores; these are measured, so any network serves.

Where the distance's Hessian varies, the inputs are chosen and weighted by the anchor's uncertainty,
and Adam also keeps each one's uncertainty as it was. The state is that of a coreset, with any
`weights`.
"""

from dataclasses import dataclass

import torch
from pydantic import NonNegativeInt
from torch import Tensor, fft, nn

from fsdbench.estimators.basics.errors import Unsupported
from fsdbench.estimators.basics.options import Count
from fsdbench.estimators.basics.precision import like, widened
from fsdbench.estimators.basics.progress import track
from fsdbench.estimators.core.interface import Context, State, register
from fsdbench.estimators.coreset import AugmentedExamples
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.mixture.candidates import plain_mixture
from fsdbench.estimators.mixture.draws import draw_inputs, expand, plain_probe, uncertainty_of_draws
from fsdbench.estimators.mixture.texture import wants_texture
from fsdbench.estimators.networks.running import forward
from fsdbench.estimators.statistics.calibration import (
    calibrate,
    calibrated_weights,
    data_uncertainty,
    favouring_doubt,
)
from fsdbench.estimators.statistics.examples import pack
from fsdbench.estimators.statistics.reliability import CheckedEstimator
from fsdbench.estimators.statistics.responses import ChannelStatistics
from fsdbench.estimators.statistics.sampling import chances_of, stratified
from fsdbench.estimators.statistics.screening import screened, value_range
from fsdbench.estimators.statistics.uncertainty import uncertainty

_RATE = 0.12
"""Of the first step, in standard deviations of each input value. It falls linearly to 0."""
_HOLDING = 0.05
"""The weight of the squared change in the logarithm of an input's uncertainty."""
_START_VALUES = 2**24
_LEVELS = 255
_FEWEST_DRAWS = 256
"""To take the standard deviations from."""


@register("synthetic")
@dataclass(frozen=True)
class Synthetic(CheckedEstimator, AugmentedExamples):
    """Both real networks on inputs that were optimized to match the anchor's layer statistics."""

    version = 2
    fit_cost = 3
    keeps_examples = False
    later_options = ("augment", "max_factor")

    size: Count = 64
    steps: NonNegativeInt = 80
    """Each runs the network forward and backward on all the inputs."""

    def summarize(self, anchor: nn.Module, data: Batches, context: Context) -> State:
        if not (sample := data.sample()).is_floating_point():
            raise Unsupported("synthetic needs real-valued inputs. For token ids, use ngram.")
        data = screened(data, anchor, context, max_factor=self.max_factor)
        is_image = wants_texture(anchor, sample)
        response, mixture = ChannelStatistics(anchor, data), plain_mixture(data, context)
        expanded, held = expand(mixture, context), None
        low, high = value_range((inputs for inputs, _ in data), per_channel=is_image)
        # Over many positions the uncertainty evens out.
        has_positions = forward(anchor, sample).ndim > 2
        if has_positions or (wanted := data_uncertainty(anchor, data, context.distance)) is None:
            # Draws come in pairs that mirror each other, of which one is taken.
            inputs = draw_inputs(expanded, 2 * self.size, context)[::2]
        else:
            expanded |= calibrate(*wanted, uncertainty_of_draws(mixture, anchor, context))
            inputs, held, weights = _weighted_start(expanded, anchor, self.size, context)
        inputs = inputs.clamp(low, high)
        unit = draw_inputs(expanded, _FEWEST_DRAWS, context).clamp(low, high).std(0)
        change = torch.zeros_like(inputs, requires_grad=True)
        optimizer = torch.optim.Adam([change], betas=(0.9, 0.99))

        def changed() -> Tensor:
            return inputs + unit * (_smoothed(change) if is_image else change)

        for step in track(range(self.steps), "matching"):
            with torch.enable_grad():
                rows = changed().to(context.dtype)
                loss = response.mismatch(rows)
                if held is not None:
                    found = uncertainty(response.outputs(rows), context.distance)
                    loss = loss + _HOLDING * like((found / held).log().square().mean(), loss)
            if not (loss.requires_grad and loss.isfinite()):
                raise Unsupported(
                    "synthetic needs layers that are finite and differentiable in the inputs."
                )
            change.grad = torch.autograd.grad(loss, change)[0].nan_to_num(0, 0, 0)
            optimizer.param_groups[0]["lr"] = _RATE * (1 - step / self.steps)
            optimizer.step()
            with torch.no_grad():
                inputs = changed().clamp(low, high)
                change.zero_()
        if is_image:  # It can then be kept in a byte a value.
            level = (high - low) / _LEVELS
            inputs = low + level * ((inputs - low) / level).nan_to_num(0).round()
        return pack(inputs.to(context.dtype)) | ({} if held is None else {"weights": weights})


def _weighted_start(
    expanded: State, anchor: nn.Module, size: int, context: Context
) -> tuple[Tensor, Tensor, Tensor]:
    """Draws of which most are chosen by their uncertainty; that uncertainty; and their weights."""
    choice = min(max(_START_VALUES // (size * expanded["origin"].numel()), 4), 32)
    many = plain_probe(expanded, anchor, choice * size, context)
    doubts, order = uncertainty(many.outputs, context.distance).sort(stable=True)
    weights = calibrated_weights(expanded, doubts)
    chances = chances_of(favouring_doubt(weights, doubts, 0.75), size)
    chosen = stratified(chances, size, context).cpu()
    inputs = widened(many.inputs[order[chosen].to(context.device)])
    return inputs, doubts[chosen], (weights / chances / choice)[chosen].float()


def _smoothed(images: Tensor) -> Tensor:
    """With amplitudes that fall as 1 / frequency, as a photograph's do.

    Unfiltered steps meet the statistics with fine noise, on which the FSD reads too low.
    """
    height, width = images.shape[-2:]
    frequency = fft.fftfreq(height)[:, None].hypot(fft.rfftfreq(width))
    gain = (1 / frequency.clamp_min(1 / max(height, width))).to(images)
    result: Tensor = fft.irfft2(
        fft.rfft2(images) * gain / gain.square().mean().sqrt(), (height, width)
    )
    return result
