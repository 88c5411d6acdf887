"""ρ = ½‖z₁ − z₀‖², with H = I."""

from torch import Tensor
from torch.nn import functional

from fsdbench.estimators.distances.interface import OutputDistance, register_distance


@register_distance("euclidean")
class Euclidean(OutputDistance):
    """Half the squared distance between the outputs."""

    version = 1
    float64_value = False
    half_squared_error = True

    def pointwise(self, anchor_outputs: Tensor, outputs: Tensor) -> Tensor:
        return (outputs - anchor_outputs).square().sum(-1) / 2

    def hessian_root(self, outputs: Tensor, vectors: Tensor) -> Tensor:
        return vectors

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (outputs - labels).square() / 2

    def _mean(self, anchor_outputs: Tensor, outputs: Tensor) -> Tensor:
        return functional.mse_loss(outputs, anchor_outputs, reduction="sum") / (
            2 * outputs.shape[0]
        )
