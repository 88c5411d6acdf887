"""The true FSD (equation 1), against which every estimator is measured."""

import math

import torch
from torch import nn

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.basics.float64 import double
from fsdbench.estimators.basics.randomness import private_randomness
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.inputs.batches import Batches, Data
from fsdbench.estimators.inputs.calling import choose_selection
from fsdbench.estimators.inputs.selection import Key, Keys, require_key
from fsdbench.estimators.networks.checks import require_comparable, require_deterministic
from fsdbench.estimators.networks.handling import (
    checked_forward,
    placement,
    require_finite,
    require_module,
)
from fsdbench.estimators.networks.modes import evaluating


def true_fsd(
    anchor: nn.Module,
    model: nn.Module,
    data: Data,
    *,
    distance: str = "euclidean",
    temperature: float = 1.0,
    input_key: Keys | None = None,
    label_key: Key | None = None,
    output_key: Key | None = None,
) -> float:
    """The mean distance between the two networks' outputs over all the data, in eval mode.

    The networks run in their own dtype; distances are taken and summed in float64.

    Args:
        anchor: The network to measure from.
        model: The anchor's architecture, with other weights.
        data: In any form that `fit` takes.
        distance: The name of the distance between outputs.
        temperature: As in `fit`.
        input_key: As in `fit`.
        label_key: As in `fit`.
        output_key: As in `fit`.
    """
    rho = Distance(distance, temperature)
    require_module(anchor, "anchor")
    require_comparable(anchor, model, "Move one of the two.")
    require_finite(anchor, "anchor")
    require_finite(model, "model")
    dtype, device = placement(anchor)
    require_key(output_key, "output_key")
    batches = Batches(data, dtype, device, input_key=input_key, label_key=label_key)
    total, count = 0.0, 0
    with (
        torch.no_grad(),
        evaluating(anchor, device),
        evaluating(model, device),
        private_randomness(0, device),
    ):
        for inputs, labels in batches:
            if count == 0:
                selection = choose_selection(anchor, batches, inputs, output_key)
                old, new = selection.view(anchor), selection.view(model)
            z0 = checked_forward(old, inputs, "anchor")
            z1 = double(checked_forward(new, inputs, "model"))
            if count == 0:
                require_deterministic(old, inputs[:3], "anchor")
                rho.require_logits(z0, strict=False)
                rho.check_labels(z0, labels)
            total += float(rho(double(z0), z1)) * len(inputs)
            if not math.isfinite(total):
                raise FsdError(
                    "The networks' outputs give no finite distance on rows "
                    f"{count} to {count + len(inputs) - 1} of the data."
                )
            count += len(inputs)
    return total / count
