"""NumPy's `.npy` and `.npz` files. Nothing is unpickled."""

import re
import tokenize
import zipfile
from io import BufferedIOBase
from pathlib import Path
from typing import cast

from numpy.lib import format as npy

from fsdbench.datasets.readers.limits import require_room
from fsdbench.datasets.readers.reading import NO_TARGET, Array, RawData, ReadOptions, listed
from fsdbench.datasets.readers.streams import opened
from fsdbench.estimators import FsdError

_INPUTS = "x|xs|inputs?|images?|imgs?|data|features|tokens|inputids|arr0"
_LABELS = "y|ys|labels?|targets?|arr1"
_TRAIN, _TEST = "train|training", "test|testing"


def read_npy(path: Path) -> Array:
    with opened(path) as stream:
        return _read_array(stream, path, str(path))


def read_named_array(path: Path, name: str) -> Array:
    """From a `.npz` file."""
    with opened(path) as stream, zipfile.ZipFile(stream) as archive:
        try:
            member = cast(BufferedIOBase, archive.open(f"{name}.npy"))
        except (KeyError, RuntimeError) as error:  # It is missing, or encrypted.
            raise FsdError(f"Cannot read {name!r} in {path}: {error.args[0]}.") from error
        with member:
            return _read_array(member, path, f"{name!r} in {path}")


def read_npz(path: Path, options: ReadOptions) -> RawData:
    """The arrays are found by their usual names, such as `x`, `images` or `y_train`."""
    with opened(path) as stream, zipfile.ZipFile(stream) as archive:
        names = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
    if not names:
        raise FsdError(
            f"{path} is a zip archive without NumPy arrays. Unpack a folder of images, save a "
            "spreadsheet as CSV, and save tensors with numpy.savez."
        )
    roles = _roles(path, names, options)
    taken = ", ".join(f"{name!r} as {role.replace('_', ' ')}" for role, name in roles.items())
    notes = [f"Took {taken}."]
    if unused := [name for name in names if name not in roles.values()]:
        notes.append(f"Did not use {listed(unused)}.")
    arrays = {role: read_named_array(path, name) for role, name in roles.items()}
    return RawData("array", notes=notes, columns=(), **arrays)


def _roles(path: Path, names: list[str], options: ReadOptions) -> dict[str, str]:
    def find(words: str, split: str, flag: str) -> list[str]:
        pattern = f"({words})({split})|({split})({words})"
        found = [name for name in names if re.fullmatch(pattern, _plain(name))]
        if len(found) > 1:
            raise FsdError(f"{path} has {listed(found)}. Choose one with {flag}.")
        return found

    def given(name: str) -> list[str]:
        if name not in names:
            raise FsdError(f"{path}: {FsdError.unknown('array', name, names)}")
        return [name]

    if options.array is not None:
        inputs = given(options.array)
    else:
        others = [name for name in names if name != options.target]
        inputs = others if len(others) == 1 else find(_INPUTS, f"{_TRAIN}|", "--array")
    if not inputs:
        raise FsdError(f"{path} has the arrays {listed(names)}. Name the inputs with --array.")
    # Labels come from the inputs' own split: `y_val` goes with `x_val`.
    split = re.sub(f"^({_INPUTS})(?=train|test|val|$)|({_INPUTS})$", "", _plain(inputs[0]), count=1)
    roles = {"inputs": inputs}
    if options.target is None:
        roles["labels"] = find(_LABELS, re.escape(split), "--target")
    elif options.target != NO_TARGET:
        roles["labels"] = given(options.target)
    if options.array is None and re.fullmatch(f"{_TRAIN}|", split):
        roles["test_inputs"] = find(_INPUTS, _TEST, "--array")
        usual = roles.get("labels") and re.search(_LABELS, _plain(roles["labels"][0]))
        if roles["test_inputs"] and usual:
            partner = re.sub("train", "test", _plain(roles["labels"][0]))
            named = [n for n in names if _plain(n) == partner and n != roles["labels"][0]]
            roles["test_labels"] = named if options.target else find(_LABELS, _TEST, "--target")
    if roles.get("labels") == inputs:
        raise FsdError(f"{inputs[0]!r} in {path} cannot be both the inputs and the labels.")
    return {role: found[0] for role, found in roles.items() if found}


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _read_array(stream: BufferedIOBase, path: Path, title: str) -> Array:
    """The header is checked first: NumPy would allocate whatever it promises."""
    try:
        first = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise FsdError(f"{title} is damaged: its header cannot be read.") from error
    if dtype.hasobject:
        raise FsdError(
            f"{title} holds Python objects, which are never unpickled. Save an array of numbers "
            "with rows of equal length, or labels as `labels.astype(str)`."
        )
    if dtype.kind not in "biufUS" or not dtype.itemsize:
        raise FsdError(f"{title} has the type {dtype}. Save a plain array of real numbers.")
    require_room(path, shape, dtype.itemsize)
    stream.seek(0)
    try:
        array: Array = npy.read_array(stream, allow_pickle=False)
    except ValueError as error:
        raise FsdError(f"{title} is truncated or damaged ({error}).") from error
    if stream.read(1):
        raise FsdError(f"{title} goes on after its first array. Save several with numpy.savez.")
    return array
