"""ρ = Σ KL(Bernoulli p ‖ Bernoulli σ(z₁)) for p = σ(z₀), with H = diag p(1 − p)."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from fsdbench.estimators.distances.interface import OutputDistance, register_distance
from fsdbench.estimators.distances.kl import divergence_terms


@register_distance("bernoulli-kl")
class BernoulliKl(OutputDistance):
    """The KL divergence between sigmoids: for one logit, or one for each of several labels."""

    version = 1
    activation = "sigmoid"

    def pointwise(self, anchor_outputs: Tensor, outputs: Tensor) -> Tensor:
        log_p, log_q = (logsigmoid(torch.cat([z, -z], -1)) for z in (anchor_outputs, outputs))
        return divergence_terms(log_p, log_q).sum(-1)

    def hessian_root(self, outputs: Tensor, vectors: Tensor) -> Tensor:
        return vectors * (outputs.sigmoid() * (-outputs).sigmoid()).sqrt()

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        y = labels.to(outputs.dtype)
        return -(y * logsigmoid(outputs) + (1 - y) * logsigmoid(-outputs))
