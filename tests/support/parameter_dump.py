"""A pytest plugin that prints each collected test's id, and a hash of the data that it is given."""

import hashlib
from collections.abc import Mapping

import numpy as np
import torch


def contents(value):
    if isinstance(value, torch.nn.Module):
        value = value.state_dict()
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, set | frozenset):
        return sorted(repr(contents(part)) for part in value)
    if isinstance(value, list | tuple):
        return [contents(part) for part in value]
    shown = bytes | str | int | float | torch.Tensor | np.ndarray
    return value if isinstance(value, shown) else type(value).__name__


def pytest_collection_finish(session):
    for item in session.items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        print(item.nodeid, hashlib.sha256(repr(contents(parameters)).encode()).hexdigest())
