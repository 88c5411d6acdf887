"""Tensors from `torch.save` or safetensors. No code in a file is run."""

import pickle
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from fsdbench.datasets.readers.limits import require_room
from fsdbench.datasets.readers.reading import Array
from fsdbench.datasets.readers.streams import opened
from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.errors import describe

# Before zip files, torch began with a pickle of this number.
LEGACY_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_ADVICE = (
    "Save a tensor, an (inputs, labels) pair or a dict of tensors, with torch.save's defaults."
)


def is_safetensors(start: bytes) -> bool:
    return start[8:9] == b"{" and not any(start[4:8])


def read_tensors(path: Path) -> Tensor | dict[str, Tensor]:
    """The items of a tuple or list get NumPy's names: `arr_0`, `arr_1` and so on."""
    content = _load(path)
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


def require_checksums(archive: zipfile.ZipFile) -> None:
    """torch writes them, unless it is told to leave them zero, but does not read them."""
    if any(member.CRC for member in archive.infolist()) and (damaged := archive.testzip()):
        raise zipfile.BadZipFile(f"wrong checksum for {damaged}")


def _load(path: Path) -> object:
    with opened(path) as stream, warnings.catch_warnings(action="ignore"):
        start = stream.read(32)
        if start.startswith(b"PK"):
            with zipfile.ZipFile(stream) as archive:
                require_room(path, [sum(member.file_size for member in archive.infolist()) // 4], 4)
                require_checksums(archive)
        stream.seek(0)
        try:
            if is_safetensors(start):
                return safetensors.torch.load(stream.read())
            with torch.serialization.safe_globals([TensorDataset]):
                return torch.load(stream, "cpu", weights_only=True)  # type: ignore[arg-type]
        except pickle.UnpicklingError as error:
            raise FsdError(f"{path} holds more than torch can load safely. {_ADVICE}") from error
        except MemoryError:
            raise
        except Exception as error:  # A damaged pickle can raise anything.
            cause = describe(error).partition("\n")[0][:120]
            raise FsdError(f"{path} is truncated or damaged ({cause}).") from error
