"""BGLN-S: both networks under the same random gates, on random inputs (Algorithms 1 and 3).

With ReLU, equation 9 is a₁ = m ⊙ s₁, so each network simply runs with the mask m in place of its
ReLU. Every sample has its own masks, m ~ Bernoulli(μ), with a rate for each channel and position.
Pooling and normalization act on each network separately.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.options import Count
from fsdbench.estimators.basics.precision import double, like
from fsdbench.estimators.core.interface import Cache, Context, State, register
from fsdbench.estimators.core.sampled import Probe, SampledEstimator, choose_rows
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.statistics.examples import choose_coreset, pack, unpack
from fsdbench.estimators.statistics.moments import Spread, gate_rates, gather
from fsdbench.estimators.statistics.reliability import CheckedEstimator
from fsdbench.estimators.statistics.sampling import stratified
from fsdbench.estimators.tracing.gating import Gate, mask_dtype, run_gated
from fsdbench.estimators.tracing.operations import require_gateable


@dataclass(frozen=True)
class BernoulliGates(SampledEstimator):
    """Base for those that differ in where the inputs come from."""

    wide_state = True
    blind_to_activations = True
    lasting_cache = True

    samples: Count = 128

    def draw(self, state: State, anchor: nn.Module, context: Context) -> Probe:
        groups = stratified(state["share"], self.samples, context)
        inputs = self.draw_inputs(state, groups, context)
        inputs = inputs.to(context.dtype) if inputs.is_floating_point() else inputs
        gates = tuple(Gate(_draw_masks(rate, groups, context)) for rate in gate_rates(state))
        return Probe(inputs, run_gated(anchor, inputs, gates), gates)

    @abstractmethod
    def draw_inputs(self, state: State, groups: Tensor, context: Context) -> Tensor:
        """One input for each entry of `groups`, which is sorted."""


@register("bgln-s")
@dataclass(frozen=True)
class BglnS(CheckedEstimator, BernoulliGates):
    """Gaussian inputs and Bernoulli gates, sampled."""

    version = 2
    keeps_examples = False
    paper_memory = "P + A + d + d²"
    spread: ClassVar[Spread] = "covariance"
    classwise: ClassVar[bool] = False

    def summarize(self, anchor: nn.Module, data: Batches, context: Context) -> State:
        require_gateable(anchor, data.sample(), relu_only=True)
        return gather(anchor, data, context, self.spread, self.classwise, self.max_factor)

    def prepare(self, state: State, anchor: nn.Module, context: Context) -> Cache:
        return {"roots": [_root(covariance) for covariance in state.get("covariance", [])]}

    def draw_inputs(self, state: State, groups: Tensor, context: Context) -> Tensor:
        means = state["mean"][groups]
        inputs = means.reshape(len(groups), -1)
        noise = context.normal(*inputs.shape)
        if "variance" in state:
            return (inputs + noise * state["variance"][groups].sqrt()).reshape(means.shape)
        counts = groups.bincount(minlength=len(state["share"])).tolist()
        for (varying, root), members, normals in zip(
            context.cache["roots"], inputs.split(counts), noise.split(counts), strict=True
        ):
            members.index_add_(1, varying, normals[:, : len(varying)] @ root)
        return inputs.reshape(means.shape)


@register("bgln-s-var")
@dataclass(frozen=True)
class BglnSVar(BglnS):
    """bgln-s with a diagonal input covariance."""

    version = 2
    paper_memory = "P + A + 2d"
    spread = "variance"


@register("bgln-s-cw")
@dataclass(frozen=True)
class BglnSClasswise(BglnS):
    """bgln-s with input moments and gate rates for each class."""

    version = 2
    fit_cost = 4
    paper_memory = "P + C(A + d + d²)"
    classwise = True


@register("bgln-s-coreset")
@dataclass(frozen=True)
class BglnSCoreset(BernoulliGates):
    """Stored examples and Bernoulli gates, sampled."""

    version = 1
    keeps_examples = True
    paper_memory = "P + A + Nd"

    size: Count = 200

    def summarize(self, anchor: nn.Module, data: Batches, context: Context) -> State:
        require_gateable(anchor, data.sample(), relu_only=True)
        return gather(anchor, data, context) | pack(choose_coreset(data, self.size, context))

    def prepare(self, state: State, anchor: nn.Module, context: Context) -> Cache:
        return {"inputs": unpack(state)}

    def draw_inputs(self, state: State, groups: Tensor, context: Context) -> Tensor:
        inputs: Tensor = context.cache["inputs"]
        return inputs[choose_rows(len(inputs), len(groups), context)]


def _root(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """The inputs that vary, and the symmetric square root of their covariance.

    Real covariances are singular, which defeats Cholesky and float32 `eigh`. Jitter would change
    the distribution, so negative eigenvalues are clipped instead. Unlike the eigenvectors, the
    symmetric root is unique: a seed gives the same inputs with any linear algebra library.
    """
    varying = (covariance.diagonal() > 0).nonzero().flatten()
    values, vectors = torch.linalg.eigh(double(covariance[varying][:, varying]))
    return varying, like((vectors * values.clamp_min(0).sqrt()) @ vectors.T, covariance)


def _draw_masks(rate: Tensor, groups: Tensor, context: Context) -> Tensor:
    """m ~ Bernoulli(μ) for each entry of `groups`, a few million values at a time."""
    dtype = mask_dtype(rate.ndim, context.dtype)
    masks = [
        (context.uniform(len(piece), *rate.shape[1:]) < rate[piece]).to(dtype)
        for piece in groups.split(max(1, 2**23 // rate[0].numel()))
    ]
    return masks[0] if len(masks) == 1 else torch.cat(masks)
