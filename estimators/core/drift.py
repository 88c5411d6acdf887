"""How far a model has moved from an anchor, example by example."""

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fsdbench.estimators.basics.errors import FsdError


@dataclass(frozen=True, eq=False)
class Drift:
    """What `drift` returns. Its tensors are on the CPU, and in the data's order.

    Args:
        sums: Each example's distance, summed over its counted positions.
        counts: What each sum is divided by: its positions under `per="position"`, and else 1.
        values: What quantiles are taken of: one for each position, or for each example.
        positions: The counted positions in all.
        agreement: The share of those at which both networks have the same top class. For a
            sentence encoder, the share of texts that keep their nearest neighbour, or NaN.
        perplexity_ratio: The model's perplexity over the anchor's. None without class labels.
        distance: The name of the distance, as it was given or worked out.
        per: "example" or "position", as it was given or worked out.
    """

    sums: Tensor
    counts: Tensor
    values: Tensor
    positions: int
    agreement: float
    perplexity_ratio: float | None
    distance: str
    per: str

    @property
    def mean(self) -> float:
        """The true FSD."""
        return float(self.sums.sum() / self.counts.sum())

    @property
    def standard_error(self) -> float:
        """Of the mean, if examples were drawn anew. Positions within one are not independent."""
        if (n := len(self.sums)) < 2:
            return math.nan
        residuals = self.sums - self.mean * self.counts
        return math.sqrt(residuals.square().sum() * n / (n - 1)) / float(self.counts.sum())

    @property
    def per_example(self) -> Tensor:
        """An example without a counted position has 0."""
        return self.sums / self.counts.clamp_min(1)

    def quantile(self, share: float) -> float:
        """The distance that this share of the positions, or of the examples, stays below.

        Args:
            share: From 0 to 1.
        """
        if not 0 <= share <= 1:
            raise FsdError(f"A quantile needs a share from 0 to 1, not {share}.")
        return float(np.quantile(self.values.numpy(), share))

    def worst(self, count: int = 5) -> Tensor:
        """The numbers of the examples that moved most, counting from 0, the worst first.

        Args:
            count: How many.
        """
        if count < 0:
            raise FsdError(f"worst needs a count from 0 up, not {count}.")
        return self.per_example.argsort(descending=True, stable=True)[:count]

    def __repr__(self) -> str:
        return (
            f"Drift(mean={self.mean:.4g}, standard_error={self.standard_error:.2g}, "
            f"agreement={self.agreement:.4g}, examples={len(self.sums)})"
        )
