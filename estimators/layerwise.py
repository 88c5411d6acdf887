"""Each layer's own output error on the anchor's inputs to it, as in GPTQ, MEMIT and RegMean.

The estimate is ½ Σ tr(ΔW C ΔWᵀ) over the layers, with the bias joined to the weight. C is the mean
over examples of Σ [a, 1][a, 1]ᵀ over the positions. So a term is the Euclidean FSD of one layer
taken alone. What later layers make of its error plays no part, and nor does the distance.

A normalization is a layer with a 2 × 2 C for each channel, and an embedding's C is diagonal, with
the tokens' counts. A tied weight has a term for each use. Any other use has C = I. That would
be wrong for a matrix that multiplies the data, so a change in such a one is refused. The state:

    C/<weight>|<bias>    (in, in), or (groups or channels, in, in)
    D/<parameter>        (tokens, 1) for an embedding, and () where C = I
    unseen/<matrix>      empty
"""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import Unsupported
from fsdbench.estimators.basics.precision import add_to, double_zeros, wide
from fsdbench.estimators.core.interface import Context, Estimator, State, register, under
from fsdbench.estimators.curvature.detached import influential
from fsdbench.estimators.curvature.factors import (
    add_upper,
    block_of,
    diagonal_terms,
    key_of,
    mirror,
    with_ones,
)
from fsdbench.estimators.curvature.layers import Layer, Positions
from fsdbench.estimators.curvature.quadratic import quadratic_form
from fsdbench.estimators.curvature.taps import Tapped, open_trace
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.networks.displacement import displacement, unequal
from fsdbench.estimators.networks.running import plain_attention
from fsdbench.estimators.statistics.moments import require_matrix_fits


@register("layerwise")
@dataclass(frozen=True)
class Layerwise(Estimator):
    """The sum of each layer's own output error, from its inputs' second moment."""

    version = 1
    wide_state = True
    blind_to_activations = True
    paper_datapoints = 0

    def summarize(self, anchor: nn.Module, data: Batches, context: Context) -> State:
        with plain_attention():
            tapped = _read(anchor, data)
            sums: State = {}
            for inputs in tapped.pieces(data):
                counted = _counted_inputs(tapped, inputs, tapped.skips_positions(data), context)
                for layer, a in zip(tapped.layers, counted, strict=True):
                    _add(sums, layer, a, tapped.parameters[layer.weight])
        for key, total in sums.items():
            total = mirror(total) if key.startswith("C/") else total
            sums[key] = total.div_(tapped.count).to(wide(context.dtype))
        for name in tapped.others:
            sums[f"D/{name}"] = sums.get(f"D/{name}", 0) + torch.ones((), dtype=wide(context.dtype))
            if name in tapped.matrices.products:
                sums[f"unseen/{name}"] = torch.zeros(0, dtype=torch.uint8)
        return sums

    def estimate(
        self, state: State, anchor: nn.Module, model: nn.Module, context: Context
    ) -> Tensor:
        steps = displacement(anchor, model)
        for name in under("unseen/", state):
            if unequal(steps[name], torch.zeros_like(steps[name])):
                raise Unsupported(
                    f"{name!r} has changed, and layerwise cannot see what it multiplies: it serves "
                    "no linear layer, convolution or table as it is. Use ewc or coreset, or keep "
                    "that matrix frozen."
                )
        moments = sorted(under("C/", state).items())
        terms = [quadratic_form(block_of(steps, key, moment), moment) for key, moment in moments]
        return torch.stack(terms + diagonal_terms(state, steps)).sum() / 2


def _read(anchor: nn.Module, data: Batches) -> Tapped:
    traced = open_trace(anchor, data.sample())
    tapped, needed = Tapped(anchor, traced), influential(anchor, traced)
    covered = Counter(name for layer in tapped.layers for name in layer.parameters)
    tapped.layers = [layer for layer in tapped.layers if layer.weight in needed]
    tapped.others = [name for name in needed if covered[name] < tapped.uses[name]]
    return tapped


def _counted_inputs(tapped: Tapped, inputs: Tensor, skips: bool, context: Context) -> list[Tensor]:
    """Each layer's a, as ([groups,] rows × P, in). Finding the padding takes a backward pass."""
    with torch.set_grad_enabled(skips):
        outputs, activations, zeros = tapped.run(inputs)
    positions = Positions(tapped.layers)
    if zeros and outputs.requires_grad:
        column = context.normal(1, *outputs.shape).to(outputs.dtype)
        positions.add(tapped.backward(outputs, zeros, column))
    return list(map(positions.counted, tapped.layers, activations))


def _add(sums: State, layer: Layer, a: Tensor, weight: Tensor) -> None:
    if layer.kind == "embedding":
        counts = a.flatten().bincount(minlength=len(weight))[:, None]
        add_to(sums.setdefault(f"D/{layer.weight}", double_zeros(weight, len(weight), 1)), counts)
        return
    a, key = with_ones(a.T[..., None] if layer.kind == "elementwise" else a, layer), key_of(layer)
    if f"C/{key}" not in sums:
        shape = torch.Size([*a.shape[:-2], a.shape[-1], a.shape[-1]])
        require_matrix_fits(shape.numel(), f"The second moment of {layer.weight!r}", "Use ewc.")
        sums[f"C/{key}"] = double_zeros(weight, *shape)
    add_upper(sums[f"C/{key}"], a)
