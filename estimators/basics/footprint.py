"""Counting the bytes that tensors hold."""

import dataclasses
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor


def tensors_in(value: object) -> Iterator[Tensor]:
    """Every tensor within nested mappings, sequences and dataclasses."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])


def nbytes_of(tensor: Tensor) -> int:
    """A sparse tensor counts as its values and their coordinates."""
    if tensor.layout == torch.strided:
        return tensor.nbytes
    entries = tensor.to_sparse_coo().coalesce()
    return nbytes_of(entries.values()) + nbytes_of(entries.indices())


def nbytes_beyond(value: object, shared: object) -> int:
    """Bytes of the memory behind `value`'s tensors that `shared` does not hold too."""
    known = _storages(shared)
    return sum(size for address, size in _storages(value).items() if address not in known)


def _storages(value: object) -> dict[int, int]:
    storages = (
        tensor.untyped_storage() for tensor in tensors_in(value) if tensor.layout == torch.strided
    )
    return {storage.data_ptr(): storage.nbytes() for storage in storages}
