"""The true FSD (equation 1), against which every estimator is measured."""

from typing import Literal

import torch
from torch import nn

from fsdbench.estimators.basics.progress import showing
from fsdbench.estimators.basics.randomness import private_randomness
from fsdbench.estimators.core.comparison import compare
from fsdbench.estimators.core.drift import Drift
from fsdbench.estimators.inputs.batches import BATCH_ROWS, Batches, Data
from fsdbench.estimators.inputs.inspection import InputOptions, inspect
from fsdbench.estimators.inputs.selection import Key, Keys
from fsdbench.estimators.networks.handling import placement, require_finite, require_module
from fsdbench.estimators.networks.wrappers import unwrapped


def drift(
    anchor: nn.Module,
    model: nn.Module,
    data: Data,
    *,
    distance: str | None = None,
    temperature: float = 1.0,
    input_key: Keys | None = None,
    label_key: Key | None = None,
    output_key: Keys | None = None,
    mask_key: Key | Literal[False] | None = None,
    per: Literal["example", "position"] | None = None,
    class_axis: int | None = None,
    layer: str | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> Drift:
    """The true FSD with its standard error, its quantiles and the examples that moved most.

    Each network runs in eval mode, in its own dtype and on its own device. Distances are taken and
    summed in float64.

    Args:
        anchor: The network to measure from.
        model: Any network whose outputs have the same shape.
        data: In any form that `fit` takes.
        distance: As in `fit`.
        temperature: As in `fit`.
        input_key: As in `fit`.
        label_key: As in `fit`.
        output_key: As in `fit`.
        mask_key: As in `fit`.
        per: As in `fit`.
        class_axis: As in `fit`.
        layer: As in `fit`.
        batch_size: The most rows in a pass. None: as many as suit the size of the outputs.
        progress: As in `fit`.
    """
    keys = input_key, label_key, output_key, mask_key
    options = InputOptions(distance, temperature, *keys, per, class_axis, layer, batch_size)
    for role, network in (("anchor", anchor), ("model", model)):
        require_module(network, role)
        require_finite(network, role)
    anchor, model = unwrapped(anchor), unwrapped(model)
    (dtype, device), other_dtype = placement(anchor), placement(model)[0]
    batches = Batches(
        data,
        torch.promote_types(dtype, other_dtype),
        device,
        batch_size or BATCH_ROWS,
        input_key=input_key,
        label_key=label_key,
    )
    with torch.no_grad(), private_randomness(0, device), showing("Comparing" if progress else None):
        layout = inspect(anchor, batches, options, ranks_classes=True)
        return compare(anchor, model, layout, batch_size)


def true_fsd(
    anchor: nn.Module,
    model: nn.Module,
    data: Data,
    *,
    distance: str | None = None,
    temperature: float = 1.0,
    input_key: Keys | None = None,
    label_key: Key | None = None,
    output_key: Keys | None = None,
    mask_key: Key | Literal[False] | None = None,
    per: Literal["example", "position"] | None = None,
    class_axis: int | None = None,
    layer: str | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> float:
    """The mean distance between the two networks' outputs over all the data: `drift`'s mean.

    Args:
        anchor: The network to measure from.
        model: Any network whose outputs have the same shape.
        data: In any form that `fit` takes.
        distance: As in `drift`.
        temperature: As in `drift`.
        input_key: As in `drift`.
        label_key: As in `drift`.
        output_key: As in `drift`.
        mask_key: As in `drift`.
        per: As in `drift`.
        class_axis: As in `drift`.
        layer: As in `drift`.
        batch_size: As in `drift`.
        progress: As in `drift`.
    """
    return drift(**locals()).mean
