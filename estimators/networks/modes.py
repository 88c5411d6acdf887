"""The conditions under which networks run here, and how they are undone afterwards."""

import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

LOCK = threading.RLock()
"""Threads take turns, since a network's mode and several of torch's switches are shared by all."""

# Statistics are small. A larger buffer is a table, which is not worth copying at every call.
MAX_STATISTIC = 2**17

_ORIGINALS = WeakTensorKeyDictionary()


@contextmanager
def evaluating(
    network: nn.Module, device: torch.device, modules: list[nn.Module] | None = None
) -> Iterator[None]:
    """Eval mode without autocast or fused transformer layers, so that both networks compute alike.

    The flags are set directly, because an overridden `train()` may rewrite weights. The fused
    layers serve only a network that needs no gradients, and give other outputs at padded positions.
    A caller that has the network's `modules` already saves a walk over them.
    """
    # A GPU's backward pass has a thread of its own, for which the lock's holder may be waiting.
    takes_turns = torch._C._current_graph_task_id() < 0 or device.type == "cpu"
    with LOCK if takes_turns else nullcontext():
        modules = modules or list(network.modules())
        switched = [module for module in modules if module.training]
        was_fast = torch.backends.mha.get_fastpath_enabled()
        special: list[AbstractContextManager[object]] = []
        if holders := [module for module in modules if module._buffers]:
            special.append(_scratch_buffers(holders))
        if torch.is_autocast_enabled(device.type):
            special.append(torch.autocast(device.type, enabled=False))
        if has_wrapped_forward(modules):
            special.append(WithoutAutocast())
        try:
            torch.backends.mha.set_fastpath_enabled(False)
            _set_modes(switched, False)
            with _all_of(special) if special else nullcontext():
                yield
        finally:
            _set_modes(switched, True)
            torch.backends.mha.set_fastpath_enabled(was_fast)


@contextmanager
def _all_of(contexts: list[AbstractContextManager[object]]) -> Iterator[None]:
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield


def _set_modes(modules: list[nn.Module], training: bool) -> None:
    for module in modules:
        if type(module).__setattr__ is nn.Module.__setattr__ and "training" in vars(module):
            vars(module)["training"] = training  # Module's own way costs a tenth of a small step.
        else:
            module.training = training


@contextmanager
def _scratch_buffers(modules: list[nn.Module]) -> Iterator[None]:
    """The modules work on copies of their buffers.

    Observers for quantization update theirs even in eval mode. And a training pass before our
    backward pass would update running statistics in place, under autograd's feet.
    """
    attributes = {id(module._buffers): (vars(module), dict(vars(module))) for module in modules}
    swapped = [
        (module._buffers, name, buffer)
        for module in modules
        for name, buffer in module._buffers.items()
        if buffer is not None and not nn.parameter.is_lazy(buffer)
        if buffer.numel() <= MAX_STATISTIC
    ]
    copies: dict[int, Tensor] = {id(buffer): buffer.clone() for _, _, buffer in swapped}
    try:
        for table, name, buffer in swapped:
            table[name] = copies[id(buffer)]
            if not buffer.is_cpu:
                _ORIGINALS[table[name]] = original_of(buffer)
        yield
    finally:
        for table, name, buffer in swapped:
            # One that was replaced by another shape is a cache, whose size its module remembers.
            now = table[name]
            if now is copies[id(buffer)]:
                table[name] = buffer
            elif now is not None and now.shape == buffer.shape:
                # Its module may also remember what it was made for, as dynamic rotary ones do.
                table[name], (current, before) = buffer, attributes[id(table)]
                current.update(before)


def original_of(buffer: Tensor) -> Tensor:
    """The accelerator's buffer that this is a scratch copy of, or else itself."""
    original: Tensor = _ORIGINALS.get(buffer, buffer)
    return original


def has_wrapped_forward(modules: Iterable[nn.Module]) -> bool:
    """Whether one has a `forward` that is not its class's, other than a compiled one."""
    return any(
        "forward" in vars(module)
        and not isinstance(module, torch.jit.ScriptModule)
        and "_orig_mod" not in module._modules
        for module in modules
    )


class WithoutAutocast(TorchFunctionMode):
    """Keeps autocast off even where a wrapper of `forward` turns it on, as accelerate's does."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C._DisableAutocast():
            return func(*args, **(kwargs or {}))


def plain_attention() -> AbstractContextManager[None]:
    """Attention from elementary operations. The fused kernels lack forward derivatives."""
    return sdpa_kernel(SDPBackend.MATH)


@contextmanager
def forward_mode_setup() -> Iterator[None]:
    """torch's forward mode sets itself up on first use, with a deprecated call of its own."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*torch.jit.script")
        yield
