"""ρ = KL(p ‖ softmax z₁) for p = softmax z₀, with H = diag p − ppᵀ."""

import torch
from torch import Tensor

from fsdbench.estimators.distances.interface import OutputDistance, register_distance


def divergence_terms(log_p: Tensor, log_q: Tensor) -> Tensor:
    # A class masked with −∞ has no mass and adds nothing; its gap alone would be NaN.
    gap = (log_p - log_q).masked_fill(log_p.isneginf(), 0)
    return log_p.exp() * gap


def softmax_jacobian_times(logits: Tensor, vectors: Tensor) -> Tensor:
    p = logits.softmax(-1)
    return p * (vectors - (p * vectors).sum(-1, keepdim=True))


@register_distance("kl")
class Kl(OutputDistance):
    """The KL divergence from the anchor's softmax to the model's."""

    version = 1
    activation = "softmax"

    def pointwise(self, anchor_outputs: Tensor, outputs: Tensor) -> Tensor:
        return divergence_terms(anchor_outputs.log_softmax(-1), outputs.log_softmax(-1)).sum(-1)

    def _values(self, anchor_outputs: Tensor, outputs: Tensor) -> Tensor:
        log_p, gap = anchor_outputs.log_softmax(-1), outputs.log_softmax(-1)
        values: Tensor = 0 - torch.linalg.vecdot(gap.sub_(log_p), log_p.exp_())
        # Only masked classes need more care.
        return self.pointwise(anchor_outputs, outputs) if values.isnan().any() else values

    def hessian_root(self, outputs: Tensor, vectors: Tensor) -> Tensor:
        p = outputs.softmax(-1)
        picked = vectors * p.sqrt()
        return picked - picked.sum(-1, keepdim=True) * p

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return -outputs.log_softmax(-1).gather(-1, labels.long()[..., None])

    def _mean(self, anchor_outputs: Tensor, outputs: Tensor) -> Tensor:
        terms = divergence_terms(anchor_outputs.log_softmax(-1), outputs.log_softmax(-1))
        return terms.sum() / outputs.shape[0]

    def _gradient(self, anchor_outputs: Tensor, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1) - anchor_outputs.softmax(-1)

    def _hessian_times(self, outputs: Tensor, vector: Tensor) -> Tensor:
        return softmax_jacobian_times(outputs, vector)

    def _add_hessians(self, total: Tensor, rows: Tensor, divisor: float) -> None:
        p = rows.softmax(-1)
        total.addmm_(p.T, p, alpha=-1 / divisor).diagonal().add_(p.sum(0) / divisor)
