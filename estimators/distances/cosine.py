"""ρ = 1 − cos(z₀, z₁) = ½‖u₁ − u₀‖² for u = z/‖z‖, with H = (I − u₀u₀ᵀ)/‖z₀‖²."""

from torch import Tensor

from fsdbench.estimators.distances.interface import OutputDistance, register_distance


def _inverse_lengths(outputs: Tensor) -> Tensor:
    """0 for outputs of zero, as at a position that does not count."""
    squares = outputs.square().sum(-1, keepdim=True)
    return squares.where(squares > 0, 1).rsqrt() * (squares > 0)


@register_distance("cosine")
class Cosine(OutputDistance):
    """One minus the cosine of the angle between the outputs: for embeddings."""

    version = 1

    def pointwise(self, anchor_outputs: Tensor, outputs: Tensor) -> Tensor:
        # As a difference, it keeps its digits near the anchor.
        old, new = (z * _inverse_lengths(z) for z in (anchor_outputs, outputs))
        return (new - old).square().sum(-1) / 2

    def hessian_root(self, outputs: Tensor, vectors: Tensor) -> Tensor:
        inverse = _inverse_lengths(outputs)
        unit = outputs * inverse
        return (vectors - unit * (unit * vectors).sum(-1, keepdim=True)) * inverse
