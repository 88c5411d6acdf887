"""From a batch as the user's data yields it to its inputs, its labels and its counted positions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.inputs.selection import Key, Keys, pick

IGNORED = -100
"""The label of a position that has none."""
ATTENTION_MASK, LABELS = "attention_mask", "labels"


class Picked(NamedTuple):
    inputs: dict[str | int, Tensor]
    """By keyword or by position."""
    several: bool
    """Whether they were given as several, even if there is just one."""
    labels: Tensor | None
    counted: Tensor | None
    """Boolean: the positions of the outputs that count."""

    @property
    def widths(self) -> list[int]:
        """Of every tensor, the length of its second axis, or 0."""
        tensors = (*self.inputs.values(), self.labels, self.counted)
        return [0 if one is None or one.ndim < 2 else one.shape[1] for one in tensors]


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
    widths: tuple[int, ...] | None = None
    """What `Picked.widths` are padded to."""

    def __call__(self, item: Any) -> Picked:
        if isinstance(item, Mapping) and self.pad_id is not None:
            item = self._with_mask(item)
        given, labels = self._select(item)
        several = isinstance(given, Mapping | tuple | list) and bool(given)
        inputs: dict[str | int, Tensor]
        if several and isinstance(given, Mapping):
            inputs = {name: as_tensor(given[name], f"inputs {name!r}") for name in sorted(given)}
        else:
            values = given if several else [given]
            inputs = {place: as_tensor(one, "inputs") for place, one in enumerate(values)}
        if labels is not None and self.next_token:
            labels = _shifted(labels, item)
        counted = None
        if self.mask_key == LABELS:
            if labels is None:
                raise FsdError("mask_key='labels' needs labels. Name them with label_key.")
            counted = labels != IGNORED
        elif self.mask_key is not None:
            counted = as_tensor(_take(item, self.mask_key, "mask_key"), "mask values") != 0
        return self.padded(Picked(inputs, several, labels, counted))

    def padded(self, picked: Picked) -> Picked:
        if self.widths is None:
            return picked
        widths = iter(self.widths)

        def pad(values: Any, filler: int) -> Any:
            if not (width := next(widths)) or values.shape[1] == width:
                return values
            margins = (*[0, 0] * (values.ndim - 2), 0, width - values.shape[1])
            return functional.pad(values, margins, value=filler)

        inputs = {key: pad(one, self._filler(key, one)) for key, one in picked.inputs.items()}
        return Picked(inputs, picked.several, pad(picked.labels, IGNORED), pad(picked.counted, 0))

    def _filler(self, key: Key, values: Tensor) -> int:
        if key == LABELS:
            return IGNORED
        are_ids = str(key).endswith("input_ids") or (key == 0 and not values.is_floating_point())
        return (self.pad_id or 0) if are_ids else 0

    def _with_mask(self, item: Mapping[Any, Any]) -> dict[Any, Any]:
        """As a tokenizer would have padded it. Columns of text are left alone."""
        columns = dict(item)
        if ATTENTION_MASK not in columns and "input_ids" in columns:
            ids = columns["input_ids"]
            lengths = torch.tensor([len(row) for row in ids])
            columns[ATTENTION_MASK] = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
        for key, rows in columns.items():
            if isinstance(rows, list) and rows and _is_numeric(rows[0]):
                each = [torch.as_tensor(row) for row in rows]
                ragged = len({row.shape[:1] for row in each}) > 1
                filler = self._filler(key, each[0])
                columns[key] = pad_sequence(each, True, filler) if ragged else torch.stack(each)
        return columns

    def _select(self, item: Any) -> tuple[Any, Tensor | None]:
        """Without keys, the inputs are a batch's first item and the labels its second."""
        labels, key = None, self.input_key
        if key is None:
            if isinstance(item, Mapping):
                raise FsdError(
                    f"The data yields dicts with the keys {list(item)}. Name the network's inputs "
                    "with input_key, and the labels, if any, with label_key."
                )
            inputs, labels, *_ = [*item, None] if isinstance(item, tuple | list) else [item, None]
        elif isinstance(key, str | int):
            inputs = _take(item, key)
        elif isinstance(key[0], str):
            inputs = {one: _take(item, one) for one in key}
        else:
            inputs = [_take(item, one) for one in key]
        if self.label_key is not None:
            labels = _take(item, self.label_key, "label_key")
        return inputs, None if labels is None else as_tensor(labels, "labels")


def _take(item: Any, key: Key, argument: str = "input_key") -> Any:
    return pick(item, key, argument, "a batch of the data")


def _is_numeric(value: object) -> bool:
    while isinstance(value, Sequence) and not isinstance(value, str | bytes) and value:
        value = value[0]
    is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    return is_array or isinstance(value, int | float | Tensor)


def _shifted(labels: Tensor, item: Any) -> Tensor:
    """Each position with the token that follows it. Padding neither predicts nor is predicted."""
    later = labels[:, 1:].long()
    if isinstance(item, Mapping) and ATTENTION_MASK in item:
        real = as_tensor(item[ATTENTION_MASK], "mask values").to(later.device) != 0
        later = later.where(real[:, 1:] & real[:, :-1], IGNORED)
    return functional.pad(later, (0, 1), value=IGNORED)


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
