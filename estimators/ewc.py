"""EWC: equation 3 with the exact diagonal of G = mean JᵀHJ. Labels play no part."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.precision import wide
from fsdbench.estimators.core.catalog import register
from fsdbench.estimators.core.interface import Context, State
from fsdbench.estimators.curvature.detached import mark, require_unmoved
from fsdbench.estimators.curvature.diagonal import Diagonal
from fsdbench.estimators.curvature.gauss_newton import Curvature, CurvatureEstimator
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.networks.handling import displacement
from fsdbench.estimators.networks.modes import plain_attention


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
            curvature = Curvature(anchor, data.sample(), context, self.probes, by_example=True)
            diagonal = Diagonal(curvature, curvature.parameters)
            for inputs in curvature.pieces(data):
                outputs, activations, chunks = curvature.signals(inputs)
                for gradients in chunks:
                    for layer, a, g in zip(curvature.layers, activations, gradients, strict=True):
                        diagonal.add_layer(layer, a, g)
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
