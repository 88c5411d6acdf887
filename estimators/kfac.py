"""K-FAC: equation 3 with G ≈ A ⊗ S in each layer, as in OSLA.

A = mean [a, 1][a, 1]ᵀ joins the bias to the weight, and S = mean Σₖ gₖgₖᵀ is exact, not sampled.
The estimate is ½ Σ tr(ΔWᵀ S ΔW A) over the layers.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fsdbench.estimators.batches import Batches
from fsdbench.estimators.curvature import dense_layers, layer_signals, other_parameters, widened
from fsdbench.estimators.errors import Unsupported
from fsdbench.estimators.interface import Context, Estimator, State
from fsdbench.estimators.moments import require_room
from fsdbench.estimators.networks import displacement
from fsdbench.estimators.quadratic import quadratic_form
from fsdbench.estimators.registry import register


@register("kfac")
@dataclass(frozen=True)
class Kfac(Estimator):
    """A quadratic in the weights, with two Kronecker factors a layer."""

    keeps_examples = False

    def summarize(self, anchor: nn.Module, data: Batches, context: Context) -> State:
        """The factors, as `A/<weight>|<bias>` and `S/<weight>|<bias>`."""
        sample = data.sample()
        layers = dense_layers(anchor, sample)
        _require_unused(anchor, other_parameters(anchor, layers), sample)
        keys = ["|".join(filter(None, (layer.weight, layer.bias))) for layer in layers]
        sums = {}
        for key, layer in zip(keys, layers, strict=True):
            rows, columns = anchor.get_parameter(layer.weight).shape
            for factor, width in (("A", columns + (layer.bias is not None)), ("S", rows)):
                require_room(width**2, f"A Kronecker factor of {layer.weight!r}", "Use ewc.")
                sums[f"{factor}/{key}"] = sample.new_zeros(width, width, dtype=torch.float64)
        for inputs, _ in data:
            activations, chunks = layer_signals(anchor, layers, inputs, context.distance)
            for key, layer, a in zip(keys, layers, activations, strict=True):
                a = widened(a if layer.bias is None else nn.functional.pad(a, (0, 1), value=1))
                sums[f"A/{key}"] += a.T @ a
            for gradients in chunks:
                for key, g in zip(keys, gradients, strict=True):
                    g = widened(g).flatten(0, 1)
                    sums[f"S/{key}"] += g.T @ g
        return {key: (total / data.count()).to(context.dtype) for key, total in sums.items()}

    def estimate(
        self, state: State, anchor: nn.Module, model: nn.Module, context: Context
    ) -> Tensor:
        steps = displacement(anchor, model)
        terms = []
        for key in sorted(key[2:] for key in state if key.startswith("A/")):
            step = torch.column_stack([steps[name] for name in key.split("|")])
            terms.append(quadratic_form(step, state[f"A/{key}"], state[f"S/{key}"]))
        return torch.stack(terms).sum() / 2


def _require_unused(anchor: nn.Module, parameters: dict[str, Tensor], inputs: Tensor) -> None:
    """A parameter without factors would be ignored, which is right only if it has no effect."""
    watched = {name: tensor.detach().requires_grad_() for name, tensor in parameters.items()}
    outputs = torch.func.functional_call(anchor, watched, inputs.clone())
    if outputs.requires_grad:
        gradients = torch.autograd.grad(outputs.sum(), list(watched.values()), allow_unused=True)
        name = next(name for name, g in zip(watched, gradients, strict=True) if g is not None)
        raise Unsupported(
            f"kfac has no factors for {name!r}. It needs every parameter to belong to a linear "
            "layer that is called once, on one row per example."
        )
