"""Ours: inputs from a low-rank Gaussian mixture, through both real networks.

A draw from component k is

    x = origin + 2^exponent ⊙ ((μₖ + ε₁Fₖ + ε₂ ⊙ σₖ) B + ρₖ ε₃ ⊙ τ),    ε ~ N(0, I).

All K components lie in the span of q directions B, so each costs multiples of q, not of the d
input values. The state, in which the first three take a byte a value:

    basis         (q, d)              B
    components    (K, 2 + rank, q)    μ, σ and the factors F
    residual      (d,)                τ: the standard deviations that B leaves
    roughness     (K,)                ρ
    share         (K,)
    origin, exponent                  see `subspace.Frame`; and for CNNs, the state of `texture`
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fsdbench.estimators.batches import Batches
from fsdbench.estimators.errors import FsdError, Unsupported
from fsdbench.estimators.examples import choose_coreset
from fsdbench.estimators.interface import Cache, Context, State
from fsdbench.estimators.mixture_fit import fit_mixture
from fsdbench.estimators.mixture_sizes import Shape, choose_sizes
from fsdbench.estimators.networks import forward
from fsdbench.estimators.options import require_positive
from fsdbench.estimators.precision import wide
from fsdbench.estimators.quantized import UNIT_NBYTES, dequantize
from fsdbench.estimators.registry import register
from fsdbench.estimators.sampled import Probe, SampledEstimator
from fsdbench.estimators.strata import Classes, stratified
from fsdbench.estimators.subspace import Frame
from fsdbench.estimators.texture import apply_texture, fit_texture, texture_nbytes, wants_texture

# Numbers to hold at a time: of gathered factors, and of images whose texture is worked on.
_PIECE = 2**22
_LEAST_TEXTURE_ROWS = 64


@register("mixture")
@dataclass(frozen=True)
class Mixture(SampledEstimator):
    """Low-rank Gaussian mixture inputs, through both real networks."""

    keeps_examples = False
    inputs_only = True
    wide_state = True

    samples: int = 128
    budget: int | None = None
    """Bytes beside the anchor. None: those of 200 float32 examples."""
    components: int | None = None
    """Over all classes together. This and the next two follow from the budget where None."""
    rank: int | None = None
    """Factors in each component."""
    basis: int | None = None
    """Directions that the components share."""

    def __post_init__(self) -> None:
        require_positive(self, "samples", "reuse", "budget", "components", "basis")
        if self.rank is not None and self.rank < 0:
            raise FsdError(f"The option 'rank' must be at least 0, not {self.rank}.")

    def summarize(self, anchor: nn.Module, data: Batches, context: Context) -> State:
        sample = data.sample()
        if not sample.is_floating_point():
            raise Unsupported(
                f"Gaussian inputs cannot stand for data of type {sample.dtype}. Use coreset."
            )
        d, itemsize = sample[0].numel(), wide(context.dtype).itemsize
        textured, classes = wants_texture(anchor, sample), Classes.of(data, context.device)
        fixed = (itemsize + 2) * d + UNIT_NBYTES
        fixed += texture_nbytes(sample.shape[1], itemsize) if textured else 0
        shape = Shape(d, data.count(), len(classes.counts), fixed)
        sizes = choose_sizes(shape, self.budget, self.basis, self.components, self.rank)
        state = fit_mixture(data, classes, sizes, context)
        if textured:
            rows = max(_LEAST_TEXTURE_ROWS, _PIECE // d)
            real = choose_coreset(data, rows, context).to(wide(context.dtype))
            drawn = _gaussian_draws(state, _expand(state, context), len(real), context)
            state |= fit_texture(real, drawn, context)
        return state

    def prepare(self, state: State, anchor: nn.Module, context: Context) -> Cache:
        return _expand(state, context)

    def draw(self, state: State, anchor: nn.Module, context: Context) -> Probe:
        inputs = _gaussian_draws(state, context.cache, self.samples, context)
        if "texture/knots" in state:
            for piece in inputs.split(max(1, _PIECE // inputs[0].numel())):
                piece.copy_(apply_texture(state, piece, context))
        inputs = inputs.to(context.dtype)
        outputs = forward(anchor, inputs)
        if outputs.isnan().any():
            raise Unsupported(
                "The anchor gives NaN on drawn inputs, which can leave the data's range. Does it "
                "take a root or a logarithm of them? Use coreset."
            )
        return Probe(inputs, outputs)


def _expand(state: State, context: Context) -> Cache:
    """The int8 tensors as real numbers, in the inputs' own units."""
    dtype = wide(context.dtype)
    unit = Frame(state["origin"].to(dtype), state["exponent"]).unit
    return {
        "basis": dequantize(state, "basis", dtype).mul_(unit),
        "residual": dequantize(state, "residual", dtype).mul_(unit),
        "components": dequantize(state, "components", dtype),
    }


def _gaussian_draws(state: State, cache: Cache, samples: int, context: Context) -> Tensor:
    """Each component gets its share of the draws, in pairs that mirror each other in its mean.

    Whatever is odd in the noise cancels within a pair.
    """
    basis, components = cache["basis"], cache["components"]
    groups = stratified(state["share"], -(-samples // 2), context)

    def noise(*shape: int) -> Tensor:
        # In float32 whatever the dtype, so that a summary keeps its draws when it is cast.
        return torch.randn(
            shape, generator=context.generator, dtype=torch.float32, device=context.device
        ).to(basis.dtype)

    rows = max(1, _PIECE // components[0].numel())
    weights = noise(len(groups), 1, components.shape[1] - 2).split(rows)
    factored = [w @ components[own, 2:] for w, own in zip(weights, groups.split(rows), strict=True)]
    within = torch.cat(factored)[:, 0] + components[groups, 1] * noise(len(groups), len(basis))
    offsets = noise(len(groups), basis.shape[1]).mul_(cache["residual"])
    offsets = offsets.mul_(state["roughness"][groups, None]) + within @ basis
    means = components[groups, 0] @ basis + state["origin"].flatten()
    inputs = torch.stack([means + offsets, means - offsets], 1).flatten(0, 1)
    if samples % 2:  # Any row may be the one to go, so that no component is favoured.
        order = torch.randperm(len(inputs), generator=context.generator, device=context.device)
        inputs = inputs[order[1:]]
    return inputs.reshape(samples, *state["origin"].shape)
