"""The user's data as a checked stream of fixed-size batches."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from operator import length_hint
from typing import Any, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.basics.progress import report
from fsdbench.estimators.inputs.picking import MAIN_INPUTS, Picked, Picker, as_tensor
from fsdbench.estimators.inputs.selection import Key, Keys, require_key

BATCH_ROWS = 512
# A loader holds up to three copies of its batch, which counts where images are large.
_LOADER_ROWS = 64

Array: TypeAlias = Tensor | np.ndarray[Any, Any]
Data: TypeAlias = Array | tuple[Any, ...] | Mapping[str, Any] | Dataset[Any] | DataLoader[Any]
Batch: TypeAlias = tuple[Tensor, Tensor | None]

_ONE_SHOT = "Pass a tensor, a Dataset or a DataLoader that can be read more than once."


class Batches:
    """Yields `(inputs, labels or None)` in batches of `rows`; the last may be shorter.

    Every batch is a copy. The stream can be iterated any number of times. Several inputs come
    joined, as one row for each example.

    Args:
        data: In any form that `fit` takes.
        dtype: What floating-point inputs are cast to.
        device: Where all tensors go.
        rows: Examples in a batch.
        input_key: The name or position of the inputs in a batch; a list, for several inputs.
        label_key: The name or position of the labels in a batch.
    """

    def __init__(
        self,
        data: Data,
        dtype: torch.dtype,
        device: torch.device,
        rows: int = BATCH_ROWS,
        *,
        input_key: Keys | None = None,
        label_key: Key | None = None,
    ) -> None:
        require_key(input_key, "input_key", several=True)
        require_key(label_key, "label_key")
        self._source = _as_source(data, input_key is not None)
        self.picker = Picker(input_key, label_key)
        self._dtype, self._device, self._rows = dtype, device, rows
        self._count: int | None = None
        self._length = _stated_length(data)
        self._had_rows = False

    def __iter__(self) -> Iterator[Batch]:
        return ((picked.rows, picked.labels) for picked in self.picked())

    def picked(self) -> Iterator[Picked]:
        """The batches before their inputs are joined. If lengths may differ, the source's own."""
        seen = 0
        for given in self._read() if self._is_ragged else _regroup(self._read(), self._rows):
            picked = given.to(self._dtype, self._device)
            for inputs in picked.inputs.values():
                _require_finite(inputs, seen)
            report("rows", seen, self._count or self._length)
            seen += len(picked)
            self._had_rows = True
            yield picked
        if not self._had_rows:
            raise FsdError("The data has no rows.")
        if seen == 0:
            raise FsdError(f"The data was empty when read again. {_ONE_SHOT}")
        if self._count not in (None, seen):
            raise FsdError(f"The data had {self._count} rows on one pass and {seen} on the next.")
        self._count = seen

    def using(self, picker: Picker) -> "Batches":
        """The same data, read by another picker."""
        twin = copy.copy(self)
        twin.picker = picker
        return twin

    def first_item(self) -> Any:
        """The source's first batch, as it is."""
        for item in self._source:
            self._had_rows = self._had_rows or not isinstance(self._source, list)
            return item
        raise FsdError("The data has no rows.")

    def count(self) -> int:
        """The number of rows. Reads and checks them all, unless a whole pass has been made."""
        return self._count or sum(map(len, self.picked()))

    def sample(self) -> Tensor:
        """A few inputs, enough to see how a network treats them."""
        return next(self.picked())[:3].rows.clone()  # A view would keep the whole batch alive.

    @property
    def may_have_padding(self) -> bool:
        """Or other positions that do not count."""
        return self.picker.pad_id is not None or self.picker.mask_key is not None

    @property
    def _is_ragged(self) -> bool:
        return self.picker.pad_id is not None and self.picker.widths is None

    def _read(self) -> Iterator[Picked]:
        """The source's own batches, for as long as their rows look like the first."""
        first, seen = None, 0
        for picked in map(self.picker, self._source):
            form = _describe(picked)
            first = first or form
            if form != first and not self._is_ragged:
                raise FsdError(
                    f"Row {seen} of the data has {form}, but row 0 has {first}. "
                    "Pad or resize all examples to one shape."
                )
            seen += len(picked)
            if len(picked):
                yield picked


@dataclass(frozen=True)
class _Columns:
    """A Hugging Face `Dataset`, as dicts of columns."""

    table: Any

    def __iter__(self) -> Iterator[Any]:
        yield from self.table.iter(batch_size=_LOADER_ROWS)


def _collate(rows: list[Any]) -> Any:
    """A tokenizer's or processor's examples stay lists of rows, which may differ in length."""
    if not isinstance(rows[0], Mapping) or not MAIN_INPUTS.keys() & rows[0].keys():
        return default_collate(rows)
    if other := next((row for row in rows if row.keys() != rows[0].keys()), None):
        raise FsdError(f"One example has the keys {list(rows[0])}, and another {list(other)}.")
    return {key: [row[key] for row in rows] for key in rows[0]}


def _is_example(item: Mapping[Any, Any]) -> bool:
    """A batch has one axis more."""
    for name, axes in MAIN_INPUTS.items():
        if name in item:
            return bool(len(item[name])) and np.ndim(item[name][0]) < axes
    return False


def _as_source(data: Any, has_keys: bool) -> Iterable[Any]:
    """Something that yields the data in batches of any size, as often as asked."""
    if isinstance(data, Iterator):
        raise FsdError(f"The data is a one-shot iterator ({type(data).__name__}). {_ONE_SHOT}")
    if isinstance(data, DataLoader):
        return data
    if hasattr(data, "column_names") and hasattr(data, "iter"):
        return _Columns(data)
    if isinstance(data, Dataset):
        return DataLoader(data, batch_size=_LOADER_ROWS, collate_fn=_collate)
    if isinstance(data, list) and data and all(isinstance(item, Mapping) for item in data):
        if _is_example(data[0]):
            return DataLoader(cast(Any, data), batch_size=_LOADER_ROWS, collate_fn=_collate)
        return data
    if isinstance(data, Tensor | np.ndarray | Mapping):
        return [data]
    if isinstance(data, tuple | list) and len(data) == 2 and _is_pair(*data):
        if isinstance(data, list) and not has_keys and _look_alike(*data):
            raise FsdError(
                "This list could be two batches, or inputs and their labels. Join batches with "
                "torch.cat, and pass a pair as a tuple."
            )
        return [data]
    if isinstance(data, tuple) and has_keys:
        return [data]
    for part in data[:2] if isinstance(data, tuple | list) else [data]:
        if hasattr(part, "to_numpy"):
            raise FsdError(f"The data holds a {type(part).__name__}. Pass its .to_numpy().")
    raise FsdError(
        "The data must be a tensor, an (inputs, labels) pair, a dict of tensors, a Dataset or a "
        f"DataLoader, not this {type(data).__name__}."
    )


def _stated_length(data: Any) -> int | None:
    """Only for showing progress: a loader may give fewer rows than its data set has."""
    if isinstance(data, list) and data and isinstance(data[0], Mapping):
        return None
    while isinstance(data, tuple | Mapping) and data:
        data = next(iter(data.values() if isinstance(data, Mapping) else data))
    data = data.dataset if isinstance(data, DataLoader) else data
    return length_hint(data) or None


def _is_pair(inputs: object, labels: object) -> bool:
    arrays = (Tensor, np.ndarray)
    if isinstance(inputs, Mapping):
        inputs = tuple(inputs.values())
    several = inputs if isinstance(inputs, tuple) else [inputs]
    return all(isinstance(one, arrays) for one in several) and (
        labels is None or isinstance(labels, arrays)
    )


def _look_alike(first: Any, second: Any) -> bool:
    """Batches of token ids may differ in length."""
    if not all(isinstance(one, Tensor | np.ndarray) for one in (first, second)):
        return False
    one, other = as_tensor(first, "inputs"), as_tensor(second, "labels")
    if (one.dtype, one.ndim) != (other.dtype, other.ndim):
        return False
    return one.shape[1:] == other.shape[1:] or not one.is_floating_point()


def _describe(picked: Picked) -> str:
    each = [
        f"{key if isinstance(key, str) else 'an input'} of shape {tuple(one.shape[1:])}"
        + (f" and type {one.dtype}" if picked.several and not one.is_floating_point() else "")
        for key, one in picked.inputs.items()
    ]
    labels = picked.labels
    return ", ".join(each) + (
        " and no label" if labels is None else f" and labels of shape {tuple(labels.shape[1:])}"
    )


def _regroup(batches: Iterable[Picked], rows: int) -> Iterator[Picked]:
    """Cut and join batches to `rows` each, so that no result depends on the loader's size."""
    pieces: list[Picked] = []
    held = 0
    for picked in batches:
        start = 0
        while start < len(picked):
            stop = min(start + rows - held, len(picked))
            # A loader may refill one buffer, so a piece that has to wait is copied.
            copies = {key: one[start:stop].clone() for key, one in picked.tensors.items()}
            pieces.append(Picked(copies, picked.several))
            held, start = held + stop - start, stop
            if held == rows:
                yield _join(pieces)
                pieces, held = [], 0
    if pieces:
        yield _join(pieces)


def _join(pieces: list[Picked]) -> Picked:
    if len(pieces) == 1:
        return pieces[0]
    joined = {key: torch.cat([one.tensors[key] for one in pieces]) for key in pieces[0].tensors}
    return Picked(joined, pieces[0].several)


def _require_finite(inputs: Tensor, offset: int) -> None:
    # The sum is a quick screen; it can overflow on its own, so the rows have the last word.
    if not inputs.is_floating_point() or inputs.sum().isfinite():
        return
    bad = (~inputs.isfinite()).reshape(len(inputs), -1).any(1).nonzero()
    if len(bad):
        raise FsdError(
            f"Row {offset + int(bad[0])} of the data (counting from 0) "
            f"holds NaN or infinity as {inputs.dtype}."
        )
