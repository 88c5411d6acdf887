"""EKFAC: K-FAC's eigenvectors, with the eigenvalues that G really has along them.

From "Fast Approximate Natural Gradient Descent in a Kronecker-factored Eigenbasis". With U and V
the eigenvectors of a layer's S and A, a second pass over the data gives

    Λ = mean Σₖ (Uᵀ Σ gₖaᵀ V)²,    entry by entry, where the inner sum is over the positions.

That is the diagonal of the layer's block of G in the basis U ⊗ V. The estimate is
½ Σ Λ ⊙ (UᵀΔW V)² over the layers. What has no factors gets the diagonal, as in `kfac`. The state:

    V/<weight>|<bias>    (in, in), or (groups, in, in)
    U/<weight>|<bias>    (out, out), or (groups, out, out); absent if S is known to be diagonal
    L/<weight>|<bias>    (out, in), or (groups, out, in)
    D/<parameter>        the parameter's shape
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.basics.precision import double_zeros, wide
from fsdbench.estimators.core.interface import Context, State, register, under
from fsdbench.estimators.curvature.detached import mark, require_unmoved
from fsdbench.estimators.curvature.diagonal import add_squares
from fsdbench.estimators.curvature.factors import (
    block_of,
    diagonal_terms,
    key_of,
    kronecker_factors,
    with_ones,
)
from fsdbench.estimators.curvature.gauss_newton import Curvature, CurvatureEstimator
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.kfac import MAX_FACTOR_ENTRIES
from fsdbench.estimators.networks.displacement import displacement
from fsdbench.estimators.networks.running import plain_attention


@register("ekfac")
@dataclass(frozen=True)
class Ekfac(CurvatureEstimator):
    """K-FAC with corrected eigenvalues: the exact diagonal in its factors' eigenbasis."""

    version = 1
    fit_cost = 7
    call_cost = 4

    def summarize(self, anchor: nn.Module, data: Batches, context: Context) -> State:
        with plain_attention():
            curvature = Curvature(anchor, data.sample(), context, self.probes, MAX_FACTOR_ENTRIES)
            state = _eigenvectors(kronecker_factors(curvature, data), context)
            for key, value in _eigenvalues(curvature, data, state).items():
                state[f"L/{key}"] = value.to(wide(context.dtype))
        return state | mark(curvature.detached)

    def estimate(
        self, state: State, anchor: nn.Module, model: nn.Module, context: Context
    ) -> Tensor:
        steps = displacement(anchor, model)
        require_unmoved(steps, context.cache["detached"])
        terms = []
        for key, right in sorted(under("V/", state).items()):
            step, left = block_of(steps, key, right) @ right, state.get(f"U/{key}")
            step = step if left is None else left.mT @ step
            terms.append((state[f"L/{key}"] * step.square()).sum())
        return torch.stack(terms + diagonal_terms(state, steps)).sum() / 2


def _eigenvectors(factors: State, context: Context) -> State:
    """The state but for Λ. It empties `factors` as it goes, to hold each matrix just once."""
    state = {}
    for name in list(factors):
        (kind, key), value = name.split("/", 1), factors.pop(name)
        if kind != "D":
            if not value.isfinite().all():
                raise FsdError(f"ekfac: a factor of {key!r} is not finite. Are the outputs finite?")
            if value.ndim == 1:
                continue
            name, value = f"{'V' if kind == 'A' else 'U'}/{key}", torch.linalg.eigh(value)[1]
        state[name] = value.to(wide(context.dtype)).to(context.device)
    return state


def _eigenvalues(curvature: Curvature, data: Batches, state: State) -> State:
    """Λ by key, in float64."""
    keys, sums = {layer: key_of(layer) for layer in curvature.factored}, {}
    for layer, key in keys.items():
        right = state[f"V/{key}"]
        shape = *right.shape[:-2], layer.width // layer.groups, right.shape[-1]
        sums[key] = double_zeros(right, *shape)
    if not keys:
        return {}
    for inputs in curvature.pieces(data):
        _, activations, chunks = curvature.signals(inputs)
        turned = {
            layer: _turned(with_ones(a, layer), state[f"V/{keys[layer]}"])
            for layer, a in zip(curvature.layers, activations, strict=True)
            if layer in keys
        }
        for gradients in chunks:
            for layer, g in zip(curvature.layers, gradients, strict=True):
                if layer in keys:
                    left = state.get(f"U/{keys[layer]}")
                    add_squares(sums[keys[layer]], turned[layer], _turned(g, left))
    return {key: total.div_(curvature.count) for key, total in sums.items()}


def _turned(values: Tensor, basis: Tensor | None) -> Tensor:
    """An a or a g in the basis."""
    if basis is None:
        return values
    return (values.flatten(-3, -2) @ basis).view(values.shape)
