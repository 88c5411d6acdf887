"""The true FSD (equation 1), against which every estimator is measured."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.progress import showing
from fsdbench.estimators.basics.randomness import private_randomness
from fsdbench.estimators.core.drift import Drift
from fsdbench.estimators.core.passes import Counting
from fsdbench.estimators.core.tally import Tally
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.inputs.batches import BATCH_ROWS, Batches, Data
from fsdbench.estimators.inputs.reading import Choices, Reading
from fsdbench.estimators.inputs.selection import Key, Keys, Selection
from fsdbench.estimators.networks.checks import differ, require_deterministic, thinned
from fsdbench.estimators.networks.handling import (
    checked_call,
    checked_forward,
    placement,
    require_finite,
    require_module,
)
from fsdbench.estimators.networks.modes import evaluating
from fsdbench.estimators.networks.wrappers import unwrapped

# A pass gives about this many outputs, and computes about this many numbers on the way.
_PASS_OUTPUTS, _PASS_NUMBERS = 2**24, 2**28


def drift(
    anchor: nn.Module,
    model: nn.Module,
    data: Data,
    *,
    distance: str = "euclidean",
    temperature: float = 1.0,
    input_key: Keys | None = None,
    label_key: Key | None = None,
    output_key: Key | None = None,
    mask_key: Key | Literal[False] | None = None,
    per: Literal["example", "position"] = "example",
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
        distance: The name of the distance between outputs.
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
    rho = Distance(distance, temperature)
    choices = Choices(
        input_key, label_key, output_key, mask_key, class_axis, layer, per, batch_size
    )
    for role, network in (("anchor", anchor), ("model", model)):
        require_module(network, role)
        require_finite(network, role)
    anchor, model = unwrapped(anchor), unwrapped(model)
    (dtype, device), (other_dtype, other_device) = placement(anchor), placement(model)
    batches = Batches(
        data,
        torch.promote_types(dtype, other_dtype),
        device,
        batch_size or BATCH_ROWS,
        input_key=input_key,
        label_key=label_key,
    )
    tally = Tally(rho, per == "position")
    with (
        torch.no_grad(),
        evaluating(anchor, device),
        evaluating(model, other_device),
        private_randomness(0, device),
        showing("Comparing" if progress else None),
    ):
        reading = choices.read(anchor, batches, rho)
        for selection, inputs, labels in _passes(anchor, reading, batch_size):
            # So large a row is no stray axis to a network, and is not worth running twice.
            run = checked_call if reading.output_size > 2**16 else checked_forward
            old, new = (selection.view(n, always=True, masked=False) for n in (anchor, model))
            tally.add(
                run(old, inputs, "anchor"),
                run(new, inputs.to(other_device), "model").to(device),
                selection.counted(inputs),
                labels,
            )
    return tally.result()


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
    mask_key: Key | Literal[False] | None = None,
    per: Literal["example", "position"] = "example",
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


def _passes(
    anchor: nn.Module, reading: Reading, batch_size: int | None
) -> Iterator[tuple[Selection, Tensor, Tensor | None]]:
    view, sample = reading.selection.view(anchor, always=True, masked=False), reading.sample
    with Counting() as counter:
        again = checked_forward(view, sample[[0, 0]], "anchor")
    if reading.output_size <= 2**16 or differ(reading.outputs[0], thinned(again)[0], 1e-3):
        require_deterministic(view, reading.batches.sample(), "anchor")
    del again
    rows = min(_PASS_OUTPUTS / reading.output_size, _PASS_NUMBERS / max(1, counter.total / 2))
    for inputs, labels, parts in reading.batches.unpadded():
        step = batch_size or max(1, int(rows * sample[0].numel() / inputs[0].numel()))
        for start in range(0, len(inputs), step):
            part = slice(start, start + step)
            selection = replace(reading.selection, parts=parts)
            yield selection, inputs[part], None if labels is None else labels[part]
