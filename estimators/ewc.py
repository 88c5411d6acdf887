"""EWC: equation 3 with the exact diagonal of G = mean JᵀHJ. Labels play no part."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fsdbench.estimators.batches import Batches
from fsdbench.estimators.curvature import dense_layers, layer_signals, other_parameters, widened
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.interface import Context, Estimator, State
from fsdbench.estimators.networks import displacement, forward
from fsdbench.estimators.registry import register

# The most numbers of per-example gradients to hold at once.
_GRADIENT_BUDGET = 2**25


@register("ewc")
@dataclass(frozen=True)
class Ewc(Estimator):
    """A quadratic in the weights, with the exact diagonal of the Gauss-Newton matrix."""

    keeps_examples = False

    def summarize(self, anchor: nn.Module, data: Batches, context: Context) -> State:
        layers = dense_layers(anchor, data.sample())
        others = other_parameters(anchor, layers)
        sums = {
            name: torch.zeros_like(parameter, dtype=torch.float64)
            for name, parameter in anchor.named_parameters()
        }
        for inputs, _ in data:
            activations, chunks = layer_signals(anchor, layers, inputs, context.distance)
            for gradients in chunks:
                for layer, a, g in zip(layers, activations, gradients, strict=True):
                    g_squared = widened(g).square().sum(0)
                    sums[layer.weight] += g_squared.T @ widened(a).square()
                    if layer.bias is not None:
                        sums[layer.bias] += g_squared.sum(0)
            if others:
                _add_example_by_example(sums, anchor, others, inputs, context.distance)
        return {name: (total / data.count()).to(context.dtype) for name, total in sums.items()}

    def estimate(
        self, state: State, anchor: nn.Module, model: nn.Module, context: Context
    ) -> Tensor:
        steps = displacement(anchor, model).items()
        return torch.stack([(state[name] * step * step).sum() for name, step in steps]).sum() / 2


def _add_example_by_example(
    sums: dict[str, Tensor],
    anchor: nn.Module,
    parameters: dict[str, Tensor],
    inputs: Tensor,
    distance: Distance,
) -> None:
    """The general path, for parameters outside plain dense layers: square whole gradients."""

    def squares(example: Tensor, columns: Tensor) -> dict[str, Tensor]:
        pull_back = torch.func.vjp(
            lambda own: torch.func.functional_call(anchor, own, example[None].clone()), parameters
        )[1]
        (gradients,) = torch.vmap(pull_back)(columns[:, None])
        return {name: widened(g).square().sum(0) for name, g in gradients.items()}

    size = sum(parameter.numel() for parameter in parameters.values())
    for columns in distance.hessian_root(forward(anchor, inputs)):
        rows = max(1, _GRADIENT_BUDGET // (size * len(columns)))
        for examples, own in zip(inputs.split(rows), columns.split(rows, dim=1), strict=True):
            for name, values in torch.vmap(squares, in_dims=(0, 1))(examples, own).items():
                sums[name] += values.sum(0)
