"""Making Gaussian images look more like real ones to a convolution.

A Gaussian spreads fine detail evenly, while a photograph has flat regions and edges. So a draw's
detail is multiplied by a smooth log-normal field of mean square 1, which moves its energy around
(Wainwright and Simoncelli, "Scale Mixtures of Gaussians and the Statistics of Natural Images").
Then each channel's values are mapped onto the data's histogram. The state:

    texture/strength    ()                    σ of the field's logarithm
    texture/knots       (2, channels, 65)     quantiles of the draws, and of the data
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsdbench.estimators.interface import Context, State

_WINDOW = 5
"""Detail is a pixel less the mean of its window, and the field varies over the same distance."""
_KNOTS = 65
# The σ that matches the moment leaves draws too even for a CNN. Twice that did best on CIFAR-10.
_GAIN, _MOST_STRENGTH = 2.0, 1.2


def wants_texture(anchor: nn.Module, inputs: Tensor) -> bool:
    """Dense layers sum many pixels, so only covariances matter to them, which texture distorts."""
    is_image = inputs.ndim == 4 and min(inputs.shape[2:]) >= 2 * _WINDOW
    return is_image and any(isinstance(module, nn.Conv2d) for module in anchor.modules())


def texture_nbytes(channels: int, itemsize: int) -> int:
    return 4 + 2 * channels * _KNOTS * itemsize


def fit_texture(real: Tensor, drawn: Tensor, context: Context) -> State:
    """A field exp(σf − σ²) multiplies the mean of (local energy)^1.5 by exp(1.5σ²)."""
    excess = _unevenness(real) / _unevenness(drawn)
    matching = math.sqrt(math.log(excess) / 1.5) if excess > 1 else 0.0
    strength = real.new_tensor(min(_GAIN * matching, _MOST_STRENGTH)).float()
    knots = torch.stack([_quantiles(_modulate(drawn, strength, context)), _quantiles(real)])
    return {"texture/strength": strength, "texture/knots": knots}


def apply_texture(state: State, images: Tensor, context: Context) -> Tensor:
    values = _modulate(images, state["texture/strength"], context).transpose(0, 1)
    flat, (old, new) = values.flatten(1).contiguous(), state["texture/knots"].to(values.dtype)
    right = torch.searchsorted(old.contiguous(), flat).clamp_(1, _KNOTS - 1)
    low, high = old.gather(1, right - 1), old.gather(1, right)
    between = ((flat - low) / (high - low)).nan_to_num_(0).clamp_(0, 1)
    mapped = torch.lerp(new.gather(1, right - 1), new.gather(1, right), between)
    return mapped.reshape(values.shape).transpose(0, 1).contiguous()


def _modulate(images: Tensor, strength: Tensor, context: Context) -> Tensor:
    rows, _, height, width = images.shape
    shape = (rows, 1, height + 2 * _WINDOW - 2, width + 2 * _WINDOW - 2)
    noise = torch.randn(
        shape, generator=context.generator, dtype=torch.float32, device=context.device
    ).to(images.dtype)
    field = functional.avg_pool2d(functional.avg_pool2d(noise, _WINDOW, 1), _WINDOW, 1)
    # Two box filters make a triangular one. Along one axis, this is the sum of its squares.
    field = field / ((2 * _WINDOW**2 + 1) / (3 * _WINDOW**3))
    return images + _detail(images) * (strength * field - strength**2).expm1()


def _blur(images: Tensor) -> Tensor:
    return functional.avg_pool2d(images, _WINDOW, 1, _WINDOW // 2, count_include_pad=False)


def _detail(images: Tensor) -> Tensor:
    return images - _blur(images)


def _unevenness(images: Tensor) -> float:
    """NaN for images without any detail."""
    energy = _blur(_detail(images).square().mean(1, keepdim=True))
    return float((energy / energy.mean()).pow(1.5).mean())


def _quantiles(images: Tensor) -> Tensor:
    """Dense in the tails, which hold much of the variance."""
    ordered = images.transpose(0, 1).flatten(1).sort(1).values
    levels = torch.special.ndtr(torch.linspace(-4, 4, _KNOTS, dtype=torch.float64))
    return ordered[:, (levels * (ordered.shape[1] - 1)).round().long()]
