"""The ingredients of G = mean JᵀHJ (equation 3), layer by layer.

For a layer s = Wa + b, one example's Jacobian of vᵀz is Σ gaᵀ over the positions, with
g = ∂(vᵀz)/∂s. So backward passes over the columns v of H's root give all that EWC and K-FAC need.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fsdbench.estimators.basics.errors import Unsupported, warn
from fsdbench.estimators.basics.footprint import tensors_in
from fsdbench.estimators.basics.options import Count
from fsdbench.estimators.basics.precision import widened
from fsdbench.estimators.core.interface import Cache, Context, Estimator, State
from fsdbench.estimators.curvature.detached import detached, differentiable, marked
from fsdbench.estimators.curvature.layers import Layer, find_layers
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.networks.handling import two_or_more
from fsdbench.estimators.tracing.calls import Trace, batch_axes, trace, values_read
from fsdbench.estimators.tracing.operations import CONVOLUTIONS

MAX_EXACT_OUTPUTS = 1024
DEFAULT_PROBES = 32
MAX_VALUES = 2**25
"""The most numbers of activations and their gradients to hold at once."""

_BATCHED_COLUMNS = 32
_MANY_OUTPUTS = 256


@dataclass(frozen=True)
class CurvatureEstimator(Estimator):
    """Base for the quadratics ½ ΔθᵀGΔθ."""

    keeps_examples = False
    wide_state = True
    blind_to_activations = True

    probes: Count | None = None
    """Random backward passes per example, in place of one per output. None: 32, above 1,024."""

    def prepare(self, state: State, anchor: nn.Module, context: Context) -> Cache:
        return {"detached": marked(state)}


class Curvature:
    """An anchor, read once, and its a and g on any inputs.

    With `by_example`, a layer counts only if its a and g can be told apart by example.
    """

    def __init__(
        self,
        anchor: nn.Module,
        sample: Tensor,
        context: Context,
        probes: int | None,
        by_example: bool,
    ) -> None:
        if not context.distance.provides("hessian_root"):
            raise Unsupported(
                f"This estimator needs a Hessian, and the {context.distance.name!r} distance "
                "has no hessian_root."
            )
        self.anchor, self._context = anchor, context
        self.parameters = dict(anchor.named_parameters())
        traced = trace(anchor, sample)
        self.layers = [
            layer
            for layer in find_layers(anchor, traced, batch_axes(anchor, traced))
            if layer.batch_first or not (by_example or layer.kind == "normalization")
        ]
        connected = differentiable(anchor, traced.sample)
        covered = {name for layer in self.layers for name in (layer.weight, layer.bias)}
        self.others = [name for name in connected if name not in covered]
        """The parameters that affect the outputs, and belong to none of the layers."""
        self.detached = detached(anchor, traced)
        self._uses = Counter(id(tensor) for call in traced.calls for tensor in call.given)
        self._where = {id(tensor): call.where for call in traced.calls for tensor in call.given}
        self.outputs = traced.outputs[0].numel()
        self.probes = _choose_probes(probes, self.outputs)
        """None: exact."""
        self.size = _row_size(traced)
        """Numbers held for one example and one column."""
        self.count = 0
        """The rows that `pieces` has given."""
        # Between dense layers, many columns share a backward pass. Convolutions gain nothing by it.
        self._chunk = _BATCHED_COLUMNS if all(layer.dense for layer in self.layers) else 1

    def where(self, parameter: str) -> str:
        return self._where.get(id(self.parameters[parameter]), "its forward")

    def pieces(self, data: Batches) -> Iterator[Tensor]:
        """The inputs, as many at a time as the budget allows, and never one alone."""
        columns = min(self._chunk, self.probes or self.outputs)
        rows, held = max(2, MAX_VALUES // (self.size * columns)), None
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

    def columns(self, outputs: Tensor, chunk: int = _BATCHED_COLUMNS) -> Iterator[Tensor]:
        distance = self._context.distance
        if self.probes is None:
            return distance.hessian_root(outputs, chunk)
        return distance.hessian_probes(outputs, self.probes, self._context.generator, chunk)

    def signals(self, inputs: Tensor) -> tuple[Tensor, list[Tensor], Iterator[list[Tensor]]]:
        """The outputs; each layer's a; and, a chunk of columns at a time, each layer's g."""
        taps = _Taps({id(self.parameters[layer.weight]): layer for layer in self.layers})
        with taps:
            outputs = self.anchor(inputs.clone())
        for name, parameter in self.parameters.items():
            if name not in self.others and taps.uses[id(parameter)] != self._uses[id(parameter)]:
                raise Unsupported(
                    f"The network calls different layers for different inputs: {name!r} is used "
                    f"{self._uses[id(parameter)]} times for some, {taps.uses[id(parameter)]} for "
                    "others."
                )
        activations = [taps.seen[layer][0] for layer in self.layers]
        zeros = [taps.seen[layer][1] for layer in self.layers]
        return outputs.detach(), activations, self._gradients(outputs, zeros)

    def _gradients(self, outputs: Tensor, zeros: list[Tensor]) -> Iterator[list[Tensor]]:
        if not (zeros and outputs.requires_grad):
            return
        batched = self._chunk > 1
        for columns in self.columns(outputs.detach(), self._chunk):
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
                g = zero.new_zeros(1, *zero.shape) if g is None else g if batched else g[None]
                weight = self.parameters[layer.weight]
                width = weight.numel() if layer.kind == "normalization" else len(weight)
                gradients.append(layer.gradients(widened(g), width))
            yield gradients


def _choose_probes(asked: int | None, outputs: int) -> int | None:
    if asked is not None:
        return asked if asked < outputs else None
    if outputs <= MAX_EXACT_OUTPUTS:
        if outputs > _MANY_OUTPUTS:
            warn(
                f"The exact curvature takes a backward pass for each of {outputs:,} outputs. Set "
                f"probes={DEFAULT_PROBES} for an estimate from that many, or probes={outputs} to "
                "accept the cost."
            )
        return None
    warn(
        f"The network has {outputs:,} outputs, so its curvature is estimated from "
        f"{DEFAULT_PROBES} random probes per example. Set probes={outputs} for the exact one, or "
        f"probes={DEFAULT_PROBES} to accept this."
    )
    return DEFAULT_PROBES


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

    def __init__(self, layers: dict[int, Layer]) -> None:
        super().__init__()
        self._layers = layers
        self.seen: dict[Layer, tuple[Tensor, Tensor]] = {}
        self.uses: Counter[int] = Counter()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        given = [id(tensor) for tensor in values_read(func, args, kwargs)]
        self.uses.update(given)
        for layer in (self._layers[key] for key in given if key in self._layers):
            if layer not in self.seen:
                zero = torch.zeros_like(result, requires_grad=True)
                self.seen[layer] = widened(layer.inputs(func, args, kwargs)), zero
                return result + zero
        return result
