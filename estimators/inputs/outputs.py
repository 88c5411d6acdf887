"""What a network's outputs are: which tensor to compare, its classes, and which positions count."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.inputs import trials
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.inputs.model_info import (
    class_names,
    config_of,
    is_encoder_decoder,
    is_sentence_encoder,
    main_input,
    setting,
    writes_targets,
)
from fsdbench.estimators.inputs.picking import (
    DECODER_MASK,
    IGNORED,
    LABELS,
    TARGETS,
    Picked,
    Picker,
)
from fsdbench.estimators.inputs.selection import (
    ATTENTION_MASK,
    COUNTED,
    LOGITS,
    SENTENCE,
    SPAN,
    Key,
    require_fitting,
    usual_output_key,
)
from fsdbench.estimators.inputs.trials import Sample, Trial

_SEVERAL_LABELS = "multi_label_classification"


def with_output_key(trial: Trial, row: Picked) -> tuple[Trial, Tensor]:
    """With the key that goes without saying. Also gives the row's outputs."""
    selection, keys = trial.selection, []
    is_open = selection.output_key is None and selection.layer is None
    with ExitStack() as hooks:
        if is_open and not isinstance(trial.runner, torch.jit.ScriptModule):  # It takes no hooks.
            note = trial.runner.register_forward_hook
            hooks.enter_context(note(lambda _, __, result: keys.append(usual_output_key(result))))
        outputs = trial(row)
    if not outputs.is_floating_point() and not outputs.is_complex():
        raise FsdError(f"The anchor returns {outputs.dtype}. Have it return its raw outputs.")
    trial = trial.using(output_key=keys[-1]) if keys else trial
    return trial.using(classes=class_names(trial.runner) if _gives_logits(trial) else None), outputs


def usual_distance(trial: Trial, row: Picked, outputs: Tensor) -> str:
    """A Hugging Face model says what its outputs are. Of others, nothing is assumed."""
    selection, config = trial.selection, config_of(trial.runner)
    if selection.output_key == SENTENCE and is_sentence_encoder(trial.runner):
        return "cosine"
    if config is not None and selection.output_key == SPAN:
        return "kl"
    if config is None or not _gives_logits(trial):
        return "euclidean"
    kind, labels = getattr(config, "problem_type", None), row.labels
    if kind == _SEVERAL_LABELS:
        return "bernoulli-kl"
    classes = outputs.shape[1 if outputs.ndim > 3 else -1]
    if kind == "regression" or outputs.ndim < (2 if selection.prefix is None else 3) or classes < 2:
        return "euclidean"
    if kind is None and labels is not None and labels.shape == outputs.shape:
        return "bernoulli-kl" if 0 <= labels.min() <= labels.max() <= 1 else "euclidean"
    return "kl"


def usual_per(trial: Trial, outputs: Tensor) -> str:
    """Per position where a Hugging Face model has a row of outputs for each token or frame."""
    if config_of(trial.runner) is None or outputs.ndim != 3 or trial.selection.output_key == SPAN:
        return "example"
    is_text = main_input(trial.runner) == "input_ids"
    return "position" if is_text or _gives_logits(trial) else "example"


def class_axis(
    trial: Trial, row: Picked, outputs: Tensor, marks: Sequence[Tensor], distance: Distance
) -> int | None:
    """The axis that labels or masks (`marks`) lack, or else that of the last layer's features.

    None is the last. Where nothing shows it, a softmax is refused.
    """
    selection, shape = trial.selection, outputs.shape
    is_theirs = config_of(trial.runner) is not None and outputs.ndim == 3
    if is_theirs or isinstance(selection.output_key, tuple):
        return None
    is_needed = distance.definition.activation == "softmax"
    axes = list(range(1 if selection.prefix is None else 2, outputs.ndim))
    if is_needed:
        axes = [axis for axis in axes if shape[axis] > 1] or axes[-1:]
    for mark in marks:
        axes = [a for a in axes if shape[1:a] + shape[a + 1 :] == mark.shape[1:]] or axes
    if len(axes) > 1:
        axes = [axis for axis in trials.class_axes(trial, row, outputs) if axis in axes]
    if len(axes) != 1 and is_needed:
        raise FsdError(
            f"An example's outputs have shape {tuple(shape[1:])}, and neither labels nor the last "
            f"layer show which axis has the classes, which {distance.name!r} needs. Name it with "
            "class_axis: 1 for the first after the batch, or -1 for the last."
        )
    return axes[0] if len(axes) == 1 and axes[0] < outputs.ndim - 1 else None


def with_distance(
    trial: Trial, picker: Picker, row: Picked, outputs: Tensor, distance: Distance
) -> tuple[Trial, Picker]:
    """Refuses outputs and labels that the distance would misread."""
    require_logits(trial, row, outputs, distance)
    if distance.definition.activation != "softmax":
        return trial, picker
    selection, kind = trial.selection, getattr(config_of(trial.runner), "problem_type", None)
    if _gives_logits(trial) and kind == _SEVERAL_LABELS:
        raise FsdError(
            f"The anchor gives an example several labels, but {distance.name!r} takes a softmax "
            "over them. Use 'bernoulli-kl'."
        )
    if selection.output_key == SPAN or (selection.prefix is not None and outputs.ndim == 2):
        if picker.mask_key is None:
            return trial.using(class_axis=1 if outputs.ndim > 2 else None, prefix=None), picker
        return trial.using(over_tokens=True), picker
    labels, axis = row.labels, selection.class_axis or -1
    if labels is not None and labels.ndim == outputs.ndim and labels.size(axis) == outputs.size(-1):
        return trial, replace(picker, exclusive=(distance.name, axis))
    return trial, picker


def require_logits(trial: Trial, row: Picked, outputs: Tensor, distance: Distance) -> None:
    if distance.definition.activation is None:
        return
    distance.require_logits(outputs)
    if trials.are_bounded(trial, row, outputs):
        raise FsdError(
            f"The {trial.role}'s outputs are probabilities, and {distance.name!r} expects logits. "
            "Have it return those, or compare the layer that makes them."
        )


def _gives_logits(trial: Trial) -> bool:
    return trial.selection.output_key == LOGITS and trial.selection.layer is None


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
