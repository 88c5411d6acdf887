"""How a network responds to inputs: statistics of each channel that enters its layers."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from fsdbench.estimators.basics.errors import Unsupported
from fsdbench.estimators.basics.precision import add_to, double_zeros, like, widened
from fsdbench.estimators.core.passes import PASS_LIMIT, fits_at_once, in_passes, measure_row_size
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.networks.running import forward, two_or_more

_FLOOR = 1e-8
"""Of a layer's variance. It keeps the root of a dead channel's variance differentiable."""


def channel_moments(
    anchor: nn.Module,
    inputs: Tensor,
    layers: Iterable[nn.Module],
    centre: Callable[[nn.Module], Tensor] | None = None,
) -> dict[nn.Module, Tensor]:
    """(2, channels) for each layer's first call: the mean and the mean square of its input.

    Args:
        anchor: The network to run.
        inputs: What to run it on.
        layers: Those of its modules to watch.
        centre: Gives a value for each channel of a layer, which is subtracted first.
    """
    found: dict[nn.Module, Tensor] = {}

    def keep(layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        if layer in found or not (
            args and torch.is_tensor(args[0]) and args[0].is_floating_point()
        ):
            return
        x, later = widened(args[0]), len(layer.kernel_size) if isinstance(layer, _ConvNd) else 0
        # Either makes a copy: the network may go on to change its own in place.
        x = x.clone() if centre is None else x - centre(layer).view(-1, *[1] * later)
        others = [axis for axis in range(x.ndim) if axis != x.ndim - 1 - later]
        found[layer] = torch.stack([x.mean(others), x.square().mean(others)])

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(keep))
        anchor(two_or_more(inputs).clone())
    return found


class ChannelStatistics:
    """An anchor's response to the data, at every layer that has a matrix of weights."""

    @torch.no_grad()
    def __init__(self, anchor: nn.Module, data: Batches) -> None:
        layers = [m for m in anchor.modules() if any(p.ndim > 1 for p in m.parameters(False))]
        first = channel_moments(anchor, data.sample(), layers)
        if not first:
            raise Unsupported("The network has no layer whose inputs could be matched.")
        # Moments about a typical value lose no digits to a large mean.
        self._anchor, self._centres = anchor, {layer: first[layer][0] for layer in first}
        self._size = measure_row_size(anchor, data.sample())
        centres = torch.cat(list(self._centres.values()))
        total = double_zeros(centres, 2, len(centres))
        for inputs, _ in data:
            for piece in inputs.split(max(2, PASS_LIMIT // self._size)):
                add_to(total, self._sums(piece))
        self._targets = self._by_layer(like(total / data.count(), centres))

    def mismatch(self, inputs: Tensor) -> Tensor:
        """The squared error of the channels' means and deviations, as a sum over the layers.

        Each layer's is a share of its variance on the data.
        """
        if fits_at_once(len(inputs), self._size):
            sums = self._sums(inputs)
        else:
            parts = in_passes(lambda rows: self._sums(inputs[rows])[None], len(inputs), self._size)
            sums = parts.sum(0)
        total = sums.new_zeros(())
        pairs = zip(self._by_layer(sums / len(inputs)), self._targets, strict=True)
        for (mean, variance), (wanted_mean, wanted) in pairs:
            if (floor := _FLOOR * wanted.mean()) > 0:
                gap = (variance + floor).sqrt() - (wanted + floor).sqrt()
                total = total + ((mean - wanted_mean).square() + gap.square()).sum() / wanted.sum()
        return total

    def outputs(self, inputs: Tensor) -> Tensor:
        """The anchor's, in bounded memory too."""
        if fits_at_once(2 * len(inputs), self._size):
            return forward(self._anchor, inputs)
        return in_passes(lambda rows: forward(self._anchor, inputs[rows]), len(inputs), self._size)

    def _sums(self, inputs: Tensor) -> Tensor:
        """(2, all channels): the moments times the number of rows."""
        found = channel_moments(self._anchor, inputs, self._centres, self._centres.__getitem__)
        if len(found) < len(self._centres):
            raise Unsupported("The network calls different layers for different inputs.")
        return len(inputs) * torch.cat([found[layer] for layer in self._centres], 1)

    def _by_layer(self, moments: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The means and the variances."""
        parts = moments.split([len(centre) for centre in self._centres.values()], 1)
        return [(mean, (square - mean.square()).clamp_min(0)) for mean, square in parts]
