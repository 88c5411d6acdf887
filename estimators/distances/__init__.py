"""Distances ρ between two networks' outputs (equation 1)."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fsdbench.estimators.basics.errors import FsdError, Unsupported
from fsdbench.estimators.basics.precision import wide, widened

DISTANCES = ("euclidean", "kl")
SECOND_SOFTMAX = (
    "The network's outputs are probabilities, and 'kl' applies a second softmax. "
    "Have it return logits or log-probabilities."
)


def are_probabilities(outputs: Tensor) -> bool:
    slack = max(1e-4, 2 * torch.finfo(outputs.dtype).eps)
    return bool(outputs.min() >= 0 and (widened(outputs).sum(-1) - 1).abs().max() <= slack)


@dataclass(frozen=True)
class Distance:
    """ρ(z₀, z₁), summed within an example and averaged over the batch.

    `euclidean` is ½‖z₁ − z₀‖². `kl` is KL(softmax(z₀/T) ‖ softmax(z₁/T)) along the last axis.
    """

    name: str = "euclidean"
    temperature: float = 1.0

    def __post_init__(self) -> None:
        if self.name not in DISTANCES:
            raise FsdError.unknown("distance", self.name, DISTANCES)
        if not isinstance(self.temperature, int | float) or not 0 < self.temperature < math.inf:
            raise FsdError(f"The temperature must be a positive number, not {self.temperature!r}.")
        if self.name != "kl" and self.temperature != 1:
            raise FsdError("A temperature applies to the 'kl' distance only.")

    def __call__(self, anchor_outputs: Tensor, outputs: Tensor) -> Tensor:
        if anchor_outputs.shape != outputs.shape:
            raise FsdError(
                f"The anchor's outputs have shape {tuple(anchor_outputs.shape)} "
                f"and the model's have shape {tuple(outputs.shape)}."
            )
        self.require_outputs(outputs)
        dtype = torch.promote_types(outputs.dtype, torch.float32)
        z0, z1 = anchor_outputs.to(dtype), outputs.to(dtype)
        if self.name == "euclidean":
            return (z1 - z0).square().sum() / (2 * len(z0))
        value = self._kl(z0, z1)
        if dtype == torch.float64:
            return value
        # Near the anchor, KL is second-order small, and float32's rounding would swamp it. Its
        # gradient is first-order, and keeps the cheaper precision.
        precise = self._kl(z0.detach().double(), z1.detach().double())
        return value + (precise - value.detach()).nan_to_num(0, 0, 0).to(dtype)

    def _kl(self, z0: Tensor, z1: Tensor) -> Tensor:
        log_p = (z0 / self.temperature).log_softmax(-1)
        log_q = (z1 / self.temperature).log_softmax(-1)
        # A class masked with −∞ has no mass and adds nothing; its gap alone would be NaN.
        gap = (log_p - log_q).masked_fill(log_p == -math.inf, 0)
        return (log_p.exp() * gap).sum() / len(z0)

    def require_outputs(self, outputs: Tensor) -> None:
        """Refuse outputs on which `kl` would be zero, or would mix examples, whatever the model."""
        if self.name == "kl" and (outputs.ndim < 2 or outputs.shape[-1] < 2):
            raise Unsupported(
                "The 'kl' distance needs two or more logits on the last axis, but the outputs "
                f"have shape {tuple(outputs.shape)}. Use 'euclidean'."
            )

    def warn_of_probabilities(self, outputs: Tensor, stacklevel: int) -> None:
        if self.name == "kl" and are_probabilities(outputs):
            warnings.warn(SECOND_SOFTMAX, stacklevel=stacklevel + 1)

    def hessian_root(self, outputs: Tensor, chunk: int = 32) -> Iterator[Tensor]:
        """Vectors vₖ with Σₖ vₖvₖᵀ = H, each example's Hessian of ρ in z₁ at z₁ = z₀ = `outputs`.

        H is I for `euclidean`. For `kl` it is (diag p − ppᵀ)/T², and vₖ = √pₖ (eₖ − p)/T.
        Each chunk has shape (at most `chunk`, *outputs.shape).
        """
        width = outputs[0].numel()
        positions = torch.arange(width, device=outputs.device)
        for ks in positions.split(chunk):
            basis = (ks[:, None] == positions).to(outputs.dtype)
            basis = basis.reshape(len(ks), 1, *outputs.shape[1:])
            if self.name == "euclidean":
                yield basis.expand(len(ks), *outputs.shape)
            else:
                p = (widened(outputs) / self.temperature).softmax(-1)
                picked = basis * p.sqrt()
                root = (picked - picked.sum(-1, keepdim=True) * p) / self.temperature
                yield root.to(outputs.dtype)

    def hessian_probes(
        self, outputs: Tensor, count: int, generator: torch.Generator, chunk: int = 32
    ) -> Iterator[Tensor]:
        """`count` random vectors with E[Σ vvᵀ] = H, in chunks like those of `hessian_root`.

        Each is Σₖ ±vₖ/√count, with signs of its own for every example (Hutchinson's estimator).
        """
        for start in range(0, count, chunk):
            shape = (min(chunk, count - start), *outputs.shape)
            bits = torch.randint(2, shape, generator=generator, device=outputs.device)
            signs = (2 * bits - 1).to(wide(outputs.dtype)) / math.sqrt(count)
            if self.name == "kl":
                p = (widened(outputs) / self.temperature).softmax(-1)
                picked = signs * p.sqrt()
                signs = (picked - picked.sum(-1, keepdim=True) * p) / self.temperature
            yield signs.to(outputs.dtype)
