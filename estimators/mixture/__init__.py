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
    origin, exponent                  see `subspace.Frame`

The modules `texture` and `quantiles` may add to the state, and then transform each draw.
Where the distance's Hessian varies, `statistics.calibration` adds to it, and weights the draws.
"""

from dataclasses import dataclass
from functools import partial

from pydantic import NonNegativeInt
from torch import nn

from fsdbench.estimators.basics.errors import Unsupported
from fsdbench.estimators.basics.options import Count
from fsdbench.estimators.core.interface import Cache, Context, State, register
from fsdbench.estimators.core.sampled import Probe, SampledEstimator
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.mixture.candidates import Candidates
from fsdbench.estimators.mixture.draws import draw_probe, expand, uncertainty_of_draws
from fsdbench.estimators.mixture.sizes import DEFAULT_EXAMPLES, SizeOptions
from fsdbench.estimators.statistics.calibration import recalibrated
from fsdbench.estimators.statistics.reliability import CheckedEstimator


@register("mixture")
@dataclass(frozen=True)
class Mixture(CheckedEstimator, SampledEstimator):
    """Low-rank Gaussian mixture inputs, through both real networks."""

    version = 3
    fit_cost = 8
    keeps_examples = False
    inputs_only = True
    wide_state = True
    default_examples = DEFAULT_EXAMPLES
    later_options = ("tuning_steps", "max_factor")

    samples: Count = 128
    budget: Count | None = None
    """Extra bytes, beyond the anchor's. None: those of 200 float32 examples."""
    components: Count | None = None
    """Over all classes together. This and the next two follow from the budget where None."""
    rank: NonNegativeInt | None = None
    """Factors in each component."""
    basis: Count | None = None
    """Directions that the components share."""
    tuning_steps: NonNegativeInt = 100
    """For images under a CNN. Each runs the network forward and backward. 0: no tuning."""

    def summarize(self, anchor: nn.Module, data: Batches, context: Context) -> State:
        sample = data.sample()
        if not sample.is_floating_point():
            raise Unsupported(
                f"Gaussian inputs cannot stand for data of type {sample.dtype}. Use balanced."
            )
        size_options = SizeOptions(self.budget, self.basis, self.components, self.rank)
        return Candidates(size_options, anchor, data, context, self.tuning_steps).best(
            self.max_factor
        )

    def for_anchor(self, state: State, old: nn.Module, new: nn.Module, context: Context) -> State:
        return recalibrated(state, partial(uncertainty_of_draws, state, context=context), old, new)

    def prepare(self, state: State, anchor: nn.Module, context: Context) -> Cache:
        return {"expanded": expand(state, context)}

    def draw(self, state: State, anchor: nn.Module, context: Context) -> Probe:
        return draw_probe(context.cache["expanded"], anchor, self.samples, context)
