"""BGLN-D: two moments pushed through the gated network (Algorithm 2, as printed).

As printed, it drops Cov(a₀, Δa) and the gates' own variance, so it is not the mean of BGLN-S.

The algorithm is rearranged, not changed. Its gates act as the fixed matrices Dₗ = diag(μₗ), so a
change made in layer l reaches the outputs through Mₗ = D_L W₁ᴸ ⋯ W₁ˡ⁺¹ Dₗ, and

    E[Δz]      = Σₗ Mₗ (ΔWₗ E[a₀] + Δbₗ)
    tr Cov(Δz) = Σₗ tr(Pₗ Cov(a₀) Pₗᵀ),    Pₗ = Mₗ ΔWₗ.

Pₗ has a row per output, not per hidden unit, which makes the product with Cov(a₀) cheap. The
anchor's moments do not depend on the model, and are propagated once.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import Unsupported
from fsdbench.estimators.basics.precision import double, like, wide, widened
from fsdbench.estimators.bgln_s import BglnS
from fsdbench.estimators.core.interface import Cache, Context, State, Sum, Term, register
from fsdbench.estimators.curvature.quadratic import are_alike, origins, quadratic_form, stacked
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.statistics.moments import Spread, gate_rates, gather
from fsdbench.estimators.statistics.reliability import CheckedEstimator
from fsdbench.estimators.tracing.chain import Link, read_chain


@dataclass(frozen=True)
class _Layer:
    """A layer with the anchor's moments of its input, for K groups."""

    link: Link
    mean: Tensor  # (K, in)
    spread: Tensor  # (K, in, in), or its diagonal (K, in)
    rate: Tensor | None  # (K, out)


@register("bgln-d")
@dataclass(frozen=True)
class BglnD(CheckedEstimator):
    """Input moments and gate rates, propagated without sampling."""

    version = 2
    call_cost = 1.7
    keeps_examples = False
    wide_state = True
    blind_to_activations = True
    lasting_cache = True
    paper_memory = "P + A + d + d²"
    spread: ClassVar[Spread] = "covariance"
    classwise: ClassVar[bool] = False

    def summarize(self, anchor: nn.Module, data: Batches, context: Context) -> State:
        if not context.distance.provides("half_squared_error"):
            raise Unsupported("BGLN-D needs the Euclidean distance. BGLN-S takes any.")
        read_chain(anchor, data.sample())
        return gather(anchor, data, context, self.spread, self.classwise, self.max_factor)

    def prepare(self, state: State, anchor: nn.Module, context: Context) -> Cache:
        groups = len(state["share"])
        rates = [rate.reshape(groups, -1) for rate in gate_rates(state)]
        mean, spread = state["mean"].reshape(groups, -1), state[self.spread]
        layers, wanted = [], state["share"].to(wide(context.dtype))
        for link in read_chain(anchor, state["mean"][[0, 0, 0]].to(context.dtype)):
            rate = None if link.relu is None else rates[link.relu]
            layers.append(_Layer(link, like(mean, wanted), like(spread, wanted), rate))
            weight = double(anchor.get_parameter(link.weight))
            mean, spread = double(mean), double(spread)
            mean = mean @ weight.T
            if link.bias is not None:
                mean = mean + double(anchor.get_parameter(link.bias))
            half = weight @ spread if spread.ndim == 3 else weight * spread[:, None]
            spread = half @ weight.T
            if rate is not None:
                rate = double(rate)
                mean, spread = mean * rate, spread * rate[:, None] * rate[:, :, None]
        return {"layers": layers}

    def estimate(
        self, state: State, anchor: nn.Module, model: nn.Module, context: Context
    ) -> Tensor:
        old = {name: widened(parameter) for name, parameter in anchor.named_parameters()}
        new = {name: widened(parameter) for name, parameter in model.named_parameters()}
        layers, reach = context.cache["layers"], _first_reach(state, old, context)
        return _propagate(layers, reach, new, lambda m, name: m @ _matrix(new[name] - old[name]))

    def inputs_for_check(self, state: State, anchor: nn.Module, context: Context) -> Tensor:
        """From the Gaussians that it stands for."""
        sampler = BglnS()
        prepared = replace(context, cache=sampler.prepare(state, anchor, context))
        return sampler.draw(state, anchor, prepared).inputs

    def combine(self, terms: Sequence[Term]) -> Sum | None:
        """Every tensor gets a first axis for the terms."""
        reaches = [
            t.weight**0.5 * _first_reach(t.state, dict(t.anchor.named_parameters()), t.context)
            for t in terms
        ]
        if not are_alike(terms) or len({reach.shape for reach in reaches}) > 1:
            return None
        layers = [
            _Layer(
                same[0].link,
                stacked(layer.mean for layer in same),
                stacked(layer.spread for layer in same),
                None if same[0].rate is None else stacked(layer.rate for layer in same),
            )
            for same in zip(*(term.context.cache["layers"] for term in terms), strict=True)
        ]
        reach = stacked(reaches)
        old = {
            name: w.reshape(*w.shape[:2], -1) for name, w in origins(terms).items() if w.ndim > 1
        }

        def value(model: nn.Module) -> Tensor:
            new = {name: widened(parameter) for name, parameter in model.named_parameters()}

            def change(m: Tensor, name: str) -> Tensor:
                # M has few rows, so two products cost less than a ΔW for each term.
                rows = m.flatten(1, 2)
                return (rows @ _matrix(new[name]) - rows @ old[name]).view(*m.shape[:3], -1)

            return _propagate(layers, reach, new, change)

        return value


def _matrix(parameter: Tensor) -> Tensor:
    return parameter.reshape(len(parameter), -1)


def _first_reach(state: State, old: Mapping[str, Tensor], context: Context) -> Tensor:
    """M at the outputs. The value is quadratic in it, so √share weights a group by its share."""
    last: Link = context.cache["layers"][-1].link
    identity = torch.eye(len(old[last.weight]), dtype=wide(context.dtype), device=context.device)
    if (head := last.head) is not None:
        identity = identity[head.start : head.stop : head.step]
    return state["share"].sqrt()[:, None, None] * identity


def _propagate(
    layers: list[_Layer],
    reach: Tensor,
    new: dict[str, Tensor],
    change: Callable[[Tensor, str], Tensor],
) -> Tensor:
    """`reach` is M, as (..., K, outputs, out). `change` multiplies it by a parameter's change."""
    shifts, traces = [], []
    for layer in reversed(layers):
        weight, bias = layer.link.weight, layer.link.bias
        if layer.rate is not None:
            reach = reach * layer.rate[..., None, :]
        p = change(reach, weight)  # (..., K, outputs, in)
        shifts.append((p * layer.mean[..., None, :]).sum(-1))
        if bias is not None:
            shifts.append(change(reach, bias)[..., 0])
        if layer.spread.ndim > layer.mean.ndim:
            traces.append(quadratic_form(p, layer.spread))
        else:
            traces.append((p.square() * layer.spread[..., None, :]).sum())
        if layer is not layers[0]:
            reach = reach @ new[weight]
    return (torch.stack(shifts).sum(0).square().sum() + torch.stack(traces).sum()) / 2


@register("bgln-d-var")
@dataclass(frozen=True)
class BglnDVar(BglnD):
    """bgln-d with a diagonal input covariance."""

    version = 2
    call_cost = 1
    paper_memory = "P + A + 2d"
    spread = "variance"


@register("bgln-d-cw")
@dataclass(frozen=True)
class BglnDClasswise(BglnD):
    """bgln-d with input moments and gate rates for each class."""

    version = 2
    fit_cost = 4
    call_cost = 5
    paper_memory = "P + C(A + d + d²)"
    classwise = True
