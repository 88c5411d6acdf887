"""Telling real positions from padding, which no gradient reaches in any layer.

One layer alone cannot tell: a classifier's last block has a gradient at just one token, and the
query of a text's first token has none. So layers at the same positions are taken together.
"""

from collections.abc import Hashable

from torch import Tensor

from fsdbench.estimators.curvature.layers import Layer


class Positions:
    """Those of one batch that count. Before any gradient is added, all do."""

    def __init__(self, layers: list[Layer]) -> None:
        self._layers = layers
        self._reached: dict[Hashable, Tensor] = {}

    def add(self, gradients: list[Tensor]) -> None:
        """Each layer's g, for some columns."""
        for layer, g in zip(self._layers, gradients, strict=True):
            key = _family(layer, g)
            self._reached[key] = g.any(-1).flatten(0, -3).any(0) | self._reached.get(key, False)

    def counted(self, layer: Layer, a: Tensor) -> Tensor:
        """The a of the positions that count, as ([groups,] positions, in)."""
        reached = self._reached.get(_family(layer, a))
        # Layers that no gradient reaches though it reaches others are detached, or behind zeros.
        if reached is None or (not reached.any() and any(map(Tensor.any, self._reached.values()))):
            return a.flatten(-3, -2)
        return a[..., reached, :]


def _family(layer: Layer, values: Tensor) -> Hashable:
    """An encoder's positions are not its decoder's, even where they are equally many."""
    return layer if layer.order is None else (layer.sources, values.shape[-3:-1])
