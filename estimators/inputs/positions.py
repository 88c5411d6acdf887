"""Which positions of the outputs count, and which label belongs to each."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.inputs import trials
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.inputs.model_info import is_encoder_decoder, setting, writes_targets
from fsdbench.estimators.inputs.picking import DECODER_MASK, IGNORED, LABELS, TARGETS, Picker
from fsdbench.estimators.inputs.selection import ATTENTION_MASK, COUNTED, Key, require_fitting
from fsdbench.estimators.inputs.trials import Sample, Trial

SHIFTED = "shift_labels"
"""transformers' name for labels that already stand at the places that predict them."""


def with_pairing(trial: Trial, picker: Picker, item: Any, sample: Sample) -> Picker:
    """As the model's own loss pairs labels with places. `item` is the data's first batch."""
    given, by_token = picker(item), trial.selection.prefix is not None
    if (labels := given.labels) is None or labels.ndim < 2:
        return picker
    if writes_targets(trial.runner) and not by_token:
        pad_id, ends = (setting(trial.runner, f"{name}_token_id") for name in ("pad", "eos"))
        if picker.label_key != LABELS or pad_id is None:
            return picker
        closes_texts = pad_id in (ends if isinstance(ends, list) else [ends])
        return replace(picker, target_padding=(pad_id, int(closes_texts)))
    key = next((one for one in (*picker.along, "input_ids", 0) if one in given.inputs), None)
    if key is None or given.tensors[key].shape[:2] != labels.shape[:2]:
        return picker
    if picker.along:
        if not by_token:
            return picker
        picker = replace(picker, along=(*picker.along, TARGETS))
    tokens = given.tensors[key]
    if picker.label_key == SHIFTED or labels.is_floating_point() or labels.ndim != 2:
        return picker
    row = sample.short or sample.row
    row = row.cut({TARGETS: row.tensors[key].shape[1]})
    shifts = trials.shifts_labels(trial.network, row[:1])
    if shifts is None and not tokens.is_floating_point() and tokens.ndim == 2:
        # With no loss to ask: labels that repeat a causal model's tokens are the next ones.
        aligned, whole = picker(item).tensors, trial.using(layer=None)
        repeats = (aligned[TARGETS] == aligned[key]) | (aligned[TARGETS] == IGNORED)
        shifts = bool(repeats.all()) and trials.is_causal(
            lambda ids: whole(replace(row, tensors=row.tensors | {key: ids})), row.tensors[key]
        )
    return replace(picker, next_token=bool(shifts))


@dataclass(frozen=True)
class Masking:
    """Chooses the mask. `outputs` are those of the trials' sample."""

    trial: Trial
    batches: Batches
    item: Any
    outputs: Tensor

    def picker(self, follows_labels: bool, has_classes: bool) -> Picker:
        """`has_classes`: whether the outputs' last axis is one that a mask cannot have."""
        picker, key = self.batches.picker, self.trial.selection.mask_key
        if key is None:
            key = self._usual_key(follows_labels)
        if key is None or key is False:
            return picker
        picker, shape = replace(picker, mask_key=key), self._shape
        counted = picker(self.item).tensors[COUNTED]
        if has_classes and not (self._by_token and len(shape) == 1):
            shape = shape[:-1]
        require_fitting(counted, torch.empty(len(counted), *shape, device="meta"))
        if self._by_token and counted.ndim > 1:
            return replace(picker, along=(*picker.along, COUNTED))
        if self._of_decoder and key in (LABELS, DECODER_MASK):
            inputs = picker(self.item).inputs
            keys = [name for name in inputs if name == LABELS or str(name).startswith("decoder_")]
            keys += [COUNTED, TARGETS] if self._labels_fit else [COUNTED]
            return replace(picker, along_decoder=tuple(keys))
        return picker

    def _usual_key(self, follows_labels: bool) -> Key | None:
        """The positions that predict a label, if each may have one. Otherwise the real tokens."""
        picker, shape = self.batches.picker, self._shape
        is_batch = isinstance(self.item, Mapping) and picker.pad_id is not None
        if self._labels_fit and (follows_labels or self._of_decoder):
            # A mask that leaves nothing out would only keep some estimators from the inputs.
            labels = (picked.tensors[TARGETS] for picked in self.batches.picked())
            if is_batch or any((one == IGNORED).any() for one in labels):
                return LABELS
        if not is_batch:
            return None
        if self._of_decoder:
            mask = picker(self.item).inputs.get(DECODER_MASK)
            fits = mask is not None and len(shape) > 1 and mask.shape[1] == shape[0]
            return DECODER_MASK if fits else None
        if picker.along:
            return ATTENTION_MASK if self._by_token else None
        return self._key_by_shape() if len(shape) > 1 else None

    def _key_by_shape(self) -> Key | None:
        """For a network that takes just one length, so that no experiment can tell."""
        (columns, real), length = self.batches.picker.columns(self.item), self._shape[0]
        mask = columns.get(ATTENTION_MASK)
        if real is not None and (mask is not None or not real.all()):
            if real.shape[1] in self._shape and not real.all():
                return ATTENTION_MASK  # If the first axis is not the mask's, that is refused.
            return ATTENTION_MASK if real.shape[1] == length else None
        if mask is not None and mask.shape[-1] == length:
            raise FsdError(
                f"An attention_mask of shape {tuple(mask.shape)} does not say which tokens are "
                "padding. Name their mask with mask_key, or count all with mask_key=False."
            )
        return None

    @property
    def _by_token(self) -> bool:
        return self.trial.selection.prefix is not None

    @property
    def _of_decoder(self) -> bool:
        return is_encoder_decoder(self.trial.runner) and not self._by_token

    @property
    def _shape(self) -> tuple[int, ...]:
        """Of an example's outputs in the first batch, which is longer than the sample."""
        picker, shape = self.batches.picker, tuple(self.outputs.shape[1:])
        if not self._by_token:
            return shape
        return picker(self.item).tensors[picker.along[0]].shape[1], *shape[1:]

    @property
    def _labels_fit(self) -> bool:
        """Whether there is a class for each position."""
        picker = self.batches.picker
        labels = picker(self.item).labels
        if labels is None or labels.ndim < 2 or labels.is_floating_point():
            return False
        # Where lengths vary, equal shapes may be chance, as between frames and their transcript.
        is_sure = self._of_decoder or not picker.along or TARGETS in picker.along
        return is_sure and labels.shape[1:] == self._shape[:-1]
