"""What a network's outputs are: which tensor to compare, where its classes lie, and how."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import Tensor

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.inputs import trials
from fsdbench.estimators.inputs.model_info import (
    class_names,
    config_of,
    is_sentence_encoder,
    main_input,
)
from fsdbench.estimators.inputs.picking import Picked, Picker
from fsdbench.estimators.inputs.selection import LOGITS, SENTENCE, SPAN, usual_output_key
from fsdbench.estimators.inputs.trials import Trial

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
