"""Drawing inputs from a mixture. `__init__.py` describes the model and its state."""

from functools import partial

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import Unsupported
from fsdbench.estimators.basics.precision import wide
from fsdbench.estimators.core.interface import Context, State
from fsdbench.estimators.core.sampled import Probe
from fsdbench.estimators.mixture.quantiles import apply_quantiles
from fsdbench.estimators.mixture.sizes import dequantize
from fsdbench.estimators.mixture.subspace import Frame
from fsdbench.estimators.mixture.texture import apply_texture
from fsdbench.estimators.networks.running import forward
from fsdbench.estimators.statistics.calibration import drawn_uncertainty, weighted_probe
from fsdbench.estimators.statistics.sampling import stratified

# Numbers to hold at a time: of gathered factors, and of images whose texture is worked on.
_PIECE = 2**22


def expand(state: State, context: Context) -> State:
    """The state with real numbers for its bytes, and with `basis` and `residual` in data units."""
    dtype = wide(context.dtype)
    unit = Frame(state["origin"].to(dtype), state["exponent"]).unit
    return state | {
        "basis": dequantize(state, "basis", dtype).mul_(unit),
        "residual": dequantize(state, "residual", dtype).mul_(unit),
        "components": dequantize(state, "components", dtype),
    }


def draw_probe(expanded: State, anchor: nn.Module, samples: int, context: Context) -> Probe:
    """With weights, if the state has them. Mirrored pairs stay whole, which lowers the noise."""
    draw = partial(plain_probe, expanded, anchor, context=context)
    return weighted_probe(expanded, draw, samples, context, together=2)


@torch.no_grad()
def plain_probe(expanded: State, anchor: nn.Module, samples: int, context: Context) -> Probe:
    inputs = draw_inputs(expanded, samples, context).to(context.dtype)
    outputs = forward(anchor, inputs)
    if outputs.isnan().any():
        raise Unsupported(
            "The anchor gives NaN on drawn inputs, which can leave the data's range. Does it "
            "take a root or a logarithm of them? Use balanced."
        )
    return Probe(inputs, outputs)


def uncertainty_of_draws(state: State, anchor: nn.Module, context: Context) -> Tensor:
    return drawn_uncertainty(partial(plain_probe, expand(state, context), anchor), anchor, context)


def draw_inputs(
    expanded: State, samples: int, context: Context, gains: Tensor | None = None
) -> Tensor:
    """Each component gets its share of the draws, in pairs that mirror each other in its mean.

    Whatever is odd in the noise cancels within a pair. `gains` is (2, q), and scales the means and
    the deviations from them along each direction.
    """
    basis, components = expanded["basis"], expanded["components"]
    groups = stratified(expanded["share"], -(-samples // 2), context)
    rows = max(1, _PIECE // components[0].numel())
    weights = context.normal(len(groups), 1, components.shape[1] - 2).split(rows)
    factored = [
        w @ components.index_select(0, ks)[:, 2:]
        for w, ks in zip(weights, groups.split(rows), strict=True)
    ]
    within = torch.cat(factored)[:, 0] + components[groups, 1] * context.normal(
        len(groups), len(basis)
    )
    centres = components[groups, 0]
    if gains is not None:
        centres, within = centres * gains[0], within * gains[1]
    offsets = context.normal(len(groups), basis.shape[1]).mul_(expanded["residual"])
    offsets = offsets * expanded["roughness"][groups, None] + within @ basis
    means = (centres @ basis).add_(expanded["origin"].flatten())
    inputs = torch.stack([means + offsets, means - offsets], 1).flatten(0, 1)
    if samples % 2:  # Any row may be the one to go, so that no component is favoured.
        order = torch.randperm(len(inputs), generator=context.generator, device=context.device)
        inputs = inputs[order[1:]]
    inputs = inputs.reshape(samples, *expanded["origin"].shape)
    if "quantiles/values" in expanded:
        return apply_quantiles(expanded, inputs, context)
    if "texture/field" not in expanded:
        return inputs
    pieces = inputs.split(max(1, _PIECE // inputs[0].numel()))
    return torch.cat([apply_texture(expanded, piece, context) for piece in pieces])
