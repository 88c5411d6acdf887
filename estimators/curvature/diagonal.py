"""The exact diagonal of G = mean JᵀHJ: each example's gradient of vᵀz, squared and summed.

A gradient sums over positions and over a parameter's uses before it is squared.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fsdbench.estimators.basics.errors import is_interruption
from fsdbench.estimators.basics.precision import add_to, double, double_zeros, widened
from fsdbench.estimators.curvature.gauss_newton import Curvature
from fsdbench.estimators.curvature.layers import Layer
from fsdbench.estimators.curvature.taps import MAX_VALUES
from fsdbench.estimators.networks.running import call_with

# Per-example gradients of a layer are formed about this many numbers at a time, to stay in cache.
_BLOCK = 2**19

_Signals = tuple[Tensor, Tensor]


def add_squares(total: Tensor, a: Tensor, g: Tensor) -> Tensor:
    """Add (Σ gaᵀ)² for each example and column to `total`, of shape ([groups,] out, in).

    Returns the like sum of (Σ g)², which is a bias's.
    """
    if a.shape[-2] == 1:
        # With one position, the square of gaᵀ is g²(a²)ᵀ: no example needs its own gradient.
        first, *others = g.squeeze(-2).unbind()
        g_squared = first.square()
        for column in others:  # Squaring all at once would leave the cache.
            g_squared.addcmul_(column, column)
        add_to(total, g_squared.mT @ a.squeeze(-2).square())
        return g_squared.sum(-2)
    height = max(1, _BLOCK // total[..., 0, :].numel())
    for band, g_band in zip(total.split(height, -2), g.split(height, -1), strict=True):
        squares, rows = a.new_zeros(band.shape), max(1, _BLOCK // band.numel())
        for column in g_band:
            for g_part, a_part in zip(column.split(rows, -3), a.split(rows, -3), strict=True):
                each = g_part.mT @ a_part
                if rows == 1:
                    squares.addcmul_(each.squeeze(-3), each.squeeze(-3))
                else:
                    squares += each.square_().sum(-3)
        add_to(band, squares)
    return g.sum(-2).square().sum((0, -2))


class _WithPaddingRows(TorchFunctionMode):
    """Autograd hides an embedding's `padding_idx` row, though the outputs may depend on it."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is functional.embedding:  # It hands on all its options by name.
            kwargs = (kwargs or {}) | {"padding_idx": None}
        return func(*args, **(kwargs or {}))


class Diagonal:
    """Sums over the examples for the named parameters, in float64."""

    def __init__(self, curvature: Curvature, names: Iterable[str]) -> None:
        self._curvature = curvature
        parameters = curvature.parameters
        self.sums = {
            name: double_zeros(parameters[name], *parameters[name].shape) for name in names
        }
        self._can_vmap = True

    def add_layers(self, activations: list[Tensor], gradients: list[Tensor]) -> None:
        """From the a and g of all the curvature's layers."""
        lookups: defaultdict[str, list[_Signals]] = defaultdict(list)
        heads: dict[str, _Signals] = {}
        for layer, a, g in zip(self._curvature.layers, activations, gradients, strict=True):
            if layer.weight not in self.sums:
                continue
            if layer.kind == "embedding":
                lookups[layer.weight].append((a, g))
            else:
                self._add_layer(layer, a, g)
                heads[layer.weight] = a, g
        for name, uses in lookups.items():
            ids, g = (torch.cat(each, -2) for each in zip(*uses, strict=True))
            self._add_table(self.sums[name], ids.squeeze(-1).long(), g, heads.get(name))

    def _add_layer(self, layer: Layer, a: Tensor, g: Tensor) -> None:
        total = self.sums[layer.weight]
        if layer.kind == "elementwise":
            add_to(total, (g * a).sum(2).square().sum((0, 1)).reshape(total.shape))
            bias = g.sum(2).square().sum((0, 1))
        else:
            matrix = total.T if layer.transposed else total.view(*a.shape[:-3], g.shape[-1], -1)
            bias = add_squares(matrix, a, g)
        if layer.bias is not None:
            add_to(self.sums[layer.bias], bias.reshape(self.sums[layer.bias].shape))

    @staticmethod
    def _add_table(total: Tensor, ids: Tensor, g: Tensor, head: _Signals | None) -> None:
        """An example's gradient is E + H, from the lookups and from a tied head.

        `_add_layer` adds H². The rest, E(E + 2H), is zero but in the rows of the example's tokens.
        """
        offsets = len(total) * torch.arange(len(ids), device=ids.device)[:, None]
        pairs, places = (ids + offsets).flatten().unique(return_inverse=True)
        flat = g.flatten(1, 2)
        by_pair = flat.new_zeros(len(g), len(pairs), g.shape[-1]).index_add_(1, places, flat)
        factor = by_pair[:, places]
        if head is not None:
            a, g_head = head
            factor += 2 * (g_head.take_along_dim(ids[None, :, None], -1).mT @ a).flatten(1, 2)
        total.index_add_(0, ids.flatten().to(total.device), double((flat * factor).sum(0)))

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
            with _WithPaddingRows():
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
            if not outputs.requires_grad:
                continue
            for column in vectors:
                gradients = torch.autograd.grad(
                    outputs, list(watched.values()), column, retain_graph=True, allow_unused=True
                )
                for total, g in zip(totals.values(), gradients, strict=True):
                    if g is not None:
                        total += double(g.to_dense()).square()
        return totals
