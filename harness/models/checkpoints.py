"""Finding a model's weights in a checkpoint, and loading all of them or none."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.errors import describe
from fsdbench.harness.models.checkpoint_files import read_checkpoint

# DataParallel, torch.compile and activation checkpointing put these at any depth of a name.
_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module"}
_TOP = "."
_MAX_DEPTH = 5


@dataclass(frozen=True)
class _Candidate:
    """One way to read part of the file as the model's state."""

    key: str
    """Nested keys and the names' prefix, joined by dots."""
    state: dict[str, Any]
    """Under the model's names."""
    outside: list[str]
    """Tensors in the same dict that lack the prefix."""
    faults: list[str]
    renamed: bool
    identity: tuple[str, str]
    """The same for readings that differ only in where a wrapper's name is cut off."""


def load_checkpoint(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    key: str | None = None,
    unpickle: bool = False,
    widen: bool = False,
) -> list[str]:
    """Load the weights into `model`, strictly, and say what had to be done to them.

    Args:
        model: Takes the weights.
        path: The file, or `FILE:KEY`.
        key: Where in the file the weights are, unless `path` says so.
        unpickle: Let the file run code.
        widen: Give the model the weights' precision, if that is the higher one.
    """
    file, path_key = split_key(path)
    content = read_checkpoint(file, unpickle, type(model).__module__)
    found = _choose(model, content, file, path_key or key)
    notes = []
    if found.key != _TOP:
        notes.append(f"Took the weights under {found.key!r}.")
    if left := _averages(content, found.key):
        notes.append(f"Did not use the averaged weights under {', '.join(map(repr, left))}.")
    if found.renamed:
        notes.append("Matched names without the parts that DataParallel or torch.compile add.")
    notes += _match_precision(model, found.state, file, widen)
    state = model.state_dict()
    if counters := len(state) - len(found.state):
        notes.append(f"{counters} BatchNorm step counters are missing; outputs do not use them.")
    state.update(found.state)
    try:
        model.load_state_dict(state)
    except (RuntimeError, TypeError, ValueError, KeyError) as error:
        raise FsdError(f"{file} does not load: {' '.join(describe(error).split())}") from error
    return notes


def split_key(path: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """`FILE:KEY` as its parts, unless a file has that very name."""
    whole = Path(path).expanduser()
    file, _, key = str(whole).rpartition(":")
    if not whole.exists() and key and Path(file).is_file():
        return Path(file), key
    return whole, None


def _choose(model: nn.Module, content: object, file: Path, key: str | None) -> _Candidate:
    tables = dict(_tables(content))
    if not tables:
        raise FsdError(f"{file} holds no named tensors. Save model.state_dict().")
    chosen = {at: part for at, table in tables.items() if (part := _under(key, at, table))}
    if not chosen:
        fitting = [c.key for c in _candidates(model, tables) if not c.faults]
        raise FsdError(f"{file}: {FsdError.unknown('key', str(key), fitting or list(tables)[:8])}")
    candidates = list(_candidates(model, chosen))
    ranked = sorted(candidates, key=lambda c: (len(c.outside), c.renamed), reverse=True)
    fits = {c.identity: c for c in ranked if not c.faults}
    if len(fits) > 1:
        keys = sorted(candidate.key for candidate in fits.values())
        raise FsdError(
            f"{file} holds {len(keys)} sets of weights that fit the model: "
            f"{', '.join(map(repr, keys))}. Say which, as in {file}:{keys[0]} or --key {keys[0]}."
        )
    if not fits:
        nearest = min(candidates, key=lambda c: (-len(c.state), len(c.faults)))
        where = "" if nearest.key == _TOP else f" under {nearest.key!r}"
        further = len(nearest.faults) - 1
        more = f" (and {further} more differences)" if further else ""
        raise FsdError(f"{file} does not fit the model{where}: {nearest.faults[0]}{more}.")
    (found,) = fits.values()
    if found.outside:
        raise FsdError(
            f"{file} has weights that fit the model under {found.key!r}, but also "
            f"{found.outside[0]!r}, which the model lacks. If the rest is no part of the network, "
            f"say so with {file}:{found.key} or --key {found.key}."
        )
    return found


def _tables(content: object, at: str = "", depth: int = 0) -> Iterator[tuple[str, dict[str, Any]]]:
    """Every dict in the file that holds a tensor, with the keys that lead to it."""
    if isinstance(content, nn.Module):
        content = content.state_dict()
    if isinstance(content, list | tuple):
        content = dict(enumerate(content))
    elif not isinstance(content, Mapping):
        return
    table = {name: value for name, value in content.items() if isinstance(name, str)}
    if any(isinstance(value, Tensor) for value in table.values()):
        yield at, table
    if depth < _MAX_DEPTH:
        for name, value in content.items():
            yield from _tables(value, f"{at}{name}.", depth + 1)


def _under(key: str | None, at: str, table: dict[str, Any]) -> dict[str, Any]:
    if key is None or key == _TOP:
        return table if key is None or not at else {}
    start = f"{key.rstrip('.')}."
    return {name: value for name, value in table.items() if (at + name).startswith(start)}


def _candidates(model: nn.Module, tables: dict[str, dict[str, Any]]) -> Iterator[_Candidate]:
    """Each table under each prefix that might be the model's, with and without wrappers."""
    expected = model.state_dict(keep_vars=True)
    plain = {_unwrapped(name): name for name in expected}
    for at, table in tables.items():
        tensors = [name for name, value in table.items() if isinstance(value, Tensor)]
        for prefix in _prefixes(tensors, plain):
            inside = {n.removeprefix(prefix): v for n, v in table.items() if n.startswith(prefix)}
            outside = [name for name in tensors if not name.startswith(prefix)]
            unwrapped = {plain.get(_unwrapped(n), n): value for n, value in inside.items()}
            readings = [inside]
            if len(plain) == len(expected) and len(unwrapped) == len(inside):
                readings.append(unwrapped)
            for stored in readings:
                state, faults = _compare(expected, stored)
                key = (at + prefix).removesuffix(".") or _TOP
                renamed = stored is not inside
                yield _Candidate(key, state, outside, faults, renamed, (at, _unwrapped(prefix)))


def _prefixes(names: list[str], plain: Mapping[str, str]) -> list[str]:
    """The beginnings after which many of the model's names follow; else just ''."""
    counts = Counter[str]()
    for name in names:
        parts = name.split(".")
        for cut in range(len(parts)):
            rest = ".".join(parts[cut:])
            if _unwrapped(rest) in plain:
                counts[name.removesuffix(rest)] += 1
    best = max(counts.values(), default=0)
    return [prefix for prefix, count in counts.items() if 2 * count >= best] or [""]


def _unwrapped(name: str) -> str:
    *modules, last = name.split(".")
    return ".".join([*(part for part in modules if part not in _WRAPPERS), last])


def _compare(expected: dict[str, Any], stored: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The stored values under the model's names, and every difference between the two."""
    # A tied tensor has several names, of which safetensors keeps one.
    tied = {id(v): name for name, v in expected.items() if name in stored and isinstance(v, Tensor)}
    state, faults = {}, []
    for name, target in expected.items():
        alias = tied.get(id(target), name)
        if alias not in stored:
            if not name.endswith("num_batches_tracked"):  # torch's strict load allows this too.
                kind = "parameter" if isinstance(target, nn.Parameter) else "buffer"
                faults.append(f"it lacks the {kind} {name!r}")
            continue
        value = state[name] = stored.get(name, stored[alias])
        if not isinstance(target, Tensor):
            continue
        if not isinstance(value, Tensor):
            faults.append(f"{name!r} is a {type(value).__name__}, not a tensor")
        elif not is_lazy(target) and value.shape != target.shape:
            faults.append(
                f"{name!r} has shape {tuple(value.shape)} in the file "
                f"and {tuple(target.shape)} in the model"
            )
        elif value.is_meta or value.layout != target.layout:
            faults.append(f"{name!r} is sparse or has no values")
        elif value.is_complex() != target.is_complex() or (
            isinstance(target, nn.Parameter)
            and value.is_floating_point() != target.is_floating_point()
        ):
            faults.append(f"{name!r} is {value.dtype} in the file and {target.dtype} in the model")
        elif value is not stored[alias] and not _same(value, stored[alias]):
            faults.append(f"{name!r} and {alias!r} differ, but the model ties them")
    faults += [
        f"it has {name!r}, which the model lacks"
        for name, value in stored.items()
        if name not in expected and isinstance(value, Tensor)
    ]
    return state, faults


def _same(first: Tensor, second: object) -> bool:
    return isinstance(second, Tensor) and torch.equal(first.nan_to_num(), second.nan_to_num())


def _averages(content: object, taken: str) -> list[str]:
    """Entries named like a moving average. Stored in another form, they are no candidates."""
    if not isinstance(content, Mapping):
        return []
    return [
        str(name)
        for name, value in content.items()
        if {"ema", "swa"} & set(str(name).lower().split("_"))
        and isinstance(value, Mapping | list)
        and not f"{taken}.".startswith(f"{name}.")
    ]


def _match_precision(model: nn.Module, state: dict[str, Any], file: Path, widen: bool) -> list[str]:
    pairs = {
        (state[name].dtype, target.dtype)
        for name, target in model.named_parameters()
        if target.is_floating_point() and name in state and state[name].dtype != target.dtype
    }
    if any(stored.itemsize == 1 for stored, _ in pairs):
        raise FsdError(f"{file} holds quantized weights. Save them in 16 bits or more.")
    rounded = any(torch.promote_types(stored, target) != target for stored, target in pairs)
    if rounded and widen:
        widest = reduce(torch.promote_types, (dtype for pair in pairs for dtype in pair))
        model.to(widest)
        return [f"The networks run in {_short(widest)}, so that no weight is rounded."]
    verb = "Rounded" if rounded else "Converted"
    return sorted(f"{verb} {_short(old)} weights to {_short(new)}." for old, new in pairs)


def _short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
