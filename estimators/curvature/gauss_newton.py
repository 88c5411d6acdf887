"""The ingredients of G = mean JᵀHJ (equation 3), layer by layer.

For a layer s = Wa + b, one example's Jacobian of vᵀz is Σ gaᵀ over the positions, with
g = ∂(vᵀz)/∂s. So backward passes over the columns v of H's root give all that EWC and K-FAC need.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import Unsupported, warn
from fsdbench.estimators.basics.options import Count
from fsdbench.estimators.core.interface import Cache, Context, Estimator, State
from fsdbench.estimators.curvature.detached import detached, differentiable, marked
from fsdbench.estimators.curvature.layers import Layer
from fsdbench.estimators.curvature.taps import MAX_VALUES, Tapped, open_trace
from fsdbench.estimators.inputs.batches import Batches

MAX_EXACT_OUTPUTS = 1024
DEFAULT_PROBES = 32

_BATCHED_COLUMNS = 32
_MANY_OUTPUTS = 256


@dataclass(frozen=True)
class CurvatureEstimator(Estimator):
    """Base for the quadratics ½ ΔθᵀGΔθ.

    They make no claim to keep no example. An exact G shows an outlier, a rare token, and the one
    example for which a unit is on.
    """

    wide_state = True
    blind_to_activations = True
    is_local = True
    paper_datapoints = 0

    probes: Count | None = None
    """Random backward passes per example, in place of one per output. None: 32, above 1,024."""

    def prepare(self, state: State, anchor: nn.Module, context: Context) -> Cache:
        return {"detached": marked(state)}


class Curvature(Tapped):
    """An anchor's a and g, for the columns of a distance's Hessian.

    A matrix that one linear layer or convolution has to itself is `factored`, if neither factor
    has more than `max_entries` entries. Any other layer is kept only if each example's gradient
    follows from its a and g. What remains is left to `others`.
    """

    def __init__(
        self,
        anchor: nn.Module,
        sample: Tensor,
        context: Context,
        probes: int | None,
        max_entries: int = 0,
    ) -> None:
        if not context.distance.provides("hessian_root"):
            raise Unsupported(
                f"This estimator needs a Hessian, and the {context.distance.name!r} distance "
                "has no hessian_root."
            )
        traced = open_trace(anchor, sample)
        super().__init__(anchor, traced)
        self.distance, self._context = context.distance, context
        self.outputs = traced.outputs[0].numel()
        self.probes = _choose_probes(probes, self.outputs)
        """None: exact."""
        plain = [
            layer
            for layer in self.layers
            if layer.kind in ("linear", "convolution")
            and all(self.uses[name] == 1 for name in layer.parameters)
        ]
        self.oversized = {one.weight for one in plain if self._largest_factor(one) > max_entries}
        self.factored = [layer for layer in plain if layer.weight not in self.oversized]
        by_weight = defaultdict(list)
        for layer in self.layers:
            by_weight[layer.weight].append(layer)
        self.layers = [
            layer
            for layer in self.layers
            if layer in self.factored or self._has_example_gradients(by_weight[layer.weight])
        ]
        covered = {name for layer in self.layers for name in layer.parameters}
        self.others = [n for n in differentiable(anchor, traced.sample) if n not in covered]
        self.detached = detached(anchor, traced)
        # Between dense layers, many columns share a backward pass. Convolutions gain nothing by it.
        self._chunk = _BATCHED_COLUMNS if all(layer.dense for layer in self.layers) else 1

    def input_width(self, layer: Layer) -> int:
        """Of a linear layer's or a convolution's a, with a 1 for the bias."""
        return self.parameters[layer.weight].numel() // layer.width + (layer.bias is not None)

    def s_is_hessian(self, layer: Layer) -> bool:
        """The last layer's S is H itself, which needs no probes if it has a closed form."""
        closed = any(map(self.distance.provides, ("half_squared_error", "_add_hessians")))
        return layer.last and self.probes is not None and closed

    def s_is_diagonal(self, layer: Layer) -> bool:
        return self.s_is_hessian(layer) and self.distance.provides("half_squared_error")

    def _largest_factor(self, layer: Layer) -> int:
        outputs = 1 if self.s_is_diagonal(layer) else layer.width // layer.groups
        return layer.groups * max(self.input_width(layer), outputs) ** 2

    def _has_example_gradients(self, layers: list[Layer]) -> bool:
        """For all the layers with one weight. Only embeddings may share it, with one head."""
        if len(layers) != self.uses[layers[0].weight] or any(
            layer.order is None or (layer.bias is not None and self.uses[layer.bias] > 1)
            for layer in layers
        ):
            return False
        heads = [(layer.kind, layer.transposed) for layer in layers if layer.kind != "embedding"]
        return len(layers) == 1 or heads in ([], [("linear", False)])

    def pieces(self, data: Batches, columns: int | None = None) -> Iterator[Tensor]:
        return super().pieces(data, columns or min(self._chunk, self.probes or self.outputs))

    def columns(self, outputs: Tensor, chunk: int = _BATCHED_COLUMNS) -> Iterator[Tensor]:
        if self.probes is None:
            return self.distance.hessian_root(outputs, chunk)
        return self.distance.hessian_probes(outputs, self.probes, self._context.generator, chunk)

    def signals(self, inputs: Tensor) -> tuple[Tensor, list[Tensor], Iterator[list[Tensor]]]:
        """The outputs; each layer's a; and, a chunk of columns at a time, each layer's g."""
        outputs, activations, zeros = self.run(inputs)
        return outputs.detach(), activations, self._gradients(outputs, zeros)

    def _gradients(self, outputs: Tensor, zeros: list[Tensor]) -> Iterator[list[Tensor]]:
        if not (zeros and outputs.requires_grad):
            return
        passes = (
            self.backward(outputs, zeros, columns, batched=self._chunk > 1)
            for columns in self.columns(outputs.detach(), self._chunk)
        )
        if self._chunk > 1 or not self.matrices.takes_tokens:
            yield from passes
            return
        # A pass has few tokens for the size of the sums, so several are added to them at once.
        together = max(1, MAX_VALUES // sum(zero.numel() for zero in zeros))
        while held := list(islice(passes, min(together, _BATCHED_COLUMNS))):
            joined = [torch.cat(each) for each in zip(*held, strict=True)]
            held.clear()
            yield joined


def backward_passes(probes: int | None, outputs: int) -> int:
    """What the curvature takes for each example."""
    return min(outputs, probes or (outputs if outputs <= MAX_EXACT_OUTPUTS else DEFAULT_PROBES))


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
