"""K-FAC: equation 3 with G ≈ A ⊗ S in each layer, as in OSLA.

A = mean [a, 1][a, 1]ᵀ joins the bias to the weight, and S = mean Σₖ gₖgₖᵀ is exact, not sampled.
The estimate is ½ Σ tr(ΔWᵀ S ΔW A) over the layers.

Where a layer acts at many positions, as a convolution does, A is the mean over them and S the sum.
Each group of a convolution has factors of its own. Normalizations' parameters, and other vectors,
have no such structure and get the diagonal of G. The state:

    A/<weight>|<bias>    (in, in), or (groups, in, in)
    S/<weight>|<bias>    (out, out), or (groups, out, out); (out,) if it is known to be diagonal
    D/<parameter>        the parameter's shape
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import Unsupported
from fsdbench.estimators.basics.float64 import add_to, double, double_zeros
from fsdbench.estimators.basics.precision import wide, widened
from fsdbench.estimators.core.catalog import register
from fsdbench.estimators.core.interface import Context, State, Sum, Term
from fsdbench.estimators.curvature.detached import mark, require_unmoved
from fsdbench.estimators.curvature.diagonal import Diagonal
from fsdbench.estimators.curvature.gauss_newton import Curvature, CurvatureEstimator
from fsdbench.estimators.curvature.layers import Layer
from fsdbench.estimators.curvature.quadratic import quadratic_form
from fsdbench.estimators.curvature.stacked import are_alike, origins, stacked, weights_of
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.networks.handling import displacement
from fsdbench.estimators.networks.modes import plain_attention
from fsdbench.estimators.statistics.moments import require_matrix_fits

_BAND = 160


@register("kfac")
@dataclass(frozen=True)
class Kfac(CurvatureEstimator):
    """A quadratic in the weights, with two Kronecker factors a layer."""

    version = 1
    fit_cost = 3
    call_cost = 2
    paper_memory = "P + Σ pₗ²"

    def summarize(self, anchor: nn.Module, data: Batches, context: Context) -> State:
        with plain_attention():
            curvature = Curvature(anchor, data.sample(), context, self.probes, by_example=False)
            diagonal = Diagonal(curvature, _without_factors(curvature))
            factors = {
                layer: _Factors(layer, curvature, context.distance)
                for layer in curvature.layers
                if layer.kind != "normalization"
            }
            for inputs in curvature.pieces(data):
                outputs, activations, chunks = curvature.signals(inputs)
                used: dict[Layer, Tensor] = {}
                for gradients in chunks:
                    for layer, a, g in zip(curvature.layers, activations, gradients, strict=True):
                        if layer not in factors:
                            diagonal.add_layer(layer, a, g)
                            continue
                        factors[layer].add_backward(g)
                        if data.may_have_padding and layer.groups == 1:
                            used[layer] = g.any(0).any(-1) | used.get(layer, False)
                for layer, a in zip(curvature.layers, activations, strict=True):
                    if layer in factors:
                        # No gradient reaches a padded position, which would dilute A.
                        factors[layer].add_forward(
                            a[used[layer]][None] if layer in used else a, outputs
                        )
                diagonal.add_others(inputs, outputs)
        state = {f"D/{name}": total / curvature.count for name, total in diagonal.sums.items()}
        for sums in factors.values():
            state |= sums.finish(curvature.count)
        dtype = wide(context.dtype)
        return {key: value.to(dtype) for key, value in state.items()} | mark(curvature.detached)

    def estimate(
        self, state: State, anchor: nn.Module, model: nn.Module, context: Context
    ) -> Tensor:
        steps = displacement(anchor, model)
        require_unmoved(steps, context.cache["detached"])
        terms = []
        for key in sorted(state):
            if key.startswith("A/"):
                terms.append(_block(steps, key[2:], state[key], state[f"S/{key[2:]}"]))
            elif key.startswith("D/"):
                terms.append((state[key] * steps[key[2:]] * steps[key[2:]]).sum())
        return torch.stack(terms).sum() / 2

    def combine(self, terms: Sequence[Term]) -> Sum | None:
        if not are_alike(terms):
            return None
        old, state = origins(terms), {}
        for key in terms[0].state:
            factors = stacked(term.state[key] for term in terms)
            if key.startswith("S/") and factors.ndim == 2:
                factors = factors.diag_embed()
            state[key] = factors if key.startswith("A/") else factors * weights_of(terms, factors)
        blocks = {key[2:]: _joined(old, key[2:], 1) for key in state if key.startswith("A/")}
        diagonals = [key[2:] for key in state if key.startswith("D/")]

        def value(model: nn.Module) -> Tensor:
            new = dict(model.named_parameters())
            parts = [(state[f"D/{n}"] * (new[n] - old[n]).square()).sum() for n in diagonals]
            for key, origin in blocks.items():
                a_factor, s_factor = state[f"A/{key}"], state[f"S/{key}"]
                step = _joined(new, key) - origin
                step = step.view(*a_factor.shape[:-2], -1, a_factor.shape[-1])
                parts.append(quadratic_form(step, a_factor, s_factor))
            return torch.stack(parts).sum() / 2

        return value


def _joined(tensors: Mapping[str, Tensor], key: str, rows_axis: int = 0) -> Tensor:
    """A layer's weight as a matrix, with the bias as its last column."""
    weight, *bias = (tensors[name] for name in key.split("|"))
    return widened(torch.cat([weight.flatten(rows_axis + 1), *(b[..., None] for b in bias)], -1))


def _block(steps: dict[str, Tensor], key: str, a_factor: Tensor, s_factor: Tensor) -> Tensor:
    step = _joined(steps, key)
    if a_factor.ndim == 3:
        step = step.unflatten(0, (len(a_factor), -1))
    if s_factor.ndim == 1:
        return quadratic_form(s_factor.sqrt()[:, None] * step, a_factor)
    return quadratic_form(step, a_factor, s_factor)


def _without_factors(curvature: Curvature) -> list[str]:
    """The parameters that get a diagonal. For a matrix that would be EWC under another name."""
    scales = [layer for layer in curvature.layers if layer.kind == "normalization"]
    for name in curvature.others:
        if curvature.parameters[name].squeeze().ndim > 1:
            raise Unsupported(
                f"kfac has no factors for {name!r}, which is used by {curvature.where(name)}. "
                "It needs every matrix to be the weight of one call of a linear layer or a "
                "convolution. ewc takes any parameter."
            )
    names = [name for layer in scales for name in (layer.weight, layer.bias) if name is not None]
    return names + curvature.others


class _Factors:
    """One layer's running sums, in float64."""

    def __init__(self, layer: Layer, curvature: Curvature, distance: Distance) -> None:
        self._layer, self._distance, self._rows = layer, distance, 0
        # The last layer's S is H itself, which needs no probes if it has a closed form.
        identity = distance.provides("half_squared_error")
        closed = identity or distance.provides("_add_hessians")
        self._from_outputs = layer.last and curvature.probes is not None and closed
        weight = curvature.parameters[layer.weight]

        def zeros(width: int) -> Tensor:
            what = f"A Kronecker factor of {layer.weight!r}"
            require_matrix_fits(layer.groups * width**2, what, "Use ewc.")
            return double_zeros(weight, layer.groups, width, width).squeeze(0)

        self._a = zeros(weight[0].numel() + (layer.bias is not None))
        if self._from_outputs and identity:
            self._s = double_zeros(weight, len(weight))
        else:
            self._s = zeros(len(weight) // layer.groups)

    def add_forward(self, a: Tensor, outputs: Tensor) -> None:
        a = a.flatten(-3, -2)
        if self._layer.bias is not None:
            a = nn.functional.pad(a, (0, 1), value=1)
        _add_upper(self._a, a)
        self._rows += a.shape[-2]
        if self._from_outputs and self._s.ndim == 1:
            self._s += a.shape[-2]
        elif self._from_outputs:
            self._distance.add_hessians(self._s, double(outputs))

    def add_backward(self, g: Tensor) -> None:
        if not self._from_outputs:
            g = g.movedim(0, -4).flatten(-4, -2)
            _add_upper(self._s, g)

    def finish(self, count: int) -> State:
        key = "|".join(filter(None, (self._layer.weight, self._layer.bias)))
        a, s = _mirror(self._a), self._s if self._from_outputs else _mirror(self._s)
        return {f"A/{key}": a.div_(max(1, self._rows)), f"S/{key}": s.div_(count)}


def _add_upper(total: Tensor, x: Tensor) -> None:
    """Add xᵀx, in bands that start at the diagonal. That saves up to half of the products."""
    for start in range(0, x.shape[-1], _BAND):
        band = slice(start, start + _BAND)
        add_to(total[..., band, start:], x[..., band].mT @ x[..., start:])


def _mirror(total: Tensor) -> Tensor:
    """Fill in what `_add_upper` left out."""
    for stop in range(_BAND, total.shape[-1], _BAND):
        band = slice(stop - _BAND, stop)
        total[..., stop:, band] = total[..., band, stop:].mT
    return total
