"""What a network holds besides parameters and buffers: classes, hooks and plain attributes.

Reading them is cheap, and tells when a network may have begun to compute something else.
"""

from collections.abc import Iterable, Mapping
from itertools import filterfalse
from typing import TypeAlias

from torch import Tensor, nn

from fsdbench.estimators.networks.handling import version_of

Settings: TypeAlias = dict[tuple[str, str], object]
"""By the module's name and the attribute's. The module's class stands under ""."""

_PLAIN = frozenset({bool, int, float, str, type(None)})
_BOOKKEEPING = frozenset(vars(nn.Module()))
_MAX_ITEMS = 16


def settings_of(modules: Iterable[tuple[str, nn.Module]]) -> Settings:
    found: Settings = {}
    for layer, module in modules:
        attributes = vars(module)
        found[layer, ""] = type(module)
        if module._forward_hooks or module._forward_pre_hooks:
            found[layer, "hooks"] = (*module._forward_hooks, *module._forward_pre_hooks)
        for name in filterfalse(_BOOKKEEPING.__contains__, attributes):
            value = attributes[name]
            found[layer, name] = value if type(value) in _PLAIN else _token(value)
    return found


def _token(value: object) -> object:
    """Changes when the value does, and does not keep it alive."""
    if isinstance(value, Tensor):
        return id(value), version_of(value)
    if isinstance(value, list | tuple | set | dict) and len(value) <= _MAX_ITEMS:
        items = value.values() if isinstance(value, Mapping) else value
        return tuple(item if type(item) in _PLAIN else id(item) for item in items)
    inside = getattr(value, "__dict__", {}).values()  # As of a configuration.
    return id(value), *(item for item in inside if type(item) in _PLAIN)


def first_difference(anchor: Settings, model: Settings) -> str | None:
    """In words, the first class or plain attribute that both have, with different values."""
    for key in sorted(anchor.keys() & model.keys()):
        old, new = anchor[key], model[key]
        if old != new and not isinstance(old, tuple) and not isinstance(new, tuple):
            name = ".".join(filter(None, key))
            old, new = (getattr(value, "__name__", value) for value in (old, new))
            subject = repr(name) if name else "The network"
            return f"{subject} is {new} in the model and {old} in the anchor"
    return None
