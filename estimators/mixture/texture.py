"""Making Gaussian images look more like real ones to a convolution.

A Gaussian spreads fine detail evenly, while a photograph has flat regions and edges. So a draw's
detail is multiplied by a smooth log-normal field, which moves its energy around (Wainwright and
Simoncelli, "Scale Mixtures of Gaussians and the Statistics of Natural Images"). Then each channel
is clipped to the data's range. The state:

    texture/field    (2,)             the standard deviation of the field's logarithm, and the
                                      logarithm of the field's root mean square
    texture/range    (2, channels)
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsdbench.estimators.core.interface import Context, State

_WINDOW = 5
"""Detail is a pixel less the mean of its window, and the field varies over the same distance."""


def wants_texture(anchor: nn.Module, inputs: Tensor) -> bool:
    """Dense layers sum many pixels, so only covariances matter to them, which texture distorts."""
    is_image = inputs.ndim == 4 and min(inputs.shape[2:]) >= 2 * _WINDOW
    return is_image and any(isinstance(module, nn.Conv2d) for module in anchor.modules())


def texture_nbytes(channels: int, itemsize: int) -> int:
    return (2 + 2 * channels) * itemsize


def apply_texture(state: State, images: Tensor, context: Context) -> Tensor:
    rows, _, height, width = images.shape
    noise = context.normal(rows, 1, height + 2 * _WINDOW - 2, width + 2 * _WINDOW - 2)
    field = functional.avg_pool2d(functional.avg_pool2d(noise, _WINDOW, 1), _WINDOW, 1)
    # Two box filters make a triangular one. Along one axis, this is the sum of its squares.
    field = field / ((2 * _WINDOW**2 + 1) / (3 * _WINDOW**3))
    (strength, gain), (low, high) = state["texture/field"], state["texture/range"][..., None, None]
    blurred = functional.avg_pool2d(images, _WINDOW, 1, _WINDOW // 2, count_include_pad=False)
    detail = (images - blurred) * (strength * field - strength**2 + gain).exp()
    return torch.clamp(blurred + detail, low, high)
