"""The Kronecker factors A and S of each layer, from one pass over the data.

A state keeps a layer's factors under the key `<weight>|<bias>`. `^T` follows the name of a weight
that is stored as (in, out).
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import Unsupported
from fsdbench.estimators.basics.precision import add_to, double, double_zeros, widened
from fsdbench.estimators.core.interface import State, under
from fsdbench.estimators.curvature.diagonal import Diagonal
from fsdbench.estimators.curvature.gauss_newton import Curvature
from fsdbench.estimators.curvature.layers import Layer, Positions
from fsdbench.estimators.inputs.batches import Batches

_BAND = 160


def kronecker_factors(curvature: Curvature, data: Batches) -> State:
    """`kfac`'s state, in float64."""
    diagonal = Diagonal(curvature, _without_factors(curvature))
    factors = {layer: _Factors(layer, curvature) for layer in curvature.factored}
    for inputs in curvature.pieces(data):
        outputs, activations, chunks = curvature.signals(inputs)
        positions = Positions(curvature.layers)
        for gradients in chunks:
            diagonal.add_layers(activations, gradients)
            if curvature.skips_positions(data):
                positions.add(gradients)
            for layer, g in zip(curvature.layers, gradients, strict=True):
                if layer in factors:
                    factors[layer].add_backward(g)
        for layer, a in zip(curvature.layers, activations, strict=True):
            if layer in factors:
                factors[layer].add_forward(positions.counted(layer, a), outputs)
        diagonal.add_others(inputs, outputs)
    state = {f"D/{name}": total.div_(curvature.count) for name, total in diagonal.sums.items()}
    for sums in factors.values():
        state |= sums.finish(curvature.count)
    return state


def with_ones(a: Tensor, layer: Layer) -> Tensor:
    """[a, 1], if the layer has a bias."""
    return a if layer.bias is None else nn.functional.pad(a, (0, 1), value=1)


def add_upper(total: Tensor, x: Tensor) -> None:
    """Add xᵀx, in bands that start at the diagonal. That saves up to half of the products."""
    for start in range(0, x.shape[-1], _BAND):
        band = slice(start, start + _BAND)
        add_to(total[..., band, start:], x[..., band].mT @ x[..., start:])


def mirror(total: Tensor) -> Tensor:
    """Fill in what `add_upper` left out."""
    for stop in range(_BAND, total.shape[-1], _BAND):
        band = slice(stop - _BAND, stop)
        total[..., stop:, band] = total[..., band, stop:].mT
    return total


def _without_factors(curvature: Curvature) -> list[str]:
    """The parameters that get a diagonal. For any matrix, that would be EWC by another name."""
    matrices = curvature.matrices
    for name in curvature.others:
        if name in matrices.products and name not in matrices.tied | curvature.oversized:
            raise Unsupported(
                f"There are no factors for {name!r}, which is used by {matrices.products[name]}. "
                "A matrix must be the weight of a linear layer or a convolution, an embedding, or "
                "a table that is added. ewc takes any parameter."
            )
    layers = [layer for layer in curvature.layers if layer not in curvature.factored]
    return [name for layer in layers for name in layer.parameters] + curvature.others


class _Factors:
    """One layer's running sums, in float64."""

    def __init__(self, layer: Layer, curvature: Curvature) -> None:
        self._layer, self._distance, self._rows = layer, curvature.distance, 0
        self._from_outputs = curvature.s_is_hessian(layer)
        weight = curvature.parameters[layer.weight]

        def zeros(width: int) -> Tensor:
            return double_zeros(weight, layer.groups, width, width).squeeze(0)

        self._a = zeros(curvature.input_width(layer))
        if curvature.s_is_diagonal(layer):
            self._s = double_zeros(weight, layer.width)
        else:
            self._s = zeros(layer.width // layer.groups)

    def add_forward(self, a: Tensor, outputs: Tensor) -> None:
        a = with_ones(a, self._layer)
        add_upper(self._a, a)
        self._rows += a.shape[-2]
        if self._from_outputs and self._s.ndim == 1:
            self._s += a.shape[-2]
        elif self._from_outputs:
            self._distance.add_hessians(self._s, double(outputs))

    def add_backward(self, g: Tensor) -> None:
        if not self._from_outputs:
            add_upper(self._s, g.movedim(0, -4).flatten(-4, -2))

    def finish(self, count: int) -> State:
        key = key_of(self._layer)
        a, s = mirror(self._a), self._s if self._from_outputs else mirror(self._s)
        return {f"A/{key}": a.div_(max(1, self._rows)), f"S/{key}": s.div_(count)}


_TRANSPOSED = "^T"


def key_of(layer: Layer) -> str:
    weight, *bias = layer.parameters
    return "|".join([weight + _TRANSPOSED if layer.transposed else weight, *bias])


def joined(tensors: Mapping[str, Tensor], key: str, width: int, leading: int = 0) -> Tensor:
    """A layer's weight as a matrix of `width` columns, with the bias as the last.

    The first `leading` axes of the tensors are kept.
    """
    name, *bias = key.split("|")
    weight = tensors[name.removesuffix(_TRANSPOSED)]
    weight = weight.mT if name.endswith(_TRANSPOSED) else weight
    kept = weight.shape[:leading]
    columns = [tensors[one].reshape(*kept, -1, 1) for one in bias]
    return widened(torch.cat([weight.reshape(*kept, -1, width - len(bias)), *columns], -1))


def block_of(steps: Mapping[str, Tensor], key: str, factor: Tensor) -> Tensor:
    """ΔW as ([groups,] out, in), to suit a factor of shape ([groups,] in, in)."""
    step = joined(steps, key, factor.shape[-1])
    return torch.unflatten(step, 0, (len(factor), -1)) if factor.ndim == 3 else step


def diagonal_terms(state: State, steps: Mapping[str, Tensor]) -> list[Tensor]:
    """Σ DΔθ² for each parameter with an entry `D/<parameter>`."""
    diagonals = sorted(under("D/", state).items())
    return [(diagonal * steps[name] * steps[name]).sum() for name, diagonal in diagonals]
