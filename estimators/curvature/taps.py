"""Running an anchor so that each layer's inputs, and the gradients at its result, can be read."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fsdbench.estimators.basics.errors import Unsupported
from fsdbench.estimators.basics.footprint import tensors_in
from fsdbench.estimators.basics.precision import widened
from fsdbench.estimators.curvature.attention import opened_attention
from fsdbench.estimators.curvature.layer_search import find_layers, is_idle, read_by
from fsdbench.estimators.curvature.layers import Layer
from fsdbench.estimators.curvature.matrices import Matrices
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.networks.handling import two_or_more
from fsdbench.estimators.tracing.calls import Trace, trace, values_read
from fsdbench.estimators.tracing.operations import CONVOLUTIONS

MAX_VALUES = 2**25
"""The most numbers of activations and their gradients to hold at once."""


def open_trace(anchor: nn.Module, sample: Tensor) -> Trace:
    """A trace that shows the calls within attention layers."""
    with opened_attention(anchor):
        return trace(anchor, sample)


class Tapped:
    """An anchor, read once from its `open_trace`, and its layers' a and g on any inputs."""

    def __init__(self, anchor: nn.Module, traced: Trace) -> None:
        self.anchor, self.parameters = anchor, dict(anchor.named_parameters())
        with opened_attention(anchor):
            self.layers = find_layers(anchor, traced)
        reads = Counter(id(tensor) for call in traced.calls for tensor in read_by(call))
        self.uses = {name: reads[id(parameter)] for name, parameter in self.parameters.items()}
        """How many calls read each parameter."""
        self.others: list[str] = []
        """The parameters that the layers do not account for. Their uses may vary."""
        self.matrices = Matrices(anchor, traced)
        self.size = _row_size(traced)
        """Numbers held for one example and one column."""
        self.count = 0
        """The rows that the latest `pieces` has given."""

    def skips_positions(self, data: Batches) -> bool:
        """Whether to leave out the positions that no gradient reaches, as none reaches padding.

        A network of tokens may mask them by itself, with no sign of it in the data.
        """
        return data.may_have_padding or self.matrices.takes_tokens

    def pieces(self, data: Batches, columns: int = 1) -> Iterator[Tensor]:
        """The inputs, as many at a time as the budget allows, and never one alone."""
        rows, held, self.count = max(2, MAX_VALUES // (self.size * columns)), None, 0
        for piece in (piece for inputs, _ in data for piece in inputs.split(rows)):
            if held is not None and len(piece) == 1:
                piece = torch.cat([held, piece])
            elif held is not None:
                self.count += len(held)
                yield held
            held = piece
        if held is not None:
            held = two_or_more(held)
            self.count += len(held)
            yield held

    def run(self, inputs: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """The outputs, each layer's a, and the zeros whose gradients are the layers' g."""
        places = {(id(self.parameters[layer.weight]), layer.use): layer for layer in self.layers}
        with opened_attention(self.anchor), _Taps(places, len(inputs)) as taps:
            outputs = self.anchor(inputs.clone())
        for name, parameter in self.parameters.items():
            if name not in self.others and taps.uses[id(parameter)] != self.uses[name]:
                raise Unsupported(
                    f"The network calls different layers for different inputs: {name!r} is used "
                    f"{self.uses[name]} times for some, {taps.uses[id(parameter)]} for others."
                )
        seen = [taps.seen[layer] for layer in self.layers]
        return outputs, [a for a, _ in seen], [zero for _, zero in seen]

    def backward(
        self, outputs: Tensor, zeros: list[Tensor], columns: Tensor, batched: bool = False
    ) -> list[Tensor]:
        """Each layer's g. Unless `batched`, there is one column."""
        found = torch.autograd.grad(
            outputs,
            zeros,
            columns if batched else columns[0],
            retain_graph=True,
            is_grads_batched=batched,
            allow_unused=True,
        )
        gradients = []
        for layer, g, zero in zip(self.layers, found, zeros, strict=True):
            if g is None:
                g = zero.new_zeros(len(columns), *zero.shape)
            elif not batched:
                g = g[None]
            gradients.append(layer.arranged(widened(g), len(outputs)))
        return gradients


def _row_size(traced: Trace) -> int:
    """Activations and patches. Inputs that are merely reshaped are not counted."""
    total = 0
    for call in traced.calls:
        if call.live and call.learned:
            total += sum(tensor.numel() for tensor in tensors_in(call.result))
        if call.live and call.name in CONVOLUTIONS:
            weight = call.argument(1, "weight")
            groups = call.argument(6, "groups") or 1
            total += call.result.numel() // len(weight) * weight[0].numel() * groups
    return max(1, total // len(traced.inputs))


class _Taps(TorchFunctionMode):
    """Adds a zero to each layer's result. Its gradient is g, whatever happens in place later."""

    def __init__(self, layers: dict[tuple[int, int], Layer], rows: int) -> None:
        super().__init__()
        self._layers, self._rows = layers, rows
        self.seen: dict[Layer, tuple[Tensor, Tensor]] = {}
        self.uses: Counter[int] = Counter()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if is_idle(func, args, result):
            return result
        given = [id(tensor) for tensor in values_read(func, args, kwargs)]
        places = [(key, self.uses[key]) for key in given]
        self.uses.update(given)
        layer = next((self._layers[place] for place in places if place in self._layers), None)
        if layer is None:
            return result
        if layer.broadcast:
            result = result.expand(self._rows, *result.shape[-layer.broadcast :])
        if layer.input_at is None:
            a = layer.arranged(torch.ones_like(result)[None], self._rows)[0]
        else:
            a = layer.inputs(func, args, kwargs, self._rows)
        zero = torch.zeros_like(result, requires_grad=True)
        self.seen[layer] = widened(a), zero
        return result + zero
