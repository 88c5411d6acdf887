"""BGLN-D: two moments pushed through the gated network (Algorithm 2, as printed).

As printed, it drops Cov(a₀, Δa) and the gates' own variance, so it is not the mean of BGLN-S.

The algorithm is rearranged, not changed. Its gates act as the fixed matrices Dₗ = diag(μₗ), so a
change made in layer l reaches the outputs through Mₗ = D_L W₁ᴸ ⋯ W₁ˡ⁺¹ Dₗ, and

    E[Δz]      = Σₗ Mₗ (ΔWₗ E[a₀] + Δbₗ)
    tr Cov(Δz) = Σₗ tr(Pₗ Cov(a₀) Pₗᵀ),    Pₗ = Mₗ ΔWₗ.

Pₗ has a row per output, not per hidden unit, which makes the product with Cov(a₀) cheap. The
anchor's moments do not depend on the model, and are propagated once.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import Unsupported
from fsdbench.estimators.basics.float64 import double, like
from fsdbench.estimators.basics.precision import wide, widened
from fsdbench.estimators.core.catalog import register
from fsdbench.estimators.core.interface import Cache, Context, Estimator, State
from fsdbench.estimators.curvature.quadratic import quadratic_form
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.statistics.moments import Spread, gate_rates, gather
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
class BglnD(Estimator):
    """Input moments and gate rates, propagated without sampling."""

    version = 1
    call_cost = 1.7
    keeps_examples = False
    wide_state = True
    blind_to_activations = True
    paper_memory = "P + A + d + d²"
    spread: ClassVar[Spread] = "covariance"
    classwise: ClassVar[bool] = False

    def summarize(self, anchor: nn.Module, data: Batches, context: Context) -> State:
        if not context.distance.provides("half_squared_error"):
            raise Unsupported("BGLN-D needs the Euclidean distance. BGLN-S takes any.")
        read_chain(anchor, data.sample())
        return gather(anchor, data, context, self.spread, self.classwise)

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
        layers: list[_Layer] = context.cache["layers"]
        outputs = len(old[layers[-1].link.weight])
        # The terms are quadratic in M, so starting it at √share weights each group by its share.
        identity = torch.eye(outputs, dtype=wide(context.dtype), device=context.device)
        if (head := layers[-1].link.head) is not None:
            identity = identity[head.start : head.stop : head.step]
        reach = state["share"].sqrt()[:, None, None] * identity  # M: (K, outputs, out)
        shifts, traces = [], []
        for layer in reversed(layers):
            weight, bias = layer.link.weight, layer.link.bias
            if layer.rate is not None:
                reach = reach * layer.rate[:, None]
            p = reach @ (new[weight] - old[weight])  # (K, outputs, in)
            shifts.append((p * layer.mean[:, None]).sum(2))
            if bias is not None:
                shifts.append(reach @ (new[bias] - old[bias]))
            if layer.spread.ndim == 3:
                traces.append(quadratic_form(p, layer.spread))
            else:
                traces.append((p.square() * layer.spread[:, None]).sum())
            if layer is not layers[0]:
                reach = reach @ new[weight]
        return (torch.stack(shifts).sum(0).square().sum() + torch.stack(traces).sum()) / 2


@register("bgln-d-var")
@dataclass(frozen=True)
class BglnDVar(BglnD):
    """bgln-d with a diagonal input covariance."""

    version = 1
    call_cost = 1
    paper_memory = "P + A + 2d"
    spread = "variance"


@register("bgln-d-cw")
@dataclass(frozen=True)
class BglnDClasswise(BglnD):
    """bgln-d with input moments and gate rates for each class."""

    version = 1
    fit_cost = 4
    call_cost = 5
    paper_memory = "P + C(A + d + d²)"
    classwise = True
