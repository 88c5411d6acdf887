"""K-FAC: equation 3 with G ≈ A ⊗ S in each layer, as in OSLA.

A = mean [a, 1][a, 1]ᵀ joins the bias to the weight, and S = mean Σₖ gₖgₖᵀ is exact, not sampled.
The estimate is ½ Σ tr(ΔWᵀ S ΔW A) over the layers.

Where a layer acts at many positions, as a convolution or a transformer's does, A is the mean over
them and S the sum. Each group of a convolution has factors of its own. Vectors, embeddings, and
matrices that are tied or too large for factors get the diagonal of G. The state:

    A/<weight>|<bias>    (in, in), or (groups, in, in)
    S/<weight>|<bias>    (out, out), or (groups, out, out); (out,) if it is known to be diagonal
    D/<parameter>        the parameter's shape
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.precision import wide
from fsdbench.estimators.core.interface import Context, State, Sum, Term, register, under
from fsdbench.estimators.curvature.detached import mark, require_unmoved
from fsdbench.estimators.curvature.factors import (
    block_of,
    diagonal_terms,
    joined,
    kronecker_factors,
)
from fsdbench.estimators.curvature.gauss_newton import Curvature, CurvatureEstimator
from fsdbench.estimators.curvature.quadratic import (
    are_alike,
    origins,
    quadratic_form,
    stacked,
    weights_of,
)
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.networks.displacement import displacement
from fsdbench.estimators.networks.running import plain_attention
from fsdbench.estimators.statistics.moments import MATRIX_LIMIT

MAX_FACTOR_ENTRIES = MATRIX_LIMIT // 8
"""The most entries of one factor. A matrix that would need more gets the diagonal."""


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
            curvature = Curvature(anchor, data.sample(), context, self.probes, MAX_FACTOR_ENTRIES)
            state = kronecker_factors(curvature, data)
        for key, value in state.items():
            state[key] = value.to(wide(context.dtype))
        return state | mark(curvature.detached)

    def estimate(
        self, state: State, anchor: nn.Module, model: nn.Module, context: Context
    ) -> Tensor:
        steps = displacement(anchor, model)
        require_unmoved(steps, context.cache["detached"])
        terms = []
        for key, a_factor in sorted(under("A/", state).items()):
            step, s_factor = block_of(steps, key, a_factor), state[f"S/{key}"]
            if s_factor.ndim == 1:
                terms.append(quadratic_form(s_factor.sqrt()[:, None] * step, a_factor))
            else:
                terms.append(quadratic_form(step, a_factor, s_factor))
        return torch.stack(terms + diagonal_terms(state, steps)).sum() / 2

    def combine(self, terms: Sequence[Term]) -> Sum | None:
        if not are_alike(terms):
            return None
        old, state = origins(terms), {}
        for key in terms[0].state:
            factors = stacked(term.state[key] for term in terms)
            if key.startswith("S/") and factors.ndim == 2:
                factors = factors.diag_embed()
            state[key] = factors if key.startswith("A/") else factors * weights_of(terms, factors)
        blocks = {key: joined(old, key, a.shape[-1], 1) for key, a in under("A/", state).items()}
        diagonals = [key[2:] for key in state if key.startswith("D/")]

        def value(model: nn.Module) -> Tensor:
            new = dict(model.named_parameters())
            parts = [(state[f"D/{n}"] * (new[n] - old[n]).square()).sum() for n in diagonals]
            for key, origin in blocks.items():
                a_factor, s_factor = state[f"A/{key}"], state[f"S/{key}"]
                step = joined(new, key, a_factor.shape[-1]) - origin
                step = step.view(*a_factor.shape[:-2], -1, a_factor.shape[-1])
                parts.append(quadratic_form(step, a_factor, s_factor))
            return torch.stack(parts).sum() / 2

        return value
