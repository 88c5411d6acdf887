"""A stand-in for a device without float64, such as Apple's MPS."""

import weakref

import torch
from torch.overrides import TorchFunctionMode

from fsdbench.estimators.basics.footprint import tensors_in

DEVICE = torch.device("cpu", 0)
_MOVES = {"to", "cpu"}
_MAY_MIX = {"__getitem__", "__setitem__", "copy_", "__set__", "_has_compatible_shallow_copy_type"}


class NoFloat64(TorchFunctionMode):
    """Tensors are on `DEVICE` unless they were put on "cpu", or made there by default.

    As on the real device, they cannot be float64, and cannot meet a tensor of the CPU.
    """

    def __init__(self):
        super().__init__()
        self._on_host = weakref.WeakSet()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        given = list(tensors_in([args, kwargs]))
        if name == "__get__" and func.__self__.__name__ in ("device", "is_cpu"):
            host = self._hosts(args[0])
            return host if func.__self__.__name__ == "is_cpu" else self._device(host)
        places = [a for a in args[1:] if isinstance(a, str | torch.device) and name == "to"]
        place = "cpu" if name == "cpu" else next(iter(places), kwargs.get("device"))
        if name == "to" and len(given) > 1:
            place = self._device(self._hosts(given[1]))
        if place is not None:
            host = torch.device(place) != DEVICE
        else:
            sides = {self._hosts(t) for t in given if t.ndim or not self._hosts(t)}
            if len(sides) > 1 and name not in _MAY_MIX:
                raise RuntimeError(f"{name} got tensors on two devices.")
            host = self._hosts(given[0]) if name in _MAY_MIX else False not in sides
        result = func(*args, **kwargs)
        if name in _MOVES and host != self._hosts(result):
            result = result.clone()
        for tensor in tensors_in(result):
            if host and (given or name != "__get__"):
                self._on_host.add(_storage(tensor))
            elif tensor.dtype == torch.float64 and not self._hosts(tensor):
                raise TypeError(f"{name}: this device has no float64.")
        return result

    def _hosts(self, tensor):
        return _storage(tensor) in self._on_host

    def _device(self, host):
        return torch.device("cpu") if host else DEVICE


def _storage(tensor):
    return torch.func.debug_unwrap(tensor).untyped_storage()
