"""Gaussians over function values, for the learners built on Gaussian processes.

Nothing here waits for a GPU. So a failure shows as NaN, which ends the run as `Diverged`.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

PREDICTION_DRAWS = 100


def cholesky(matrices: Tensor) -> Tensor:
    """Lower factors. That of a matrix which is not positive definite is NaN, as is its gradient."""
    factors, failed = torch.linalg.cholesky_ex(matrices)
    checked: Tensor = factors * torch.where(failed == 0, 1.0, math.nan)[..., None, None]
    return checked


def solve(factors: Tensor, values: Tensor) -> Tensor:
    """L⁻¹ values."""
    solved: Tensor = torch.linalg.solve_triangular(factors, values, upper=False)
    return solved


def identity(like: Tensor) -> Tensor:
    """As wide as `like`."""
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def triangles(factors: Tensor) -> Tensor:
    """Just the lower triangles: from (..., M, M) to (..., M(M + 1)/2)."""
    rows, columns = torch.tril_indices(*factors.shape[-2:], device=factors.device)
    return factors[..., rows, columns]


def squares(packed: Tensor) -> Tensor:
    """The factors that `triangles` was given."""
    size = math.isqrt(2 * packed.shape[-1])
    rows, columns = torch.tril_indices(size, size, device=packed.device)
    factors = packed.new_zeros(*packed.shape[:-1], size, size)
    factors[..., rows, columns] = packed
    return factors


def standard_kl(means: Tensor, factors: Tensor) -> Tensor:
    """Σ KL(N(m, LLᵀ) ‖ N(0, I)) = Σ ½(‖m‖² + ‖L‖² − M) − log |det L|, over the leading axes."""
    log_determinant = factors.diagonal(dim1=-2, dim2=-1).abs().log().sum()
    return (means.square().sum() + factors.square().sum() - means.numel()) / 2 - log_determinant


def expected_loss(means: Tensor, deviations: Tensor, labels: Tensor, draws: int) -> Tensor:
    """The mean cross-entropy over draws of independent Gaussian logits, (..., classes, rows)."""
    noise = torch.randn(draws, *means.shape, dtype=means.dtype, device=means.device)
    logits = torch.addcmul(means, deviations, noise).flatten(0, -3)
    picked = functional.log_softmax(logits, 1).gather(1, labels.expand(len(logits), 1, -1))
    return -picked.mean()


def prediction_noise(classes: int, like: Tensor) -> Tensor:
    """Standard normals in opposite pairs, so that of two classes the higher mean always wins."""
    half = torch.randn(PREDICTION_DRAWS // 2, classes, dtype=like.dtype, device=like.device)
    return torch.cat([half, -half])


def log_probabilities(means: Tensor, deviations: Tensor, noise: Tensor) -> Tensor:
    """log E softmax, from mixtures of Gaussian logits (parts, classes, rows) to (rows, classes)."""
    logits = torch.addcmul(means, deviations, noise[:, None, :, None]).flatten(0, 1)
    return (logits.log_softmax(1).logsumexp(0) - math.log(len(logits))).T
