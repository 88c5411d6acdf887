"""ρ = ½‖softmax z₁ − p‖² for p = softmax z₀, with H = (diag p − ppᵀ)²."""

from torch import Tensor

from fsdbench.estimators.distances.interface import OutputDistance, register_distance
from fsdbench.estimators.distances.kl import softmax_jacobian_times


@register_distance("probability")
class Probability(OutputDistance):
    """Half the squared distance between the two softmaxes."""

    version = 1
    activation = "softmax"

    def pointwise(self, anchor_outputs: Tensor, outputs: Tensor) -> Tensor:
        return (outputs.softmax(-1) - anchor_outputs.softmax(-1)).square().sum(-1) / 2

    def hessian_root(self, outputs: Tensor, vectors: Tensor) -> Tensor:
        return softmax_jacobian_times(outputs, vectors)
