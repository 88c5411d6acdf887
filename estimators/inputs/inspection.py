"""One look at an anchor and its data, which settles how to batch the one and call the other.

It asks the model's library, verifies on a few rows, and refuses what stays in doubt.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import FsdError, Unsupported
from fsdbench.estimators.basics.options import Count, checked
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.inputs import model_info, outputs, trials
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.inputs.outputs import SHIFTED, Masking, with_pairing
from fsdbench.estimators.inputs.picking import (
    LABELS,
    MAIN_INPUTS,
    TARGETS,
    Picked,
    Picker,
    is_numeric,
)
from fsdbench.estimators.inputs.selection import (
    ATTENTION_MASK,
    COUNTED,
    Key,
    Keys,
    Selection,
    require_key,
)
from fsdbench.estimators.inputs.trials import Sample, Trial
from fsdbench.estimators.networks.running import placement

_FIRST_ROWS = 64


@dataclass(frozen=True)
class InputOptions:
    """The arguments of `fit` that have these names."""

    distance: str | None = None
    temperature: float = 1.0
    input_key: Keys | None = None
    label_key: Key | None = None
    output_key: Keys | None = None
    mask_key: Key | Literal[False] | None = None
    per: str | None = None
    class_axis: int | None = None
    layer: str | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        Distance(self.distance or "kl", self.temperature)
        require_key(self.output_key, "output_key", several=True)
        if self.mask_key is not False:
            require_key(self.mask_key, "mask_key")
        checked("class_axis", int | None, self.class_axis)
        checked("layer", str | None, self.layer)
        checked("batch_size", Count | None, self.batch_size)
        if self.per not in (None, "example", "position"):
            raise FsdError.unknown("per", str(self.per), ["example", "position"])


@dataclass(frozen=True)
class Inspection:
    """What `inspect` finds."""

    batches: Batches
    selection: Selection
    distance: Distance
    per: str
    first: Picked
    """The shortest few rows of the first batch."""
    sample: Sample
    output_shape: tuple[int, ...]
    """Of an example. Until the layout is `padded`, that of the sample."""
    one_by_one: bool
    """Whether the anchor takes no more than one row at a time."""


@torch.no_grad()
def inspect(
    anchor: nn.Module,
    batches: Batches,
    options: InputOptions,
    *,
    is_for_summary: bool = False,
    ranks_classes: bool = False,
) -> Inspection:
    """Nothing is padded yet.

    `is_for_summary`: the options are a fitted summary's, so None no longer leaves a choice open.
    `ranks_classes`: the caller needs the axis of the classes even if the distance does not.
    """
    item = _few_rows(batches.first_item())
    picker, constants = _inputs(anchor, item, options)
    first = _first_batch(batches.using(picker), item)[:1].to(*placement(anchor))
    key: Any = options.output_key
    key = tuple(key) if isinstance(key, list) else key
    asked = options.class_axis, options.layer, options.mask_key
    selection = Selection(first.parts, key, None, *asked, constants)
    trial = Trial(anchor, trials.with_packing(selection, anchor, batches.using(picker), first.rows))
    picker, sample = _with_sequences(trial, batches.using(picker), item)
    trial, found = outputs.with_output_key(trial, sample.row)
    trial = trials.with_prefix(trial, sample, found)
    if options.mask_key is not False:
        trials.require_unpadded_choices(trial, sample.row, picker.pad_id, found)
    name = options.distance or outputs.usual_distance(trial, sample.row, found)
    distance = Distance(name, options.temperature)
    has_classes = distance.definition.activation == "softmax"
    is_wanted = has_classes or options.per == "position" or (ranks_classes and name == "euclidean")
    if is_wanted and found.ndim > 2 and options.class_axis is None and not is_for_summary:
        marks = _marks(picker, item, options)
        if axis := outputs.class_axis(trial, sample.row, found, marks, distance):
            trial, found = trial.using(class_axis=axis, prefix=None), found.movedim(axis, -1)
            trial = trials.with_prefix(trial, sample, found)
    found = found[:, trial.selection.prefix :] if trial.selection.prefix else found
    picker = with_pairing(trial, picker, item, sample)
    masking = Masking(trial, batches.using(picker), item, found)
    picker = masking.picker(not is_for_summary, has_classes)
    trial, picker = outputs.with_distance(trial, picker, sample.row, found, distance)

    batches = batches.using(picker)
    first = _first_batch(batches, item)
    first = first[:_FIRST_ROWS]
    shortest = first.sizes.argsort(stable=True)[: 3 if picker.pad_id is None else 2]
    first = first[shortest].to(*placement(anchor))
    mask_key = LABELS if picker.mask_key == LABELS else options.mask_key
    selection = replace(trial.selection, parts=first.parts, mask_key=mask_key)
    per = options.per or outputs.usual_per(trial, found)
    shape = tuple((found.movedim(1, -1) if selection.over_tokens else found).shape[1:])
    one_by_one = not trials.takes_several_rows(trial, sample)
    return Inspection(batches, selection, distance, per, first, sample, shape, one_by_one)


def inspect_like(
    selection: Selection, anchor: nn.Module, batches: Batches, distance: Distance
) -> Inspection:
    """Other data for a summary that has this selection. Its lengths may be others."""
    options = InputOptions(
        distance.name,
        distance.temperature,
        batches.picker.input_key,
        batches.picker.label_key,
        selection.output_key,
        selection.mask_key,
        class_axis=selection.class_axis,
        layer=selection.layer,
    )
    return padded(anchor, inspect(anchor, batches, options, is_for_summary=True))


@torch.no_grad()
def padded(anchor: nn.Module, layout: Inspection) -> Inspection:
    """With all sequences as long as the longest, which takes a pass if they may differ."""
    batches, picker = layout.batches, layout.batches.picker
    if picker.pad_id is None and not picker.along:
        return layout
    widths, shortest = layout.first.widths, layout.first[:1]
    for picked in batches.picked():
        widths = tuple(map(max, zip(widths, picked.widths, strict=True)))
        shortest = min(shortest, picked[[int(picked.sizes.argmin())]], key=lambda p: int(p.sizes))
    picker = replace(picker, widths=widths)
    first, trial = picker.padded(layout.first), Trial(anchor, layout.selection)
    rows = shortest.trimmed(), picker.padded(shortest)
    is_masked = COUNTED in first.tensors
    plain = trial.using(over_tokens=False)
    shape = tuple(plain(rows[1]).shape[1:])
    if layout.one_by_one or (
        rows[0].widths != widths and not trials.ignores_padding(plain, *rows, is_masked)
    ):
        names = tuple(key for key in picker.along if key in first.inputs and isinstance(key, str))
        plain = plain.using(unpadded=names, output_shape=shape)
        if ATTENTION_MASK not in names or not _is_unpadded(plain, *rows):
            raise Unsupported(
                "The sequences differ in length, and padding them changes the anchor's outputs. "
                "Give all one length, or give the data and the anchor an attention_mask."
            )
    selection = replace(plain.selection, parts=first.parts, over_tokens=trial.selection.over_tokens)
    shape = (*shape[1:], shape[0]) if selection.over_tokens else shape
    wide = batches.using(picker)
    return replace(layout, batches=wide, selection=selection, first=first, output_shape=shape)


@torch.no_grad()
def count_positions(anchor: nn.Module, layout: Inspection) -> int:
    """Those that count, in all the data."""
    selection, shape, total = layout.selection, layout.output_shape, 0
    for picked in layout.batches.picked():
        if (counted := selection.counted(picked.rows)) is not None:
            total += int(counted.sum()) * math.prod(shape[counted.ndim - 1 : -1])
        elif selection.unpadded and len(shape) > 1:  # Only the anchor knows each row's frames.
            trial = Trial(anchor, selection)
            total += sum(int(trial(picked[[row]]).any(-1).sum()) for row in range(len(picked)))
        else:
            total += len(picked) * math.prod(shape[:-1])
    if not total:
        raise FsdError("The mask leaves no position to count.")
    return total


def _few_rows(item: Any) -> Any:
    """Of a batch that may hold all the data, in lists that are slow to convert."""
    if isinstance(item, Mapping) and all(isinstance(one, list) for one in item.values()):
        return {key: rows[:_FIRST_ROWS] for key, rows in item.items()}
    return item


def _inputs(
    network: nn.Module, item: Any, options: InputOptions
) -> tuple[Picker, tuple[tuple[str, Any], ...]]:
    """What the network is given of a batch: tensors, and values that hold for all rows."""
    picker, runner = Picker(options.input_key, options.label_key), model_info.runner_of(network)
    pad_id, main = model_info.pad_id_of(runner), model_info.main_input(runner)
    if options.mask_key is not None and options.mask_key is not False:
        picker = replace(picker, pad_id=pad_id)
    if not isinstance(item, Mapping):
        return picker, ()
    is_usual = options.input_key is None and bool({*MAIN_INPUTS, main, "inputs_embeds"} & {*item})
    if is_usual or ATTENTION_MASK in item:
        picker = replace(picker, pad_id=pad_id)
    if not is_usual:
        return picker, ()
    if ATTENTION_MASK not in item and "position_ids" not in item and options.mask_key is not False:
        picker = replace(picker, finds_padding=_looks_padded(runner, item.get("input_ids")))
    columns = picker.columns(item)[0]
    known, labels = model_info.argument_names(runner), model_info.label_names(runner)
    if known is None or model_info.takes_any_keyword(runner):
        known = {*(known or ()), ATTENTION_MASK}
    offered = [key for key in columns if isinstance(key, str) and key not in labels]
    names = [key for key in offered if key in MAIN_INPUTS or key in known]
    if model_info.is_sentence_encoder(runner):
        names = [key for key in offered if not isinstance(columns[key], list)]
    elif main is None and model_info.takes_any_keyword(runner):
        rows = len(columns[names[0]])
        further = [key for key in offered if getattr(columns[key], "shape", ())[:1] == (rows,)]
        names = _if_taken(runner, columns, list(dict.fromkeys(names + further))) or names
    constants = tuple((k, columns[k]) for k in names if isinstance(columns[k], bool | int | str))
    names = [key for key in names if columns[key] is not None and key not in dict(constants)]
    if model_info.writes_targets(runner) and "decoder_input_ids" not in item:
        if LABELS in item:
            names.append(LABELS)  # The model makes its decoder's inputs from them.
        elif _if_taken(runner, columns, names) is None:
            raise FsdError("An encoder-decoder needs its targets too. Give the data labels.")
    usual = (name for name in (SHIFTED, LABELS, "label") if is_numeric(item.get(name)))
    label_key = next(usual, None) if options.label_key is None else options.label_key
    by_position = len(names) == 1 and not constants and main in (None, names[0])
    return replace(
        picker, input_key=names[0] if by_position else names, label_key=label_key
    ), constants


def _looks_padded(network: nn.Module, rows: Any) -> bool:
    """Whether a row begins or ends with two of a token that is used for nothing but padding."""
    if (pad_id := model_info.distinct_pad_id(network)) is None or rows is None:
        return False
    ends = (end for row in rows if len(row) and np.ndim(row[0]) == 0 for end in (row[:2], row[-2:]))
    return any([int(token) for token in end] == [pad_id] * 2 for end in ends)


def _if_taken(network: nn.Module, columns: dict[str, Any], names: list[str]) -> list[str] | None:
    """The names, if the network runs with these entries."""
    row = Picker(names)(columns)[:1].to(*placement(network))
    return names if trials.runs(Trial(network, Selection()), row) else None


def _first_batch(batches: Batches, item: Any) -> Picked:
    """`item` where it has rows, since a shuffling loader's next reading would give others."""
    picked = batches.picker(item)
    return picked if len(picked) else next(batches.picked())


def _with_sequences(trial: Trial, batches: Batches, item: Any) -> tuple[Picker, Sample]:
    """With the inputs that run along a sequence, if the network takes any length of it."""
    picker, first, where = batches.picker, _first_batch(batches, item), placement(trial.network)
    is_batch = isinstance(item, Mapping) and picker.pad_id is not None
    as_given = picker, Sample(first[: 1 if is_batch else 3].to(*where))
    if trial.selection.mask_key is False or trial.selection.packing is not None:
        return as_given
    real = picker.columns(item)[1] if is_batch else None
    if not (along := _along(first, real, model_info.main_input(trial.runner) is not None)):
        return as_given
    aligned = _first_batch(batches.using(replace(picker, along=along)), item)
    lengths = aligned.lengths[along[0]]
    # The shortest that can be halved, or else the longest.
    row = aligned[[int(lengths.where(lengths >= 4, 2**30 - lengths).argmin())]]
    sample = trials.sequence_sample(trial, row.trimmed().to(*where), along)
    return as_given if sample is None else (replace(picker, along=along), sample)


def _along(first: Picked, real: Tensor | None, is_theirs: bool) -> tuple[Key, ...]:
    """The inputs that have an entry for each token or step, the main one first.

    A plain module's real-valued inputs stay as they are: a gap in them may be a missing time step.
    """
    inputs = {
        key: one
        for key, one in first.inputs.items()
        if one.ndim in (2, 3) and key != LABELS and not str(key).startswith("decoder_")
    }
    main = next((k for k in (*MAIN_INPUTS, *inputs) if k in inputs and k != ATTENTION_MASK), None)
    if main is None:
        return ()
    shape, are_ids = (
        inputs[main].shape[:2],
        inputs[main].ndim == 2 and not inputs[main].is_floating_point(),
    )
    if real is None:
        is_sequence = is_theirs and are_ids
    else:
        is_sequence = (is_theirs or are_ids) and real.shape == shape
    others = (key for key, one in inputs.items() if key != main and one.shape[:2] == shape)
    return (main, *others) if is_sequence else ()


def _marks(picker: Picker, item: Any, options: InputOptions) -> list[Tensor]:
    """The first batch's class labels and masks."""
    is_named = options.mask_key not in (None, LABELS) and options.mask_key is not False
    picked = replace(picker, mask_key=options.mask_key if is_named else None)(item)
    marks = [picked.tensors.get(key) for key in (TARGETS, COUNTED)]
    if isinstance(item, Mapping) and ATTENTION_MASK in item and not picker.along:
        marks.append(picker.columns(item)[1])
    return [mark for mark in marks if mark is not None and not mark.is_floating_point()]


def _is_unpadded(trial: Trial, row: Picked, padded: Picked) -> bool:
    """Whether running rows alone has removed what padding did."""
    alone, found = trial.using(unpadded=())(row), trial(padded)
    return trials.same_outputs(alone, found[tuple(map(slice, alone.shape))])
