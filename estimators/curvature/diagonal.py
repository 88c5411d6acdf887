"""The exact diagonal of G = mean JᵀHJ: each example's gradient of vᵀz, squared and summed.

A gradient sums over positions and over a parameter's uses before it is squared.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from fsdbench.estimators.basics.errors import is_interruption
from fsdbench.estimators.basics.float64 import add_to, double, double_zeros
from fsdbench.estimators.basics.precision import widened
from fsdbench.estimators.curvature.gauss_newton import MAX_VALUES, Curvature
from fsdbench.estimators.curvature.layers import Layer
from fsdbench.estimators.networks.handling import call_with

# Per-example gradients of a layer are formed about this many numbers at a time, to stay in cache.
_BLOCK = 2**19


class Diagonal:
    """Sums over the examples for the named parameters, in float64."""

    def __init__(self, curvature: Curvature, names: Iterable[str]) -> None:
        self._curvature = curvature
        parameters = curvature.parameters
        self.sums = {
            name: double_zeros(parameters[name], *parameters[name].shape) for name in names
        }
        self._can_vmap = True

    def add_layer(self, layer: Layer, a: Tensor, g: Tensor) -> None:
        if layer.kind == "normalization":
            weight, bias = ((g * a).sum(2).square().sum((0, 1)), g.sum(2).square().sum((0, 1)))
        elif a.shape[-2] == 1:
            # With one position, the square of gaᵀ is g²(a²)ᵀ: no example needs its own gradient.
            g_squared = g.squeeze(-2).square().sum(0)
            weight, bias = g_squared.mT @ a.squeeze(-2).square(), g_squared.sum(-2)
        else:
            weight = a.new_zeros(*a.shape[:-3], g.shape[-1], a.shape[-1])
            rows = max(1, _BLOCK // weight.numel())
            for column in g:
                for g_part, a_part in zip(column.split(rows, -3), a.split(rows, -3), strict=True):
                    weight += (g_part.mT @ a_part).square_().sum(-3)
            bias = g.sum(-2).square().sum((0, -2))
        for name, squares in ((layer.weight, weight), (layer.bias, bias)):
            if name is not None:
                add_to(self.sums[name], squares.reshape(self.sums[name].shape))

    def add_others(self, inputs: Tensor, outputs: Tensor) -> None:
        """The general path, for parameters outside the layers: square whole gradients."""
        curvature = self._curvature
        parameters: dict[str, Tensor] = {n: curvature.parameters[n] for n in curvature.others}
        if not parameters:
            return
        size = curvature.size + sum(parameter.numel() for parameter in parameters.values())
        chunk = max(1, min(32, MAX_VALUES // size, MAX_VALUES // outputs.numel()))
        for columns in curvature.columns(outputs, chunk):
            rows = max(1, MAX_VALUES // (size * len(columns)))
            for examples, vectors in zip(
                inputs.split(rows), columns.split(rows, dim=1), strict=True
            ):
                for name, squares in self._squares(parameters, examples, vectors).items():
                    add_to(self.sums[name], squares)

    def _squares(
        self, parameters: dict[str, Tensor], examples: Tensor, columns: Tensor
    ) -> dict[str, Tensor]:
        def run(weights: dict[str, Tensor], example: Tensor) -> Tensor:
            network, inputs = self._curvature.anchor, example[None].clone()
            outputs: Tensor = call_with(network, weights, inputs)
            return outputs.reshape(columns.shape[2:])  # A `squeeze()` may have dropped the batch.

        def of_example(example: Tensor, vectors: Tensor) -> dict[str, Tensor]:
            pull_back = torch.func.vjp(lambda weights: run(weights, example), parameters)[1]
            (gradients,) = torch.vmap(pull_back)(vectors)
            return {name: widened(g).square().sum(0) for name, g in gradients.items()}

        if self._can_vmap:
            try:
                each = torch.vmap(of_example, in_dims=(0, 1))(examples, columns)
                return {name: values.sum(0) for name, values in each.items()}
            except RuntimeError as error:
                if is_interruption(error):
                    raise
                # Recurrent layers, and branches on a tensor's values. The loop repeats real faults.
                self._can_vmap = False
        watched = {name: tensor.detach().requires_grad_() for name, tensor in parameters.items()}
        totals = {name: torch.zeros_like(self.sums[name]) for name in parameters}
        for example, vectors in zip(examples, columns.unbind(1), strict=True):
            outputs = run(watched, example)
            for column in vectors if outputs.requires_grad else ():
                gradients = torch.autograd.grad(
                    outputs, list(watched.values()), column, retain_graph=True, allow_unused=True
                )
                for total, g in zip(totals.values(), gradients, strict=True):
                    if g is not None:
                        total += double(g.to_dense()).square()
        return totals
