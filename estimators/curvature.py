"""The ingredients of G = mean JᵀHJ (equation 3), layer by layer.

For a dense layer s = Wa + b, one example's Jacobian of vᵀz is gaᵀ, with g = ∂(vᵀz)/∂s. So one
batched backward pass over the columns v of H's root gives all that EWC and K-FAC need.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fsdbench.estimators.distances import Distance
from fsdbench.estimators.errors import Unsupported
from fsdbench.estimators.footprint import tensors_in
from fsdbench.estimators.tracing import argument, trace


@dataclass(frozen=True)
class DenseLayer:
    """The parameter names of one `linear` call."""

    weight: str
    bias: str | None


def dense_layers(anchor: nn.Module, inputs: Tensor) -> list[DenseLayer]:
    """The `linear` calls that see one row per example, and whose parameters serve nothing else."""
    names = {id(parameter): name for name, parameter in anchor.named_parameters()}
    calls = trace(anchor, inputs).calls
    uses = Counter(id(tensor) for call in calls for tensor in tensors_in([call.args, call.kwargs]))
    layers = []
    for call in calls:
        if call.function is not functional.linear or not call.live:
            continue
        a, weight, bias = map(call.argument, range(3), ("input", "weight", "bias"))
        own = [id(tensor) for tensor in (weight, bias) if tensor is not None]
        if (a.ndim, weight.ndim, len(a)) == (2, 2, len(inputs)) and all(
            key in names and uses[key] == 1 for key in own
        ):
            layers.append(DenseLayer(names[id(weight)], names.get(id(bias))))
    return layers


def other_parameters(anchor: nn.Module, layers: list[DenseLayer]) -> dict[str, Tensor]:
    covered = {name for layer in layers for name in (layer.weight, layer.bias)}
    return {name: tensor for name, tensor in anchor.named_parameters() if name not in covered}


def layer_signals(
    anchor: nn.Module, layers: list[DenseLayer], inputs: Tensor, distance: Distance
) -> tuple[list[Tensor], Iterator[list[Tensor]]]:
    """Each layer's a, (rows, in); and chunk by chunk each layer's g, (columns, rows, out)."""
    parameters = dict(anchor.named_parameters())
    taps = _Taps({id(parameters[layer.weight]) for layer in layers})
    with taps:
        outputs = anchor(inputs.clone())
    if len(taps.seen) != len(layers):
        raise Unsupported("The network calls different layers for different inputs.")

    def gradients() -> Iterator[list[Tensor]]:
        if not outputs.requires_grad:
            return
        zeros = [zero for _, zero in taps.seen]
        for columns in distance.hessian_root(outputs.detach()):
            found = torch.autograd.grad(
                outputs, zeros, columns, retain_graph=True, is_grads_batched=True, allow_unused=True
            )
            yield [
                zero.new_zeros(1, *zero.shape) if g is None else g
                for g, zero in zip(found, zeros, strict=True)
            ]

    return [a for a, _ in taps.seen], gradients()


def widened(tensor: Tensor) -> Tensor:
    """At least float32, for products within a batch. Batches are then summed in float64."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class _Taps(TorchFunctionMode):
    """Adds a zero to each layer's result. Its gradient is g, whatever happens in place later."""

    def __init__(self, weights: set[int]) -> None:
        super().__init__()
        self._weights = weights
        self.seen: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func is functional.linear and id(argument(args, kwargs, 1, "weight")) in self._weights:
            zero = torch.zeros_like(result, requires_grad=True)
            self.seen.append((argument(args, kwargs, 0, "input").detach().clone(), zero))
            return result + zero
        return result
