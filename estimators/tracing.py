"""Watching which torch functions a network calls, however its `forward` is written."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fsdbench.estimators.errors import Unsupported
from fsdbench.estimators.footprint import tensors_in


def name_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These read a tensor's description, not its values.
_QUERIES = name_set(
    "device dim dtype is_contiguous is_cuda is_floating_point is_nested layout len ndim "
    "ndimension new_ones new_zeros numel ones_like requires_grad shape size zeros_like"
)


@dataclass(frozen=True)
class Call:
    """One call of a torch function."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    live: list[Tensor]
    """The arguments that depend on the network's input."""
    layer: str
    """The name of the innermost module that made the call."""

    @property
    def name(self) -> str:
        return function_name(self.function)

    @property
    def where(self) -> str:
        return f"{self.name} in " + (f"layer {self.layer!r}" if self.layer else "its forward")

    def argument(self, position: int, keyword: str) -> Any:
        return argument(self.args, self.kwargs, position, keyword)


@dataclass(frozen=True)
class Trace:
    inputs: Tensor
    calls: list[Call]
    outputs: Tensor


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, keyword: str) -> Any:
    return args[position] if len(args) > position else kwargs.get(keyword)


def function_name(function: Any) -> str:
    """`add` for `torch.add`, `Tensor.add_` and `Tensor.__add__` alike; a property's own name."""
    name = getattr(function, "__name__", repr(function))
    return str(function.__self__.__name__ if name == "__get__" else name).strip("_")


def trace(anchor: nn.Module, inputs: Tensor) -> Trace:
    """Run our own copy of a network, and list its calls in order."""
    for name, module in anchor.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            part = f"Layer {name!r}" if name else "The network"
            raise Unsupported(f"{part} is TorchScript, whose calls cannot be watched.")
    inputs = inputs.clone()
    recorder = _Recorder(inputs)
    hooks = []
    try:
        for name, module in anchor.named_modules():
            hooks.append(module.register_forward_pre_hook(recorder.entering(name)))
            hooks.append(module.register_forward_hook(recorder.leave))
        with torch.no_grad(), recorder:
            outputs = anchor(inputs)
    finally:
        for hook in hooks:
            hook.remove()
    return Trace(inputs, recorder.calls, outputs)


class _Recorder(TorchFunctionMode):
    def __init__(self, inputs: Tensor) -> None:
        super().__init__()
        self.calls: list[Call] = []  # They keep every tensor alive, so that ids stay unique.
        self._live = {id(inputs)}
        self._layers = [""]

    def entering(self, name: str) -> Callable[..., None]:
        return lambda *_: self._layers.append(name)

    def leave(self, *_: object) -> None:
        self._layers.pop()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if function_name(func) not in _QUERIES:
            live = [tensor for tensor in tensors_in([args, kwargs]) if id(tensor) in self._live]
            self.calls.append(Call(func, args, kwargs, result, live, self._layers[-1]))
            if live:
                self._live.update(id(tensor) for tensor in tensors_in(result))
        return result
