"""What a network holds besides parameters and buffers: classes, hooks and plain attributes.

Reading them is cheap, and tells when a network may have begun to compute something else.
"""

import hashlib
import sysconfig
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import filterfalse
from numbers import Number
from types import FunctionType, ModuleType
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from fsdbench.estimators.networks.copies import LeftOutOfAnchors
from fsdbench.estimators.networks.running import version_of

Settings: TypeAlias = dict[tuple[str, str], object]
"""By the module's name and the attribute's. The module's class stands under ""."""

_PLAIN = frozenset({bool, int, float, str, type(None)})
_BOOKKEEPING = frozenset(vars(nn.Module()))
_MAX_ITEMS, _MAX_DEPTH, _MAX_CHARACTERS = 64, 3, 60
_LIBRARIES = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))


def settings_of(modules: Iterable[tuple[str, nn.Module]]) -> Settings:
    """For comparing one network with itself at a later time."""
    found: Settings = {}
    tokens: dict[int, object] = {}  # Many layers hold the same configuration.
    for layer, module in modules:
        attributes = vars(module)
        found[layer, ""] = type(module)
        if module._forward_hooks or module._forward_pre_hooks:
            found[layer, "hooks"] = (*module._forward_hooks, *module._forward_pre_hooks)
        for name in filterfalse(_BOOKKEEPING.__contains__, attributes):
            if type(value := attributes[name]) not in _PLAIN:
                value = tokens.get(id(value)) or tokens.setdefault(id(value), token(value))
            found[layer, name] = value
    return found


def described(network: nn.Module) -> dict[str, str]:
    """Its settings as text, for comparing it with another network, in any process."""
    found = {}
    for layer, module in network.named_modules():
        found[layer] = type(module).__name__
        own = {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}
        own["hooks"] = len(module._forward_hooks) + len(module._forward_pre_hooks)
        found |= {f"{layer}.{name}".removeprefix("."): as_text(v) for name, v in own.items()}
    return found


def differences(anchor: Mapping[str, str], model: Mapping[str, str]) -> str:
    """In words, a few settings that both have, with different values. Empty if there are none."""
    phrases = [
        f"{repr(name) if name else 'the network'} is {model[name]} in the model and {old} in the "
        "anchor"
        for name, old in anchor.items()
        if model.get(name, old) != old
    ]
    return "; ".join(sorted(phrases, key=len)[:3])


def _identity(value: object) -> object:
    """A new object may get a dead one's id, but not its weak reference."""
    try:
        reference = weakref.ref(value)
    except TypeError:
        return id(value)
    return id(reference), reference, isinstance(value, Tensor) and version_of(value)


def token(value: Any, leaf: Callable[[Any], object] = _identity, depth: int = _MAX_DEPTH) -> object:
    """Changes when the value does, and does not keep it alive. `leaf` stands for an object."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, list | tuple | set | frozenset | dict):
        if not depth or len(value) > _MAX_ITEMS:
            return leaf(value)
        if isinstance(value, dict):
            return {token(key, str, 0): token(v, leaf, depth - 1) for key, v in value.items()}
        items = [v if type(v) in _PLAIN else token(v, leaf, depth - 1) for v in value]
        return items if isinstance(value, list | tuple) else sorted(items, key=repr)
    if (
        isinstance(value, Number | np.generic | np.ndarray)
        and getattr(value, "size", 1) <= _MAX_ITEMS
    ):
        return repr(np.asarray(value).tolist())
    if not depth or isinstance(value, Tensor | nn.Module | ModuleType | type | LeftOutOfAnchors):
        return leaf(value)
    inside = (
        getattr(value, "__dict__", None) or {}
    )  # As of a configuration, but not all of a trainer.
    held = {name: token(item, leaf, max(depth - 2, 0)) for name, item in inside.items()}
    return (leaf(value), held) if held else leaf(value)


def as_text(value: object) -> str:
    text = repr(token(value, _kind))
    is_short = len(text) <= _MAX_CHARACTERS
    return text if is_short else f"<hash {hashlib.sha256(text.encode()).hexdigest()[:16]}>"


def _kind(value: object) -> object:
    if isinstance(value, Tensor) and value.numel() <= _MAX_ITEMS and value.layout == torch.strided:
        with suppress(RuntimeError):  # Under a transform, it has no values to read.
            return value.tolist()
    return getattr(value, "__name__", None) or type(value).__name__


def _is_users(value: object) -> bool:
    return (
        isinstance(value, FunctionType)
        and not value.__code__.co_filename.startswith(_LIBRARIES)
        and not str(value.__module__).startswith(("fsdbench.", "torch."))
    )


def outside_values(
    network: nn.Module, is_read: Callable[[object], bool] = _is_users
) -> dict[str, Callable[[], object]]:
    """Readers of the globals, closures and class attributes that the user's own code names."""
    modules, readers = list(network.modules()), dict[str, Callable[[], object]]()
    waiting: list[Any] = [
        value
        for module in modules
        for table in (vars(module), module._forward_hooks, module._forward_pre_hooks)
        for value in table.values()
    ]
    for kind in dict.fromkeys(kind for module in modules for kind in type(module).__mro__):
        if methods := [v for k, v in vars(kind).items() if k != "__init__" and is_read(v)]:
            waiting += methods
            for name in (name for name in vars(kind) if not name.startswith("__")):
                readers[f"{kind.__qualname__}.{name}"] = partial(getattr, kind, name, None)
    followed = set()
    for function in waiting:  # It grows by the functions that these call.
        if is_read(function) and function not in followed:
            followed.add(function)
            for name, read in _named_by(function):
                readers[f"{name} ({len(followed)})" if name in readers else name] = read
                waiting.append(read())
    return readers


def _named_by(function: Any) -> Iterator[tuple[str, Callable[[], object]]]:
    code = function.__code__
    for name in filter(function.__globals__.__contains__, code.co_names):
        yield name, partial(function.__globals__.get, name)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        yield name, partial(_content, cell)


def _content(cell: Any) -> object:
    with suppress(ValueError):  # It is empty.
        return cell.cell_contents
    return None
