"""Ours: a few made-up inputs, to which the anchor's layers respond as they do to the data.

They start as draws from an untuned `mixture`. Adam then changes them until each channel that
enters a layer has the data's mean and standard deviation. "Dreaming to Distill" (DeepInversion)
and "ZeroQ" match the statistics that BatchNorm stores; these are measured, so any network serves.
The state is that of a coreset.
"""

from dataclasses import dataclass

import torch
from pydantic import NonNegativeInt
from torch import Tensor, fft, nn

from fsdbench.estimators.basics.errors import Unsupported
from fsdbench.estimators.basics.options import Count
from fsdbench.estimators.basics.precision import widened
from fsdbench.estimators.basics.progress import track
from fsdbench.estimators.core.catalog import register
from fsdbench.estimators.core.interface import Context, State
from fsdbench.estimators.coreset import StoredExamples
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.mixture.candidates import Candidates
from fsdbench.estimators.mixture.draws import draw_inputs, expand
from fsdbench.estimators.mixture.sizes import Wishes
from fsdbench.estimators.mixture.texture import wants_texture
from fsdbench.estimators.statistics.examples import pack
from fsdbench.estimators.statistics.responses import Response

_RATE = 0.12
"""Of the first step, in standard deviations of each input value. It falls linearly to 0."""
_LEVELS = 255
_FEWEST_DRAWS = 256
"""To take the standard deviations from."""


@register("synthetic")
@dataclass(frozen=True)
class Synthetic(StoredExamples):
    """Both real networks on inputs that were optimized to match the anchor's layer statistics."""

    version = 1
    fit_cost = 3
    keeps_examples = False

    size: Count = 64
    steps: NonNegativeInt = 80
    """Each runs the network forward and backward on all the inputs."""

    def summarize(self, anchor: nn.Module, data: Batches, context: Context) -> State:
        if not (sample := data.sample()).is_floating_point():
            raise Unsupported("synthetic needs real-valued inputs. For token ids, use ngram.")
        response, is_image = Response(anchor, data), wants_texture(anchor, sample)
        mixture = Candidates(Wishes(None, None, None, None), anchor, data, context, 0).plain()
        expanded, (low, high) = expand(mixture, context), _range(data, is_image)
        # Draws come in pairs that mirror each other, of which one is taken.
        inputs = draw_inputs(expanded, 2 * self.size, context)[::2].clamp(low, high)
        unit = draw_inputs(expanded, _FEWEST_DRAWS, context).clamp(low, high).std(0)
        change = torch.zeros_like(inputs, requires_grad=True)
        optimizer = torch.optim.Adam([change], betas=(0.9, 0.99))

        def changed() -> Tensor:
            return inputs + unit * (_smoothed(change) if is_image else change)

        for step in track(range(self.steps), "matching"):
            with torch.enable_grad():
                loss = response.mismatch(changed().to(context.dtype))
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
        return pack(inputs.to(context.dtype))


def _range(data: Batches, is_image: bool) -> tuple[Tensor, Tensor]:
    """The least and the greatest of each input value, or of each channel of an image."""
    axes = (0, 2, 3) if is_image else (0,)
    ends = widened(torch.cat([end(axes, True) for x, _ in data for end in (x.amin, x.amax)]))
    return ends.amin(0), ends.amax(0)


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
