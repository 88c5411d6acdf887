"""The true FSD (equation 1), against which every estimator is measured."""

import math

import torch
from torch import nn

from fsdbench.estimators.batches import Batches, Data
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.errors import FsdError
from fsdbench.estimators.networks import (
    checked_forward,
    evaluating,
    placement,
    require_comparable,
    require_finite,
    require_module,
)
from fsdbench.estimators.randomness import private_randomness


def true_fsd(
    anchor: nn.Module,
    model: nn.Module,
    data: Data,
    *,
    distance: str = "euclidean",
    temperature: float = 1.0,
) -> float:
    """The mean distance between the two networks' outputs over all the data, in eval mode.

    The networks run in their own dtype; distances are taken and summed in float64.
    """
    rho = Distance(distance, temperature)
    require_module(anchor, "anchor")
    require_comparable(anchor, model, "Move one of the two.")
    require_finite(anchor, "anchor")
    require_finite(model, "model")
    dtype, device = placement(anchor)
    total, count = 0.0, 0
    with (
        torch.no_grad(),
        private_randomness(0, device),
        evaluating(anchor, device),
        evaluating(model, device),
    ):
        for inputs, _ in Batches(data, dtype, device):
            z0 = checked_forward(anchor, inputs, "anchor").double()
            z1 = checked_forward(model, inputs, "model").double()
            total += float(rho(z0, z1)) * len(inputs)
            if not math.isfinite(total):
                raise FsdError(
                    "The networks' outputs give no finite distance on rows "
                    f"{count} to {count + len(inputs) - 1} of the data."
                )
            count += len(inputs)
    return total / count
