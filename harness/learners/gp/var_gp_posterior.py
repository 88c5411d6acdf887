"""VAR-GP's posterior over functions, given draws of the kernel's hyperparameters h.

    k(x, y) = exp(2h₀ − ½ Σ_i (x_i − y_i)² / exp(2h_i))
    q(u_t | u_<t) = N(K_t< K_<<⁻¹ u_<t + m_t, L_t L_tᵀ)

Let ΛΛᵀ = K + εI over all inducing inputs, and u = Λv. Then u_t − K_t< K_<<⁻¹ u_<t = Λ_tt v_t. So
the tasks' v_t are independent, N(Λ_tt⁻¹m_t, R_t R_tᵀ) with R_t = Λ_tt⁻¹L_t, and their prior is
N(0, I). No joint covariance is needed.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fsdbench.harness.learners.gp import algebra as gp


class Inducing(NamedTuple):
    """For each output, the inducing points of one task after another."""

    inputs: Tensor
    """Z, as (outputs, tasks, M, features)."""
    means: Tensor
    """m, as (outputs, tasks, M, 1)."""
    factors: Tensor
    """L, as (outputs, tasks, M, M)."""


class Posterior:
    """`hyper` is (draws, 1 + features)."""

    def __init__(self, inducing: Inducing, hyper: Tensor, jitter: float) -> None:
        tasks, size = inducing.inputs.shape[1:3]
        log_scale, log_lengths = hyper[:, None, None].split([1, hyper.shape[1] - 1], -1)
        self._log_variance, self._weights = 2 * log_scale, (-log_lengths).exp()
        self._points = inducing.inputs.flatten(1, 2) * self._weights
        # In float32, rounding can exceed the jitter, and the factorization then fails.
        points = self._points.double()
        products = points @ points.mT
        halves = products.diagonal(dim1=2, dim2=3)[..., None] / 2
        offsets = self._log_variance - halves
        kernel = (products + offsets - halves.mT).exp()
        factor = gp.cholesky(kernel.add(gp.identity(kernel), alpha=jitter))
        self._offsets, self._factor = offsets.to(hyper.dtype), factor.to(hyper.dtype)
        by_task = self._factor.unflatten(3, (tasks, size)).unflatten(2, (tasks, size))
        self.blocks = by_task.diagonal(dim1=2, dim2=4).movedim(4, 2)
        """Λ_tt, as (draws, outputs, tasks, M, M)."""
        whitened = gp.solve(self.blocks, torch.cat([inducing.means, inducing.factors], 3))
        self._means, self._roots = whitened.split([1, size], 4)

    def marginals(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The means and deviations of f at (rows, features), each as (draws, outputs, rows)."""
        scaled = inputs * self._weights[:, 0]
        products = (self._points.flatten(1, 2) @ scaled.mT).unflatten(1, self._points.shape[1:3])
        norms = scaled.square().sum(2)[:, None, None]
        a = gp.solve(self._factor, (products + self._offsets).sub(norms, alpha=0.5).exp())
        means = (self._means.flatten(2, 3).mT @ a).squeeze(2)
        spread = (self._roots.mT @ a.unflatten(2, self._roots.shape[2:4])).flatten(2, 3)
        variances = self._log_variance.exp().squeeze(3) + (spread.square() - a.square()).sum(2)
        return means, variances.clamp_min(1e-12).sqrt()

    def last_kl(self) -> Tensor:
        """KL(q(u_t | u_<t) ‖ p(u_t | u_<t)) of the last task, averaged over the draws."""
        return gp.standard_kl(self._means[:, :, -1], self._roots[:, :, -1]) / len(self._means)
