"""Classical influence, gᵀ(G + λI)⁻¹g/N, by conjugate gradients on the Gauss-Newton matrix.

All examples' systems share one Krylov space, which takes several times fewer products than a space
for each. The recurrence is that of "A breakdown-free block conjugate gradient method".
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fsdbench.datasets import Examples
from fsdbench.estimators import Unsupported
from fsdbench.estimators.basics.errors import describe, lacks_transform
from fsdbench.estimators.core.passes import measure_row_size
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.networks.copies import frozen_copy
from fsdbench.estimators.networks.running import (
    call_with,
    evaluating,
    forward_mode_setup,
    plain_attention,
    two_or_more,
)

# Numbers in a block of vectors, and activations in one pass over the data for all of them.
_BLOCK_LIMIT, _PASS_LIMIT = 2**25, 2**23
# Directions shorter than this share of the longest have converged, or repeat others.
_DEPENDENT = 1e-10


class Solution(NamedTuple):
    scores: Tensor
    residuals: Tensor
    """‖g − (G + λI)s‖ / ‖g‖, computed afresh from s."""


def classical_influence(
    network: nn.Module,
    training_inputs: Tensor,
    removed: Examples,
    distance: str,
    damping: float,
    tolerance: float,
    iterations: int,
) -> Solution:
    """In float64, from a zero start, until every residual is within `tolerance`."""
    curvature = _GaussNewton(network, training_inputs, distance)

    def product(vectors: Tensor) -> Tensor:
        return curvature.times(vectors).add_(vectors, alpha=damping)

    scores, residuals = [], []
    size = max(1, _BLOCK_LIMIT // len(curvature.origin))
    with evaluating(curvature.network, training_inputs.device), plain_attention():
        for inputs, labels in zip(*(part.split(size) for part in removed), strict=True):
            gradients = torch.stack(list(map(curvature.gradient, inputs, labels)))
            lengths = gradients.norm(dim=1)
            units = gradients / lengths.where(lengths > 0, 1)[:, None]
            solved = block_cg(product, units, tolerance, iterations)
            scores.append((units * solved).sum(1) * lengths.square() / len(training_inputs))
            residuals.append((units - product(solved)).norm(dim=1))
    return Solution(torch.cat(scores).cpu(), torch.cat(residuals).cpu())


def block_cg(
    product: Callable[[Tensor], Tensor], targets: Tensor, tolerance: float, iterations: int
) -> Tensor:
    """X with XA = `targets`, for A symmetric and positive definite. Vectors are rows."""
    solved, residuals, directions = torch.zeros_like(targets), targets.clone(), targets
    for _ in range(iterations):
        if not residuals.norm(dim=1).max() > tolerance:  # Also ends at NaN.
            break
        p = _orthonormal(directions)
        q = product(p)
        inner = p @ q.T
        steps = torch.linalg.solve(inner, p @ residuals.T).T
        solved.addmm_(steps, p)
        residuals.addmm_(steps, q, alpha=-1)
        directions = residuals - torch.linalg.solve(inner, q @ residuals.T).T @ p
    return solved


def _orthonormal(vectors: Tensor) -> Tensor:
    basis, triangle = torch.linalg.qr(vectors.T)
    turn, lengths, _ = torch.linalg.svd(triangle, full_matrices=False)
    kept: Tensor = turn[:, lengths > _DEPENDENT * lengths[0]].T @ basis.T
    return kept


class _GaussNewton:
    """G = mean JᵀHJ over the training inputs, with the parameters as one vector."""

    def __init__(self, network: nn.Module, inputs: Tensor, distance: str) -> None:
        self.network = frozen_copy(network).double()
        self._inputs, self._distance = _double(inputs), Distance(distance)
        self._shapes = {name: p.shape for name, p in self.network.named_parameters()}
        self.origin = nn.utils.parameters_to_vector(self.network.parameters())
        self._row_size = measure_row_size(self.network, self._inputs)

    def gradient(self, row: Tensor, label: Tensor) -> Tensor:
        point = self.origin.clone().requires_grad_()
        outputs = self._outputs(_double(row[None]), point)
        loss = self._distance.losses(outputs, label[None])
        return torch.autograd.grad(loss.sum(), point)[0]

    def times(self, vectors: Tensor) -> Tensor:
        total = torch.zeros_like(vectors)
        for inputs in self._inputs.split(max(2, _PASS_LIMIT // (len(vectors) * self._row_size))):
            try:
                with forward_mode_setup():
                    total += torch.vmap(partial(self._product, inputs))(vectors)
            except RuntimeError as error:
                if not lacks_transform(error):
                    raise
                raise Unsupported(f"cg cannot linearize the network: {describe(error)}") from error
        return total / len(self._inputs)

    def _product(self, inputs: Tensor, vector: Tensor) -> Tensor:
        run = partial(self._outputs, inputs)
        outputs, change = torch.func.jvp(run, (self.origin,), (vector,))[:2]
        curved = self._distance.hessian_times(outputs, change)
        pulled: Tensor = torch.func.vjp(run, self.origin)[1](curved)[0]
        return pulled

    def _outputs(self, inputs: Tensor, point: Tensor) -> Tensor:
        parts = point.split([shape.numel() for shape in self._shapes.values()])
        named = {n: part.view(s) for (n, s), part in zip(self._shapes.items(), parts, strict=True)}
        outputs: Tensor = call_with(self.network, named, two_or_more(inputs).clone())
        return outputs[: len(inputs)]


def _double(inputs: Tensor) -> Tensor:
    return inputs.double() if inputs.is_floating_point() else inputs
