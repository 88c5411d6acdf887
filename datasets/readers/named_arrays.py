"""Which of a file's named arrays are the inputs, the labels and the test split."""

import re
from collections.abc import Callable
from pathlib import Path

from fsdbench.datasets.readers.reading import NO_TARGET, Array, RawData, ReadOptions, listed
from fsdbench.estimators import FsdError

_INPUTS = "x|xs|inputs?|images?|imgs?|data|features|tokens|inputids|pixelvalues|arr0"
_LABELS = "y|ys|labels?|targets?|arr1"
_TRAIN, _TEST = "train|training", "test|testing"


def pick_arrays(
    path: Path, names: list[str], read: Callable[[str], Array], options: ReadOptions
) -> RawData:
    """They are found by their usual names, such as `x`, `images` or `y_train`."""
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
