"""Watching which torch functions a network calls, however its `forward` is written."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fsdbench.estimators.basics.errors import Unsupported
from fsdbench.estimators.basics.footprint import tensors_in
from fsdbench.estimators.networks.running import forward, two_or_more


def name_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These read a tensor's description, not its values.
_QUERIES = name_set(
    "device dim dtype is_contiguous is_cuda is_floating_point is_nested layout len ndim "
    "ndimension new_empty new_full new_ones new_zeros numel ones_like requires_grad shape size "
    "stride zeros_like"
)
_IMITATING = name_set("expand_as reshape_as to type_as view_as")


@dataclass(frozen=True)
class Call:
    """One call of a torch function."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    given: list[Tensor]
    """The arguments whose values it reads."""
    live: list[Tensor]
    """The arguments that depend on the network's input."""
    learned: list[Tensor]
    """The floating-point arguments that are, or depend on, its parameters."""
    layer: str
    """The name of the innermost module that made the call."""
    recorded: bool
    """Whether autograd was on."""
    custom: bool
    """Whether it was made by an `autograd.Function`, which has a backward pass of its own."""

    @property
    def name(self) -> str:
        return function_name(self.function)

    @property
    def where(self) -> str:
        return f"{self.name} in " + (f"layer {self.layer!r}" if self.layer else "its forward")

    @property
    def changed(self) -> list[Tensor]:
        """The results, and any tensor that the call wrote into."""
        written = [self.args[0]] if self.name == "setitem" else []
        if self.args and self.result is self.args[0] and isinstance(self.result, Tensor):
            written = [self.result]
        bases = [tensor._base for tensor in written if tensor._base is not None]
        return [*tensors_in(self.result), *written, *bases]

    def argument(self, position: int, keyword: str) -> Any:
        return argument(self.args, self.kwargs, position, keyword)


@dataclass(frozen=True)
class Trace:
    sample: Tensor
    """The inputs as they were before the network, which may work in place, got them."""
    inputs: Tensor
    calls: list[Call]
    outputs: Tensor

    def leading_to_outputs(self) -> list[Call]:
        """The calls that the outputs may depend on. What leaves as Python numbers may return."""
        needed, calls = {id(self.outputs)}, []
        for call in reversed(self.calls):
            if not call.changed or any(id(tensor) in needed for tensor in call.changed):
                needed.update(map(id, call.given))
                calls.append(call)
        return calls[::-1]


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, keyword: str) -> Any:
    return args[position] if len(args) > position else kwargs.get(keyword)


def function_name(function: Any) -> str:
    """`add` for `torch.add`, `Tensor.add_` and `Tensor.__add__` alike; a property's own name."""
    name = getattr(function, "__name__", repr(function))
    return str(function.__self__.__name__ if name == "__get__" else name).strip("_")


def values_read(function: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """A call's tensors, but for those of which it takes only a description, as `type_as` does."""
    name = function_name(function)
    if name in _QUERIES:
        return []
    return list(tensors_in(args[:1] if name in _IMITATING else [args, kwargs]))


def trace(anchor: nn.Module, inputs: Tensor) -> Trace:
    """Run our own copy of a network, and list its calls in order."""
    for name, module in anchor.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            part = f"Layer {name!r}" if name else "The network"
            raise Unsupported(f"{part} is TorchScript, whose calls cannot be watched.")
    sample = two_or_more(inputs)
    inputs = sample.clone()
    with entered_layers(anchor) as layers:
        recorder = _Recorder(inputs, anchor, layers)
        with torch.enable_grad(), recorder:
            outputs = anchor(inputs)
    return Trace(sample, inputs, recorder.calls, outputs)


@contextmanager
def entered_layers(anchor: nn.Module) -> Iterator[list[str]]:
    """A list that ends with the name of the module now running, or of the one that has failed."""
    layers = [""]

    def leave(*_: object) -> None:
        layers.pop()

    with ExitStack() as hooks:
        for name, module in anchor.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
                enter = partial(lambda name, *_: layers.append(name), name)
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(leave))
        yield layers


def batch_axes(anchor: nn.Module, traced: Trace) -> list[int | None]:
    """For each call in the trace, the batch's axis in its first argument, if any."""
    inputs = traced.sample
    other = trace(anchor, other_batch(inputs))
    if [call.name for call in traced.calls] != [call.name for call in other.calls]:
        return [None] * len(traced.calls)
    return [
        batch_axis(one.argument(0, "input"), two.argument(0, "input"), len(inputs))
        for one, two in zip(traced.calls, other.calls, strict=True)
    ]


def other_batch(inputs: Tensor) -> Tensor:
    """A small batch of another length. One size alone could be any axis's by chance."""
    return inputs[[0] * (3 if len(inputs) == 2 else 2)]


def batch_axis(one: object, other: object, rows: int) -> int | None:
    """The only axis on which a tensor from `rows` examples differs from that of `other_batch`."""
    if not (isinstance(one, Tensor) and isinstance(other, Tensor) and one.ndim == other.ndim):
        return None
    axes = [axis for axis in range(one.ndim) if one.shape[axis] != other.shape[axis]]
    return axes[0] if len(axes) == 1 and one.shape[axes[0]] == rows else None


class _Recorder(TorchFunctionMode):
    def __init__(self, inputs: Tensor, anchor: nn.Module, layers: list[str]) -> None:
        super().__init__()
        self.calls: list[Call] = []  # They keep every tensor alive, so that ids stay unique.
        self._live = {id(inputs)}
        self._learned = {id(parameter) for parameter in anchor.parameters()}
        self._layers = layers

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if function_name(func) not in _QUERIES:
            given = values_read(func, args, kwargs)
            live = [tensor for tensor in given if id(tensor) in self._live]
            learned = [tensor for tensor in given if id(tensor) in self._learned]
            recorded = torch.is_grad_enabled()
            custom = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
            layer = self._layers[-1]
            call = Call(func, args, kwargs, result, given, live, learned, layer, recorded, custom)
            self.calls.append(call)
            if live:
                self._live.update(map(id, call.changed))
            if learned:
                self._learned.update(id(t) for t in call.changed if t.is_floating_point())
        return result


def require_no_checkpoints(anchor: nn.Module, inputs: Tensor) -> None:
    """A checkpointed block runs again in the backward pass.

    By then its gates are gone and the model is back in train mode, so the penalty's gradient would
    be that of another function.
    """
    with torch.enable_grad(), entered_layers(anchor) as layers, _RefusingCheckpoints(layers):
        forward(anchor, inputs)


class _RefusingCheckpoints(TorchFunctionMode):
    def __init__(self, layers: list[str]) -> None:
        super().__init__()
        self._layers = layers

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
        if "torch.utils.checkpoint" in callers:
            part = f"Layer {self._layers[-1]!r}" if self._layers[-1] else "The network"
            raise Unsupported(
                f"{part} uses torch.utils.checkpoint, which would give the penalty a wrong "
                "gradient. Switch that off, or use it only if self.training."
            )
        return func(*args, **(kwargs or {}))
