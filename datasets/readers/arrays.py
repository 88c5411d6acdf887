"""NumPy's, SciPy's and IDX files, and which named array is what. Nothing is unpickled."""

import math
import re
import tokenize
import zipfile
from collections.abc import Callable
from io import BufferedIOBase
from pathlib import Path
from typing import cast

import numpy as np
from numpy.lib import format as npy

from fsdbench.datasets.readers.interface import NO_TARGET, Array, RawData, ReadOptions, listed
from fsdbench.datasets.readers.opening import IDX_TYPES, damaged, is_idx, opened, require_room
from fsdbench.estimators import FsdError

_INPUTS = "x|xs|inputs?|images?|imgs?|data|features|tokens|inputids|pixelvalues|arr0"
_LABELS = "y|ys|labels?|targets?|arr1"
_TRAIN, _TEST = "train|training", "test|testing"


def read_npy(path: Path) -> Array:
    with opened(path) as stream:
        return _read_array(stream, path, str(path))


def read_named_array(path: Path, name: str) -> Array:
    """One array of a `.npz` file."""
    with opened(path) as stream, zipfile.ZipFile(stream) as archive:
        try:
            member = cast(BufferedIOBase, archive.open(f"{name}.npy"))
        except (KeyError, RuntimeError) as error:  # It is missing, or encrypted.
            raise FsdError(f"Cannot read {name!r} in {path}: {error.args[0]}.") from error
        with member:
            return _read_array(member, path, f"{name!r} in {path}")


def read_sparse(path: Path) -> Array:
    """What `scipy.sparse.save_npz` wrote, with its zeros filled in."""
    from scipy.sparse import load_npz

    require_room(path, read_named_array(path, "shape").tolist(), 8)
    with opened(path) as stream:
        try:
            matrix = load_npz(stream)
            if hasattr(matrix, "check_format"):  # Otherwise, a wrong index would not be noticed.
                matrix.check_format()
        except (KeyError, TypeError, ValueError) as error:
            raise FsdError(f"{path} is a damaged sparse matrix ({error}).") from error
    array: Array = matrix.toarray()
    return array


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
        raise damaged(title, error) from error
    if stream.read(1):
        raise FsdError(f"{title} goes on after its first array. Save several with numpy.savez.")
    return array


def read_idx(path: Path) -> Array:
    """IDX is the format in which MNIST is published."""
    with opened(path) as stream:
        start = stream.read(4)
        if not is_idx(start):
            raise FsdError(f"{path} is not an IDX file.")
        dtype, sizes = np.dtype(IDX_TYPES[start[2]]), stream.read(4 * start[3])
        if len(sizes) < 4 * start[3]:
            raise FsdError(f"{path} is damaged: it ends within its header.")
        shape = np.frombuffer(sizes, ">u4").tolist()
        require_room(path, shape, dtype.itemsize)
        promised = math.prod(shape) * dtype.itemsize
        content = bytearray(stream.read(promised + 1))
    if len(content) != promised:
        held = "more" if len(content) > promised else f"{len(content):,}"
        raise FsdError(
            f"{path} is damaged: its header promises {promised:,} bytes of data, and it has {held}."
        )
    return np.frombuffer(content, dtype).reshape(shape)


def labels_beside(images: Path) -> Path | None:
    """The labels' file, where the two are named as MNIST's are."""
    name = images.name.removesuffix(".gz").replace("images", "labels").replace("idx3", "idx1")
    if "images" not in images.name:
        return None
    paths = (images.with_name(name + suffix) for suffix in ("", ".gz"))
    return next((path for path in paths if path.is_file()), None)


def pick_arrays(
    path: Path, names: list[str], read: Callable[[str], Array], options: ReadOptions
) -> RawData:
    """The inputs, labels and test split, by flags or by usual names such as `x` and `y_train`."""
    roles = _roles(path, names, options)
    taken = ", ".join(f"{name!r} as {role.replace('_', ' ')}" for role, name in roles.items())
    notes = [f"Took {taken}."]
    if unused := [name for name in names if name not in roles.values()]:
        notes.append(f"Did not use {listed(unused)}.")
    arrays = {role: read(name) for role, name in roles.items()}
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
