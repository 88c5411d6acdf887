"""Opening a checkpoint file without running any code that it holds."""

import argparse
import json
import pickle
import pickletools
import re
import sys
import types
import warnings
import zipfile
from collections import deque
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from fsdbench.datasets.readers.tensors import LEGACY_MAGIC, is_safetensors, require_checksums
from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.errors import describe

MAX_BYTES = 32 * 2**30

_LEGACY_PICKLES = 5  # Before zip files, torch wrote this many, and then the values.
_SHARD = re.compile(r"(.*model-)\d{5}(-of-(\d{5})\..*)")
_ADVICE = "Save the weights with torch.save(model.state_dict(), ...) or as safetensors."


def read_checkpoint(path: Path, unpickle: bool, main: str) -> object:
    """Whatever was saved, on the CPU. `main` is the module that stands in for `__main__`."""
    if not (shards := _shards(path)):
        return _read_file(path, unpickle, main)
    joined: dict[object, object] = {}
    for shard in shards:
        part = _read_file(shard, unpickle, main)
        if not isinstance(part, dict) or part.keys() & joined.keys():
            raise FsdError(
                f"{shard} is named as a shard, but has no weights of its own. Rename it."
            )
        joined |= part
    return joined


def _shards(path: Path) -> list[Path]:
    """All of them, from one such as `model-00001-of-00003.safetensors` or from their index."""
    if path.is_file() and path.name.endswith(".index.json"):
        try:
            names = set(json.loads(path.read_bytes())["weight_map"].values())
            return [path.with_name(name) for name in sorted(names)]
        except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
            raise FsdError(f"{path} is no index of shards ({describe(error)}).") from error
    found = _SHARD.fullmatch(path.name)
    if not found or not path.is_file():
        return []
    return [path.with_name(f"{found[1]}{n + 1:05}{found[2]}") for n in range(int(found[3]))]


def _read_file(path: Path, unpickle: bool, main: str) -> object:
    if path.is_dir():
        raise FsdError(f"The checkpoint {path} is a folder. Name the file with the weights.")
    if not path.is_file():
        raise FsdError(f"There is no checkpoint {path}.")
    try:
        _require_size(path, path.stat().st_size)
        with path.open("rb") as file:
            start = file.read(32)
        if is_safetensors(start):
            return load_file(path)
        if start.startswith(b"PK"):
            _require_intact(path)
        elif start.startswith(b"version https://git-lfs"):
            raise FsdError(f"{path} is a Git LFS pointer. Fetch the weights with `git lfs pull`.")
        elif not start.startswith(b"\x80"):
            raise FsdError(f"{path} is {'not a checkpoint' if start else 'empty'}. {_ADVICE}")
        else:
            _require_whole_pickles(path, start)
        return _load(path, unpickle, main)
    except FsdError:
        raise
    except OSError as error:
        raise FsdError(f"Cannot read {path}: {error.strerror or error}.") from error
    except Exception as error:  # A damaged pickle can raise anything.
        cause = describe(error).partition("\n")[0][:120].rstrip(": ")
        raise FsdError(
            f"{path} is truncated or damaged, or is no checkpoint ({cause}). Copy or save it again."
        ) from error


def _require_size(path: Path, nbytes: int) -> None:
    if nbytes > MAX_BYTES:
        raise FsdError(
            f"{path} holds {nbytes:,} bytes; the limit is {MAX_BYTES:,}. "
            "Save the model's weights alone."
        )


def _require_intact(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        _require_size(path, sum(member.file_size for member in members))
        if not any(member.filename.endswith("/data.pkl") for member in members):
            raise FsdError(f"{path} is a zip archive, but not a checkpoint. {_ADVICE}")
        require_checksums(archive)


def _require_whole_pickles(path: Path, start: bytes) -> None:
    """Parsed without being run, so that a truncated file is not taken for one with code."""
    with path.open("rb") as file:
        for _ in range(_LEGACY_PICKLES if LEGACY_MAGIC in start else 1):
            deque(pickletools.genops(file), maxlen=0)
    if LEGACY_MAGIC not in start:
        raise FsdError(f"{path} was written by pickle, not by torch. {_ADVICE}")


def _load(path: Path, unpickle: bool, main: str) -> object:
    # An open file, because torch would go by the name's suffix.
    with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
        if unpickle:
            try:
                return torch.load(file, "cpu", _pickle_with(main), weights_only=False)
            except (ImportError, AttributeError) as error:
                raise FsdError(
                    f"{path} needs code that is not here ({describe(error)}). Where that code "
                    "is, save the weights with torch.save(model.state_dict(), ...)."
                ) from error
        try:
            with torch.serialization.safe_globals(_plain_data()):
                return torch.load(file, "cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError) as error:
            if not isinstance(error, pickle.UnpicklingError) and "TorchScript" not in str(error):
                raise
            if "Unsupported operand" in str(error):
                raise FsdError(
                    f"{path} was saved with a pickle_protocol that torch cannot load safely. Save "
                    "it with the default one, or pass --unpickle if you trust the file."
                ) from error
            needed = re.search(r"GLOBAL (\S+)", str(error))
            raise FsdError(
                f"{path} holds more than tensors{f' ({needed[1]})' if needed else ''}, and "
                "unpickling it could run any code. Save the weights with "
                "torch.save(model.state_dict(), ...), or pass --unpickle if you trust the file."
            ) from error


def _plain_data() -> list[Any]:
    """What training scripts store beside the weights: settings, and NumPy's scores and states."""
    makers: list[Any] = [np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]]
    return [
        argparse.Namespace,
        torch.torch_version.TorchVersion,
        # torch fills only plain dicts.
        (lambda *_: {}, "collections.defaultdict"),
        *(dict, float, int, list),
        np.dtype,
        np.ndarray,
        *{type(np.dtype(code)) for code in "?bhilqBHILQefd"},
        *(
            (pure, f"{module}.{name}")
            for pure in (PurePosixPath, PureWindowsPath)
            for name in (pure.__name__, pure.__name__.removeprefix("Pure"))
            for module in ("pathlib", "pathlib._local")
        ),
        *(
            (maker, f"numpy.{core}.multiarray.{maker.__name__}")
            for maker in makers
            for core in ("core", "_core")
        ),
    ]


def _pickle_with(main: str) -> types.ModuleType:
    """`pickle`, but a class that the training script defined is looked up in the model's file."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if name in ("PosixPath", "WindowsPath"):  # Each can be made on its own system only.
                name = f"Pure{name}"
            moved = module == "__main__" and hasattr(sys.modules.get(main), name)
            return super().find_class(main if moved else module, name)

    module = types.ModuleType("pickle")
    vars(module).update(Unpickler=Unpickler, load=pickle.load)
    return module
