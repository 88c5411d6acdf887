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

from fsdbench.estimators.basics.errors import FsdError, warn
from fsdbench.estimators.basics.progress import report
from fsdbench.estimators.inputs.picking import Picked, Picker
from fsdbench.estimators.inputs.selection import COUNTED, Key, Keys, Part, join, require_key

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
        input_key: As in `fit`.
        label_key: As in `fit`.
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
        self.parts: tuple[Part, ...] | None = None
        """The several inputs within a row, once a batch has been read. None if there is one."""
        self._source = _as_source(data, input_key is not None)
        self.picker = Picker(input_key, label_key)
        self._dtype, self._device, self._rows = dtype, device, rows
        self._count: int | None = None
        self._length = _stated_length(data)
        self._had_rows = False

    def __iter__(self) -> Iterator[Batch]:
        return self._checked(_regroup(self._read(), self._rows))

    def unpadded(self) -> Iterator[tuple[Tensor, Tensor | None, tuple[Part, ...] | None]]:
        """With the parts of each batch. Where lengths may differ, the source's batches are kept."""
        batches = self._read() if self._is_ragged else _regroup(self._read(), self._rows)
        return ((inputs, labels, self.parts) for inputs, labels in self._checked(batches))

    def using(self, picker: Picker) -> "Batches":
        """The same data, read in another way.

        Args:
            picker: That way.
        """
        twin = copy.copy(self)
        twin.picker = picker
        return twin

    def first_item(self) -> Any:
        """The source's first batch, as it is."""
        for item in self._source:
            self._had_rows = self._had_rows or not isinstance(self._source, list)
            return item
        raise FsdError("The data has no rows.")

    def picked(self) -> Iterator[Picked]:
        """The source's own batches."""
        return map(self.picker, self._source)

    def placed(self, picked: Picked, rows: int) -> tuple[Tensor, tuple[Part, ...] | None]:
        """A batch's first rows as they would be yielded, and their parts.

        Args:
            picked: The batch.
            rows: How many.
        """
        inputs, parts = self._as_rows(picked, 0)
        return self._moved(inputs[:rows]), parts

    @property
    def may_have_padding(self) -> bool:
        return self.picker.pad_id is not None

    @property
    def _is_ragged(self) -> bool:
        return self.may_have_padding and self.picker.widths is None

    def _moved(self, inputs: Tensor) -> Tensor:
        return inputs.to(self._device, self._dtype if inputs.is_floating_point() else inputs.dtype)

    def _checked(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        seen = 0
        for given, labels in batches:
            inputs = self._moved(given)
            _require_finite(inputs, seen)
            report("rows", seen, self._count or self._length)
            seen += len(inputs)
            self._had_rows = True
            yield inputs, None if labels is None else labels.to(self._device)
        if not self._had_rows:
            raise FsdError("The data has no rows.")
        if seen == 0:
            raise FsdError(f"The data was empty when read again. {_ONE_SHOT}")
        if self._count not in (None, seen):
            raise FsdError(f"The data had {self._count} rows on one pass and {seen} on the next.")
        self._count = seen

    def count(self) -> int:
        """The number of rows. Reads and checks them all, unless a whole pass has been made."""
        return self._count or sum(len(inputs) for inputs, _ in self)

    def sample(self) -> Tensor:
        """A few inputs, enough to see how a network treats them."""
        return next(self.unpadded())[0][:3].clone()  # A view would keep the whole batch alive.

    def _read(self) -> Iterator[Batch]:
        """The source's own batches, for as long as their rows look like the first."""
        first, seen = None, 0
        for picked in self.picked():
            (inputs, parts), labels = self._as_rows(picked, seen), picked.labels
            if labels is not None and len(labels) != len(inputs):
                raise FsdError(f"The data has {len(inputs)} inputs but {len(labels)} labels.")
            form = _describe(inputs, parts, labels)
            first = first or form
            if form != first and not self._is_ragged:
                raise FsdError(
                    f"Row {seen} of the data has {form}, but row 0 has {first}. "
                    "Pad or resize all examples to one shape."
                )
            self.parts = parts
            seen += len(inputs)
            if len(inputs):
                yield inputs, labels

    def _as_rows(self, picked: Picked, offset: int) -> tuple[Tensor, tuple[Part, ...] | None]:
        if not picked.several and picked.counted is None:
            return picked.inputs[0], None
        named = picked.inputs | ({} if picked.counted is None else {COUNTED: picked.counted})
        device = next(iter(named.values())).device
        tensors, parts = [], []
        for key, given in named.items():
            tensor = given.to(device, self._dtype if given.is_floating_point() else given.dtype)
            _require_finite(tensor, offset)
            tensors.append(tensor)
            parts.append(Part.of(key if isinstance(key, str) else None, tensor))
        if len(set(lengths := [len(tensor) for tensor in tensors])) > 1:
            raise FsdError(f"The data's inputs have different numbers of rows: {lengths}.")
        return join(tensors), tuple(parts)


@dataclass(frozen=True)
class _Columns:
    """A Hugging Face `Dataset`, as dicts of columns."""

    table: Any

    def __iter__(self) -> Iterator[Any]:
        yield from self.table.iter(batch_size=_LOADER_ROWS)


def _collate(rows: list[Any]) -> Any:
    """Tokenized examples stay lists of rows, which may differ in length."""
    if isinstance(rows[0], Mapping) and "input_ids" in rows[0]:
        columns = {key: [row[key] for row in rows] for key in rows[0]}
        if not all(
            isinstance(ids, Tensor) and ids.shape == rows[0]["input_ids"].shape
            for ids in columns["input_ids"]
        ):
            return columns
    return default_collate(rows)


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
        # Examples have ids in a row, and batches have rows of ids.
        ids = data[0].get("input_ids", [[]])
        if len(ids) and np.ndim(ids[0]) == 0:
            return DataLoader(cast(Any, data), batch_size=_LOADER_ROWS, collate_fn=_collate)
        return data
    if isinstance(data, Tensor | np.ndarray | Mapping):
        return [data]
    if isinstance(data, tuple | list) and len(data) == 2 and _is_pair(*data):
        if isinstance(data, list) and not has_keys and _look_alike(*data):
            warn(
                "This list is read as (inputs, labels). If it holds two batches, join them with "
                "torch.cat; if it is a pair, pass a tuple."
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
    both = all(isinstance(one, Tensor | np.ndarray) for one in (first, second))
    return both and (first.shape[1:], first.dtype) == (second.shape[1:], second.dtype)


def _describe(inputs: Tensor, parts: tuple[Part, ...] | None, labels: Tensor | None) -> str:
    each = [f"{p.name or 'an input'} of shape {p.shape} and type {p.dtype}" for p in parts or ()]
    return (", ".join(each) or f"inputs of shape {tuple(inputs.shape[1:])}") + (
        " and no label" if labels is None else f" and labels of shape {tuple(labels.shape[1:])}"
    )


def _regroup(batches: Iterable[Batch], rows: int) -> Iterator[Batch]:
    """Cut and join batches to `rows` each, so that no result depends on the loader's size."""
    pieces: list[Batch] = []
    held = 0
    for inputs, labels in batches:
        start = 0
        while start < len(inputs):
            stop = min(start + rows - held, len(inputs))
            # A loader may refill one buffer, so a piece that has to wait is copied.
            pieces.append(
                (inputs[start:stop].clone(), None if labels is None else labels[start:stop].clone())
            )
            held, start = held + stop - start, stop
            if held == rows:
                yield _join(pieces)
                pieces, held = [], 0
    if pieces:
        yield _join(pieces)


def _join(pieces: list[Batch]) -> Batch:
    if len(pieces) == 1:
        return pieces[0]
    labels = [labels for _, labels in pieces if labels is not None]
    return torch.cat([inputs for inputs, _ in pieces]), torch.cat(labels) if labels else None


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
