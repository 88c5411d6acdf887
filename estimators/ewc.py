"""EWC: equation 3 with the exact diagonal of G = mean JᵀHJ. Labels play no part."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.precision import wide
from fsdbench.estimators.core.interface import Context, State, Sum, Term, register
from fsdbench.estimators.curvature.detached import mark, require_unmoved
from fsdbench.estimators.curvature.diagonal import Diagonal
from fsdbench.estimators.curvature.gauss_newton import Curvature, CurvatureEstimator
from fsdbench.estimators.curvature.quadratic import are_alike, origins, stacked, weights_of
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.networks.displacement import displacement
from fsdbench.estimators.networks.running import plain_attention


@register("ewc")
@dataclass(frozen=True)
class Ewc(CurvatureEstimator):
    """A quadratic in the weights, with the exact diagonal of the Gauss-Newton matrix."""

    version = 1
    fit_cost = 2
    call_cost = 0.4
    paper_memory = "2P"

    def summarize(self, anchor: nn.Module, data: Batches, context: Context) -> State:
        with plain_attention():
            curvature = Curvature(anchor, data.sample(), context, self.probes)
            diagonal = Diagonal(curvature, curvature.parameters)
            for inputs in curvature.pieces(data):
                outputs, activations, chunks = curvature.signals(inputs)
                for gradients in chunks:
                    diagonal.add_layers(activations, gradients)
                diagonal.add_others(inputs, outputs)
        dtype = wide(context.dtype)
        means = {name: (total / curvature.count).to(dtype) for name, total in diagonal.sums.items()}
        return means | mark(curvature.detached)

    def estimate(
        self, state: State, anchor: nn.Module, model: nn.Module, context: Context
    ) -> Tensor:
        steps = displacement(anchor, model)
        require_unmoved(steps, context.cache["detached"])
        terms = [(state[name] * step * step).sum() for name, step in steps.items()]
        return torch.stack(terms).sum() / 2

    def combine(self, terms: Sequence[Term]) -> Sum | None:
        """A sum of diagonal quadratics is one, around the weighted mean of their anchors."""
        if not are_alike(terms):
            return None
        merged, least = {}, 0.0
        for name, anchors in origins(terms).items():
            each = stacked(term.state[name] for term in terms) * weights_of(terms, anchors)
            total = each.sum(0)
            offset = (each * (anchors - anchors[-1])).sum(0) / total.where(total > 0, 1)
            merged[name] = total, anchors[-1] + offset
            least += float((each * (anchors - merged[name][1]).square()).sum())

        def value(model: nn.Module) -> Tensor:
            parts = [
                (merged[name][0] * (moved - merged[name][1]).square()).sum()
                for name, moved in model.named_parameters()
            ]
            return (torch.stack(parts).sum() + least) / 2

        return value
