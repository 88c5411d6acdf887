"""z₀ + JΔθ for chains of linear layers and ReLUs, around several anchors at once.

With the anchor's activations a and gates m at hand, each layer's change of preactivations is

    δs = (a W₁ᵀ + b₁ − s₀) + δa W₀ᵀ,    and then δa = m ⊙ δs.

The first product has the model's weights alone, so all anchors' rows share it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsdbench.estimators.curvature.stacked import stacked
from fsdbench.estimators.tracing.chain import Link


@dataclass(frozen=True)
class _Layer:
    link: Link
    weight: Tensor  # W₀: (anchors, out, in)
    given: Tensor  # a: (anchors × rows, in)
    result: Tensor  # s₀: (anchors × rows, out)


class LinearizedChains:
    """The anchors have the same links, but for their heads, and equally many inputs each."""

    def __init__(
        self, anchors: Sequence[nn.Module], chains: Sequence[list[Link]], inputs: Sequence[Tensor]
    ) -> None:
        self._layers = []
        a = stacked(rows.reshape(len(rows), -1) for rows in inputs)
        for link in chains[0]:
            weight = stacked(anchor.get_parameter(link.weight) for anchor in anchors)
            s = a @ weight.mT
            if link.bias is not None:
                s += stacked(anchor.get_parameter(link.bias) for anchor in anchors)[:, None]
            self._layers.append(_Layer(link, weight, a.flatten(0, 1), s.flatten(0, 1)))
            a = s if link.relu is None else s.relu()
        heads = [list(chain[-1].head or range(a.shape[-1])) for chain in chains]
        self._heads, self._outputs = torch.tensor(heads, device=a.device)[:, None], a

    def outputs(self, model: nn.Module, rows: Tensor | None) -> tuple[Tensor, Tensor]:
        """z₀ and z₀ + JΔθ, as (anchors, rows, outputs). `rows` says which of each anchor's."""
        parameters, (count, stored, _) = dict(model.named_parameters()), self._outputs.shape
        if rows is not None:
            rows = (rows + stored * torch.arange(count, device=rows.device)[:, None]).flatten()

        def taken(values: Tensor) -> Tensor:
            return values if rows is None else values.index_select(0, rows)

        change = None
        for layer in self._layers:
            link, s = layer.link, taken(layer.result)
            bias = None if link.bias is None else parameters[link.bias]
            moved = functional.linear(taken(layer.given), parameters[link.weight], bias) - s
            moved, s = (values.view(count, -1, s.shape[1]) for values in (moved, s))
            change = moved if change is None else moved.baddbmm(change, layer.weight.mT)
            if link.relu is not None:
                change, s = change * (s > 0), s.relu()
        assert change is not None
        return s.take_along_dim(self._heads, 2), (s + change).take_along_dim(self._heads, 2)
