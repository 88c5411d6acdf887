"""From a batch as the user's data yields it to its inputs, its labels and its counted positions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.inputs.selection import (
    ATTENTION_MASK,
    COUNTED,
    Key,
    Keys,
    Part,
    join,
    pick,
)

IGNORED = -100
"""The label of a position that has none."""
LABELS, DECODER_IDS, DECODER_MASK = "labels", "decoder_input_ids", "decoder_attention_mask"
TARGETS = "labels of the outputs"
"""Where `Picked` has the labels. Under `LABELS`, they are an input of an encoder-decoder."""

MAIN_INPUTS = {"input_ids": 1, "input_values": 1, "input_features": 2, "pixel_values": 3}
"""What tokenizers and processors call a batch's main entry, with the axes of one example."""
_TAIL = 16


@dataclass(frozen=True)
class Picked:
    """A batch's tensors. Each has a row for each example."""

    tensors: dict[Key, Tensor]
    """The inputs, by keyword or by position. Then any `COUNTED` mask and `TARGETS`."""
    several: bool
    """Whether the inputs were given as several, even if there is just one."""
    lengths: dict[Key, Tensor] = field(default_factory=dict)
    """For the tensors that are padded on the right: how much of each row is real."""

    def __len__(self) -> int:
        return len(next(iter(self.tensors.values())))

    def __getitem__(self, rows: slice | Tensor | list[int]) -> Self:
        tensors = {key: one[rows] for key, one in self.tensors.items()}
        lengths = {key: one[rows] for key, one in self.lengths.items()}
        return type(self)(tensors, self.several, lengths)

    @property
    def inputs(self) -> dict[Key, Tensor]:
        return {key: one for key, one in self.tensors.items() if key not in (COUNTED, TARGETS)}

    @property
    def labels(self) -> Tensor | None:
        return self.tensors.get(TARGETS)

    @property
    def widths(self) -> tuple[int, ...]:
        """Of every tensor, the length of its second axis, or 0."""
        return tuple(one.shape[1] if one.ndim > 1 else 0 for one in self.tensors.values())

    @property
    def sizes(self) -> Tensor:
        """For each row, the sum of what its `widths` would be if it were trimmed."""
        widths = zip(self.tensors, self.widths, strict=True)
        fixed = sum(width for key, width in widths if key not in self.lengths)
        return sum(self.lengths.values(), torch.full((len(self),), fixed, device="cpu"))

    def trimmed(self) -> Self:
        """Without the padding that all rows have."""
        return self.cut({key: max(1, int(one.max())) for key, one in self.lengths.items()})

    def cut(self, widths: Mapping[Key, int]) -> Self:
        tensors = {
            k: one[:, : widths[k]] if k in widths else one for k, one in self.tensors.items()
        }
        lengths = {k: n.clamp_max(widths[k]) if k in widths else n for k, n in self.lengths.items()}
        return type(self)(tensors, self.several, lengths)

    def to(self, dtype: torch.dtype, device: torch.device) -> Self:
        """Floating-point inputs take the dtype."""
        tensors = {
            key: one.to(device, dtype if one.is_floating_point() and key != TARGETS else one.dtype)
            for key, one in self.tensors.items()
        }
        return replace(self, tensors=tensors)

    @property
    def rows(self) -> Tensor:
        """What a view of the network takes."""
        given = [one for key, one in self.tensors.items() if key != TARGETS]
        return given[0] if self.parts is None else join(given)

    @property
    def parts(self) -> tuple[Part, ...] | None:
        """The several inputs within a row. None if there is one."""
        if not self.several and COUNTED not in self.tensors:
            return None
        given = ((key, one) for key, one in self.tensors.items() if key != TARGETS)
        return tuple(Part.of(key if isinstance(key, str) else None, one) for key, one in given)


@dataclass(frozen=True)
class Picker:
    input_key: Keys | None = None
    label_key: Key | None = None
    mask_key: Key | None = None
    """The entry that is nonzero at the counted positions. `LABELS`: those that have a label."""
    next_token: bool = False
    """Whether a position's label stands one place later, as a causal model takes them."""
    pad_id: int | None = None
    """For token ids. None: the sequences must have one length."""
    finds_padding: bool = False
    """Whether runs of that id at the ends of a row are padding, in a batch that has no mask."""
    along: tuple[Key, ...] = ()
    """The tensors that have an entry for each token. Their padding is moved to the right."""
    along_decoder: tuple[Key, ...] = ()
    """Those that have one for each token of an encoder-decoder's target."""
    target_padding: tuple[int, int] | None = None
    """The id that a tokenizer pads such targets with, and how many of those end a text."""
    widths: tuple[int, ...] | None = None
    """What `Picked.widths` are padded to."""
    exclusive: tuple[str, int] | None = None
    """A distance under which an example cannot have several classes, and the labels' axis."""

    def __call__(self, item: Any) -> Picked:
        real = None
        if isinstance(item, Mapping) and self.pad_id is not None:
            item, real = self.columns(item)
        tensors, several = self._select(item, real)
        lengths: dict[Key, Tensor] = {}
        if self.along:
            real = _all_of(tensors[self.along[0]]) if real is None else real
            real = _pad_on_the_right(tensors, self.along, real)
            lengths = dict.fromkeys(self.along, real.sum(1).cpu())
        if self.along_decoder and (targets := self._real_targets(tensors)) is not None:
            targets = _pad_on_the_right(tensors, self.along_decoder, targets)
            if TARGETS in self.along_decoder:
                tensors[TARGETS] = tensors[TARGETS].long().where(targets, IGNORED)
        if (labels := tensors.pop(TARGETS, None)) is not None:
            labels = self._paired(labels, real)
            if self.mask_key == LABELS:
                tensors[COUNTED] = labels != IGNORED
            tensors[TARGETS] = labels
        elif self.mask_key == LABELS:
            raise FsdError("mask_key='labels' needs labels. Name them with label_key.")
        if self.along_decoder and COUNTED in tensors:
            lengths |= dict.fromkeys(self.along_decoder, _last_true(tensors[COUNTED]).cpu())
        lengths = {key: one for key, one in lengths.items() if key in tensors}
        return self.padded(Picked(tensors, several, lengths))

    def padded(self, picked: Picked) -> Picked:
        if self.widths is None or self.widths == picked.widths:
            return picked
        tensors = dict(picked.tensors)
        for key, now, wanted in zip(tensors, picked.widths, self.widths, strict=False):
            if now and now != wanted:
                margins = (*[0, 0] * (tensors[key].ndim - 2), 0, wanted - now)
                filler = self._filler(key, tensors[key])
                tensors[key] = functional.pad(tensors[key], margins, value=filler)
        return replace(picked, tensors=tensors)

    def columns(self, item: Mapping[Any, Any]) -> tuple[dict[Any, Any], Tensor | None]:
        """As a tokenizer would have padded them, and where the main input is no padding."""
        columns = dict(item)
        for key, rows in item.items():
            if isinstance(rows, list) and is_numeric(rows):
                columns[key] = self._stacked(key, rows)
        main = next((name for name in MAIN_INPUTS if name in item), None)
        if isinstance(columns.get(DECODER_IDS), Tensor) and DECODER_MASK not in item:
            columns[DECODER_MASK] = _within(columns[DECODER_IDS], item[DECODER_IDS]).long()
        if ATTENTION_MASK in item:
            real = as_tensor(columns[ATTENTION_MASK], "mask values") != 0
            if real.ndim == 3 and real.shape == getattr(columns.get("input_ids"), "shape", None):
                columns |= _choices_padded_on_the_right(columns, real)
            return columns, real if real.ndim == 2 else None
        if main is None or (values := as_tensor(columns[main], f"inputs {main!r}")).ndim < 2:
            return columns, None
        real = _within(values, item[main])
        if main == "input_values" and values.ndim == 2 and len(values) > 1 and real.all():
            real = _before_silence(values)
        elif main == "input_ids" and self.finds_padding:
            is_token = (values != self.pad_id) & real
            real = is_token.cummax(1).values & is_token.flip(1).cummax(1).values.flip(1)
        # Positions without a mask mark the borders of packed sequences, which a mask would hide.
        if MAIN_INPUTS[main] == values.ndim - 1 == 1 and "position_ids" not in item:
            columns[ATTENTION_MASK] = real.long()
        return columns, real

    def _real_targets(self, tensors: dict[Key, Tensor]) -> Tensor | None:
        """Where a decoder's side is no padding. Labels show that only on their left."""
        if DECODER_MASK in tensors:
            return tensors[DECODER_MASK] != 0
        if LABELS not in tensors or self.target_padding is None:
            return None
        labels = tensors[LABELS]
        is_padding, ignored = labels == self.target_padding[0], labels == IGNORED
        # Otherwise they leave out a prompt.
        if not ignored[:, -1].any() and not ignored[:, 0].all():
            is_padding |= ignored
        return (~is_padding).cummax(1).values

    def _stacked(self, key: Key, rows: list[Any]) -> Tensor | list[Any]:
        try:
            each = [torch.as_tensor(row) for row in rows]
            if len({row.shape[:1] for row in each}) == 1:
                return torch.stack(each)
            return pad_sequence(each, True, self._filler(key, each[0]))
        except (RuntimeError, TypeError, ValueError):  # It is refused if it is used.
            return rows

    def _filler(self, key: Key, values: Tensor) -> int:
        if key in (TARGETS, LABELS, self.label_key):
            return IGNORED
        are_ids = str(key).endswith("input_ids") or (key == 0 and not values.is_floating_point())
        return (self.pad_id or 0) if are_ids else 0

    def _select(self, item: Any, real: Tensor | None) -> tuple[dict[Key, Tensor], bool]:
        """Without keys, the inputs are a batch's first item and the labels its second."""
        given: Any
        labels, key = None, self.input_key
        if key is None:
            if isinstance(item, Mapping):
                raise FsdError(
                    f"The data yields dicts with the keys {list(item)}. Name the network's inputs "
                    "with input_key, and the labels, if any, with label_key."
                )
            given, labels, *_ = [*item, None] if isinstance(item, tuple | list) else [item, None]
        elif isinstance(key, str | int):
            given = _take(item, key)
        elif isinstance(key[0], str):
            given = {one: _take(item, one) for one in key}
        else:
            given = [_take(item, one) for one in key]
        several = isinstance(given, Mapping | tuple | list) and bool(given)
        tensors: dict[Key, Tensor]
        if several and isinstance(given, Mapping):
            tensors = {name: as_tensor(given[name], f"inputs {name!r}") for name in sorted(given)}
        else:
            values = given if several else [given]
            tensors = {place: as_tensor(one, "inputs") for place, one in enumerate(values)}
        if len(set(counts := [len(one) for one in tensors.values()])) > 1:
            named = dict(zip(tensors, counts, strict=True))
            raise FsdError(
                f"The data's inputs have different numbers of rows: {named}. Each needs one for "
                "every example. Reshape them so, and wrap the network in a module that undoes that."
            )
        if self.mask_key == ATTENTION_MASK and real is not None:
            tensors[COUNTED] = real
        elif self.mask_key not in (None, LABELS):
            mask = _take(item, self.mask_key, "mask_key")
            tensors[COUNTED] = as_tensor(mask, "mask values") != 0
        labels = labels if self.label_key is None else _take(item, self.label_key, "label_key")
        if labels is not None:
            tensors[TARGETS] = as_tensor(labels, "labels")
        for slot, role in ((COUNTED, "masks"), (TARGETS, "labels")):
            if slot in tensors and len(tensors[slot]) != counts[0]:
                raise FsdError(f"The data has {counts[0]} inputs but {len(tensors[slot])} {role}.")
        return tensors, several

    def _paired(self, labels: Tensor, real: Tensor | None) -> Tensor:
        """Each position with the label that it predicts. Padding neither predicts nor is one."""
        if self.exclusive is not None:
            name, axis = self.exclusive
            if ((labels == 0) | (labels == 1)).all() and (labels.sum(axis) > 1).any():
                raise FsdError(
                    f"An example has several labels, but {name!r} takes a softmax over them, and "
                    "would miss a change that all logits share. Use 'bernoulli-kl'."
                )
        if self.target_padding is not None:
            pad_id, closing = self.target_padding
            ends = _last_true(labels != pad_id) + closing
            places = torch.arange(labels.shape[1], device=labels.device)
            labels = labels.long().where(places < ends[:, None], IGNORED)
        is_masked = real is not None and (self.next_token or TARGETS in self.along)
        if real is not None and is_masked and not labels.is_floating_point() and labels.ndim == 2:
            labels = labels.long().where(real.to(labels.device), IGNORED)
        if not self.next_token:
            return labels
        later = functional.pad(labels[:, 1:].long(), (0, 1), value=IGNORED)
        return later if real is None else later.where(real.to(later.device), IGNORED)


def _pad_on_the_right(tensors: dict[Key, Tensor], keys: Sequence[Key], real: Tensor) -> Tensor:
    """Moves each row's real tokens to its start, where they would stand if it were alone."""
    present = [key for key in keys if key in tensors]
    for key in present:
        if tensors[key].shape[:2] != real.shape:
            raise FsdError(
                f"A batch has sequences of shape {tuple(real.shape)}, but its {key!r} has shape "
                f"{tuple(tensors[key].shape)}."
            )
    if (real[:, 1:] > real[:, :-1]).any():
        order = (~real).byte().argsort(dim=1, stable=True)
        for key in present:
            places = order.to(tensors[key].device).view(
                *order.shape, *[1] * (tensors[key].ndim - 2)
            )
            tensors[key] = tensors[key].take_along_dim(places, 1)
        real = real.gather(1, order)
    if COUNTED in present and tensors[COUNTED].ndim == 2:
        tensors[COUNTED] = tensors[COUNTED] & real.to(tensors[COUNTED].device)
    return real


def _choices_padded_on_the_right(columns: dict[Any, Any], real: Tensor) -> dict[Key, Tensor]:
    """For multiple choice, where an example has several sequences."""
    flat = {
        key: as_tensor(one, "inputs").flatten(0, 1)
        for key, one in columns.items()
        if getattr(one, "shape", None) == real.shape
    }
    _pad_on_the_right(flat, list(flat), real.flatten(0, 1))
    return {key: one.view(real.shape) for key, one in flat.items()}


def _within(padded: Tensor, rows: Any) -> Tensor:
    """Where the rows, which may differ in length, have entries."""
    lengths = torch.tensor([len(row) for row in rows], device=padded.device)
    return torch.arange(padded.shape[1], device=padded.device) < lengths[:, None]


def _before_silence(samples: Tensor) -> Tensor:
    """Some feature extractors pad sound with zeros, and give no mask."""
    tails = samples[:, -_TAIL:]
    if samples.shape[1] > _TAIL and ((tails == tails[:, :1]) & (tails != 0)).all(1).any():
        raise FsdError(
            "A sound ends in a constant, which may be padding, and the batch has no mask. Call the "
            "feature extractor with return_attention_mask=True."
        )
    sounds = (samples != 0).flip(1).cummax(1).values.flip(1)
    return sounds | ~sounds[:, :1]


def _all_of(sequences: Tensor) -> Tensor:
    return torch.ones(sequences.shape[:2], dtype=torch.bool, device=sequences.device)


def _last_true(flags: Tensor) -> Tensor:
    """For each row, the length up to its last true entry."""
    return (flags * torch.arange(1, flags.shape[1] + 1, device=flags.device)).amax(1)


def _take(item: Any, key: Any, argument: str = "input_key") -> Any:
    return pick(item, key, argument, "a batch of the data")


def is_numeric(value: object) -> bool:
    while isinstance(value, Sequence) and not isinstance(value, str | bytes) and value:
        value = value[0]
    is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    return is_array or isinstance(value, int | float | Tensor)


def as_tensor(values: object, role: str) -> Tensor:
    if isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
        # torch takes neither read-only memory, negative strides nor foreign byte orders.
        native = np.require(values, values.dtype.newbyteorder("="), ["C", "W"])
        values = torch.from_numpy(native)
    if not isinstance(values, Tensor):
        kind = getattr(values, "dtype", type(values).__name__)
        raise FsdError(f"The data's {role} must be a numeric tensor or array, not {kind}.")
    if values.ndim == 0:
        raise FsdError(f"The data's {role} have no batch axis.")
    return values.detach()
