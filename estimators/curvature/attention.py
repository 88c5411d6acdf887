"""Showing the linear layers within `nn.MultiheadAttention`, which torch reports as one call."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import FunctionType
from typing import Any

from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode


def attention_layers(network: nn.Module) -> list[nn.Module]:
    return [module for module in network.modules() if isinstance(module, nn.MultiheadAttention)]


@contextmanager
def opened_attention(anchor: nn.Module) -> Iterator[None]:
    """Within it, whatever watches the anchor's calls sees those that its attention layers make.

    The mode that was entered last is asked first, so ours is entered as each layer starts.
    """
    with ExitStack() as hooks, ExitStack() as entered:

        def enter(*_: object) -> None:
            entered.enter_context(_Opening())

        def leave(*_: object) -> None:
            entered.close()

        for module in attention_layers(anchor):
            hooks.enter_context(module.register_forward_pre_hook(enter))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        yield


class _Opening(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is functional.multi_head_attention_forward:
            func = _unreported(func)
        return func(*args, **(kwargs or {}))


@cache
def _unreported(function: FunctionType) -> Callable[..., Any]:
    """torch's own code, less the first step, in which it hands the whole call to a watcher."""
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    twin = FunctionType(function.__code__, names, argdefs=function.__defaults__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
