"""The caller's choices about data and outputs, and what follows from them for one network."""

import warnings
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import FsdError, Unsupported, warn
from fsdbench.estimators.basics.options import Count, checked
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.inputs.calling import with_packing
from fsdbench.estimators.inputs.conventions import (
    pad_id_of,
    predicts_next,
    usual_mask,
    usual_picker,
)
from fsdbench.estimators.inputs.picking import Picked
from fsdbench.estimators.inputs.selection import LOGITS, Key, Keys, Selection, require_key
from fsdbench.estimators.networks.checks import differ, thinned
from fsdbench.estimators.networks.handling import checked_forward


class Reading(NamedTuple):
    batches: Batches
    selection: Selection
    sample: Tensor
    """A few rows of the first batch."""
    outputs: Tensor
    """The anchor's, on those rows, `thinned`."""
    output_size: int
    """The numbers in one row of its whole outputs."""


@dataclass(frozen=True)
class Choices:
    """The arguments of `fit` that have these names."""

    input_key: Keys | None = None
    label_key: Key | None = None
    output_key: Key | None = None
    mask_key: Key | Literal[False] | None = None
    class_axis: int | None = None
    layer: str | None = None
    per: str = "example"
    batch_size: int | None = None

    def __post_init__(self) -> None:
        require_key(self.output_key, "output_key")
        if self.mask_key is not False:
            require_key(self.mask_key, "mask_key")
        checked("class_axis", int | None, self.class_axis)
        checked("layer", str | None, self.layer)
        checked("batch_size", Count | None, self.batch_size)
        if self.per not in ("example", "position"):
            raise FsdError.unknown("per", self.per, ["example", "position"])

    @torch.no_grad()
    def read(self, anchor: nn.Module, batches: Batches, distance: Distance) -> Reading:
        """For an anchor in eval mode. Nothing is padded yet."""
        item = batches.first_item()
        picker = usual_picker(anchor, item, self.input_key, self.label_key)
        if self.mask_key is not None and self.mask_key is not False:
            picker = replace(picker, pad_id=pad_id_of(anchor))
        picker = replace(picker, next_token=predicts_next(anchor, item, picker))
        batches = batches.using(picker)
        sample = _sample(batches)
        selection = Selection(batches.parts, self.output_key, None, self.class_axis, self.layer)
        selection = with_packing(selection, anchor, batches, sample)
        view = selection.view(anchor, always=True)
        outputs = checked_forward(view, sample, "anchor")
        if view.picked_logits:
            selection = replace(selection, output_key=LOGITS)
        mask_key = usual_mask(anchor, item, picker) if self.mask_key is None else self.mask_key
        if mask_key is not None and mask_key is not False:
            masked = replace(picker, mask_key=mask_key)
            if self._fits(masked(item).counted, outputs, distance):
                batches = batches.using(masked)
                sample = _sample(batches)
                selection = replace(selection, parts=batches.parts)
        is_softmax = distance.definition.activation == "softmax"
        if is_softmax and outputs.ndim > 3 and self.class_axis is None:
            warn(
                f"The outputs have shape {tuple(outputs.shape)}, and {distance.name!r} takes their "
                "last axis for the classes. Say where they are with class_axis, such as 1 or -1."
            )
        distance.require_logits(outputs, strict=False)
        distance.check_labels(outputs, picker(item).labels)
        selection = replace(selection, mask_key=self.mask_key)
        return Reading(batches, selection, sample, thinned(outputs), outputs[0].numel())

    def _fits(self, counted: Tensor | None, outputs: Tensor, distance: Distance) -> bool:
        """A mask that the caller has named must fit."""
        assert counted is not None
        is_named = self.mask_key is not None
        has_classes = not is_named or distance.definition.activation == "softmax"
        positions = outputs.shape[1 : outputs.ndim - has_classes]
        fits = positions[: counted.ndim - 1] == counted.shape[1:]
        if is_named and not fits:
            raise FsdError(
                f"mask_key gives shape {tuple(counted.shape[1:])} for an example, which does not "
                f"fit its outputs of shape {tuple(outputs.shape[1:])}."
            )
        return fits and (is_named or counted.ndim > 1)


def _sample(batches: Batches) -> Tensor:
    """Fewer rows of tokens, since each may give a hundred million outputs."""
    return batches.sample()[: 2 if batches.may_have_padding else 3]


@torch.no_grad()
def padded(anchor: nn.Module, reading: Reading) -> Reading:
    """With all sequences as long as the longest, which takes a pass if they may differ."""
    batches, picker = reading.batches, reading.batches.picker
    if picker.pad_id is None:
        return reading
    widths, narrowest = None, None
    for picked in batches.picked():
        widths = tuple(map(max, zip(widths or picked.widths, picked.widths, strict=True)))
        narrowest = min(narrowest or picked, picked, key=lambda one: sum(one.widths))
    assert narrowest is not None
    picker = replace(picker, widths=widths)
    wide = batches.using(picker)
    sample = _sample(wide)
    selection = replace(reading.selection, parts=wide.parts)
    if tuple(narrowest.widths) != widths:

        def outputs(picked: Picked) -> Tensor:
            rows, parts = batches.placed(picked, 2)
            return checked_forward(replace(selection, parts=parts).view(anchor), rows, "anchor")

        short, long = outputs(narrowest), outputs(picker.padded(narrowest))
        share = max(1e-3, 8 * torch.finfo(short.dtype).eps)
        kept = long[:, : short.shape[1]] if picker.mask_key is not None else long
        if kept.shape != short.shape or differ(thinned(short), thinned(kept), share):
            raise Unsupported(
                "The batches differ in length, and padding them changes the anchor's outputs. "
                "Have it take an attention_mask, and leave that in force, or pad all alike."
            )
    return reading._replace(batches=wide, selection=selection, sample=sample)


def read_like(
    selection: Selection,
    anchor: nn.Module,
    batches: Batches,
    distance: Distance,
) -> Reading:
    """Other data for a summary that has this selection. Its lengths may be others."""
    picker = batches.picker
    kept = selection.output_key, selection.mask_key, selection.class_axis, selection.layer
    with warnings.catch_warnings(action="ignore"):  # `fit` has given them.
        choices = Choices(picker.input_key, picker.label_key, *kept)
        return padded(anchor, choices.read(anchor, batches, distance))
