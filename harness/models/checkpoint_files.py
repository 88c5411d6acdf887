"""Opening a checkpoint file without running any code that it holds."""

import argparse
import json
import pickle
import re
import sys
import types
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import torch

from fsdbench.datasets.readers.opening import LEGACY_MAGIC, first_bytes, is_safetensors, zip_members
from fsdbench.datasets.readers.tensors import UnsafePickle, load_saved
from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.errors import describe

MAX_BYTES = 32 * 2**30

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
    """The shards that an index lists, or those beside `model-00001-of-00003.safetensors`."""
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
    _require_checkpoint(path)
    pickle_module = _pickle_module(path, main) if unpickle else None
    try:
        return load_saved(path, partial(_require_size, path), _plain_data(), pickle_module)
    except UnsafePickle as error:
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


def _require_checkpoint(path: Path) -> None:
    """Name what the file is instead, so that it is not reported as a damaged checkpoint."""
    if path.is_dir():
        raise FsdError(f"The checkpoint {path} is a folder. Name the file with the weights.")
    if not path.is_file():
        raise FsdError(f"There is no checkpoint {path}.")
    start = first_bytes(path)
    if is_safetensors(start) or LEGACY_MAGIC in start[:32]:
        return
    if start.startswith(b"PK"):
        if not any(member.endswith("/data.pkl") for member in zip_members(path)):
            raise FsdError(f"{path} is a zip archive, but not a checkpoint. {_ADVICE}")
    elif start.startswith(b"version https://git-lfs"):
        raise FsdError(f"{path} is a Git LFS pointer. Fetch the weights with `git lfs pull`.")
    elif not start.startswith(b"\x80"):
        raise FsdError(f"{path} is not a checkpoint. {_ADVICE}")
    elif len(start) >= 32:  # A shorter one may be torch's, cut off within its mark.
        raise FsdError(f"{path} was written by pickle, not by torch. {_ADVICE}")


def _require_size(path: Path, nbytes: int) -> None:
    if nbytes > MAX_BYTES:
        raise FsdError(
            f"{path} holds {nbytes:,} bytes; the limit is {MAX_BYTES:,}. "
            "Save the model's weights alone."
        )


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


def _pickle_module(path: Path, main: str) -> types.ModuleType:
    """`pickle`, but a class that the training script defined is looked up in the model's file."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if name in ("PosixPath", "WindowsPath"):  # Each can be made on its own system only.
                name = f"Pure{name}"
            moved = module == "__main__" and hasattr(sys.modules.get(main), name)
            return super().find_class(main if moved else module, name)

        def load(self) -> Any:
            try:
                return super().load()
            except (ImportError, AttributeError) as error:
                raise FsdError(
                    f"{path} needs code that is not here ({describe(error)}). Where that code "
                    "is, save the weights with torch.save(model.state_dict(), ...)."
                ) from error

    module = types.ModuleType("pickle")
    vars(module).update(Unpickler=Unpickler, load=pickle.load)
    return module
