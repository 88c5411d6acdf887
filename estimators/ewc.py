"""EWC: equation 3 with the exact diagonal of G = mean JᵀHJ. Labels play no part."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fsdbench.estimators.batches import Batches
from fsdbench.estimators.curvature import Curvature, CurvatureEstimator
from fsdbench.estimators.detached import mark, require_unmoved
from fsdbench.estimators.diagonal import Diagonal
from fsdbench.estimators.interface import Context, State
from fsdbench.estimators.networks import displacement, plain_attention
from fsdbench.estimators.precision import wide
from fsdbench.estimators.registry import register


@register("ewc")
@dataclass(frozen=True)
class Ewc(CurvatureEstimator):
    """A quadratic in the weights, with the exact diagonal of the Gauss-Newton matrix."""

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
