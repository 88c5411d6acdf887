"""Files from `torch.save` or safetensors, whether they hold data or a network's weights."""

import os
import pickle
import pickletools
import warnings
import zipfile
from collections import deque
from collections.abc import Callable, Mapping
from io import BufferedIOBase, BufferedReader
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO, cast

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from fsdbench.datasets.readers.interface import Array
from fsdbench.datasets.readers.opening import damaged, is_safetensors, opened, require_room
from fsdbench.estimators import FsdError

_LEGACY_PICKLES = 5  # Before zip files, torch wrote this many, and then the values.
_ADVICE = (
    "Save a tensor, an (inputs, labels) pair or a dict of tensors, with torch.save's defaults."
)


class UnsafePickle(Exception):
    """Loading the file could run code. It has torch's message: the caller words the remedy."""


def load_saved(
    path: Path,
    require_size: Callable[[int], None],
    allowed: list[Any],
    pickle_module: ModuleType | None = None,
) -> object:
    """Whatever was saved, on the CPU. No code in the file runs, unless `pickle_module` is given.

    `require_size` is told the unpacked bytes before any are loaded. `allowed` are the classes and
    functions that the file may use beside torch's own.
    """
    with opened(path) as stream, warnings.catch_warnings(action="ignore"):
        start = stream.read(32)
        require_size(stream.seek(0, os.SEEK_END))
        stream.seek(0)
        try:
            if is_safetensors(start):
                return _load_safetensors(path, stream)
            if start.startswith(b"PK"):
                _require_intact_zip(stream, require_size)
            else:
                _require_whole_pickles(stream)
            stream.seek(0)
            # A stream, because torch would go by the suffix of a path.
            file = cast(BinaryIO, stream)
            with torch.serialization.safe_globals(allowed):
                return torch.load(file, "cpu", pickle_module, weights_only=pickle_module is None)
        except FsdError:
            raise
        except MemoryError as error:
            raise FsdError(f"{path} does not fit in memory, or is damaged.") from error
        except Exception as error:  # A damaged pickle can raise anything.
            is_refusal = isinstance(error, pickle.UnpicklingError) or "TorchScript" in str(error)
            if is_refusal and pickle_module is None:
                raise UnsafePickle(str(error)) from error
            raise damaged(path, error) from error


def _load_safetensors(path: Path, stream: BufferedIOBase) -> dict[str, Tensor]:
    """In the order of the names. The library's own order differs from one call to the next."""
    if isinstance(stream, BufferedReader):  # Not compressed, so it can be mapped into memory.
        found = safetensors.torch.load_file(path)
    else:
        found = safetensors.torch.load(stream.read())
    return {name: found[name] for name in sorted(found)}


def _require_intact_zip(stream: BufferedIOBase, require_size: Callable[[int], None]) -> None:
    """torch writes checksums, unless it is told to leave them zero, but does not read them."""
    with zipfile.ZipFile(stream) as archive:
        members = archive.infolist()
        require_size(sum(member.file_size for member in members))
        if any(member.CRC for member in members) and (wrong := archive.testzip()):
            raise zipfile.BadZipFile(f"wrong checksum for {wrong}")


def _require_whole_pickles(stream: BufferedIOBase) -> None:
    """Parses them without running them, so a truncated file is not taken for one with code."""
    for _ in range(_LEGACY_PICKLES):
        deque(pickletools.genops(cast(BinaryIO, stream)), maxlen=0)


def read_tensors(path: Path) -> Tensor | dict[str, Tensor]:
    """A data file's tensors. Those of a pair get NumPy's names: `arr_0` and `arr_1`."""
    try:
        content = load_saved(path, lambda size: require_room(path, [size // 4], 4), [TensorDataset])
    except UnsafePickle as error:
        raise FsdError(f"{path} holds more than torch can load safely. {_ADVICE}") from error
    if isinstance(content, Tensor):
        return content
    if isinstance(content, TensorDataset):
        content = content.tensors
    if isinstance(content, tuple | list):
        content = {f"arr_{number}": item for number, item in enumerate(content)}
        if len(content) > 2:
            raise FsdError(f"{path} holds a list of {len(content)} items. {_ADVICE}")
    items = content.items() if isinstance(content, Mapping) else ()
    found = {str(name): tensor for name, value in items if (tensor := _tensor(value)) is not None}
    if not found:
        raise FsdError(f"{path} holds no tensors at its top level. {_ADVICE}")
    return found


def _tensor(value: object) -> Tensor | None:
    """Labels are often saved as a plain list."""
    if isinstance(value, list) and value and all(isinstance(x, int | float) for x in value):
        return torch.from_numpy(np.array(value))
    return value if isinstance(value, Tensor) else None


def as_array(path: Path, tensor: Tensor) -> Array:
    if tensor.is_complex() or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
        raise FsdError(f"{path} holds a tensor of {tensor.dtype}, not a plain one of real numbers.")
    require_room(path, tensor.shape, tensor.itemsize)
    is_narrow = tensor.is_floating_point() and tensor.itemsize < 4
    return (tensor.float() if is_narrow else tensor).detach().to_dense().numpy()
