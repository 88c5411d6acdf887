"""Running the caller's networks without changing them, and finding their parts."""

import dataclasses
import math
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from fsdbench.estimators.basics.errors import FsdError, Unsupported, describe, is_interruption

Network: TypeAlias = Callable[[Tensor], Tensor]

# Rows per forward pass where a large tensor goes through a network; fewer if they are images.
CHUNK_ROWS = 1024
_CHUNK_PIXEL_VALUES = 2**20

CALL_FAULTS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
"""What a network raises for inputs that do not suit it."""


def placement(network: nn.Module) -> tuple[torch.dtype, torch.device]:
    """The dtype and device of the network's first floating-point parameter."""
    for parameter in network.parameters():
        if parameter.is_floating_point():
            return parameter.dtype, parameter.device
    if any(type(module).__module__.startswith("torch.ao.") for module in network.modules()):
        return torch.float32, torch.device("cpu")  # Its quantized weights are packed away.
    raise FsdError("The network has no floating-point parameters.")


def version_of(tensor: Tensor) -> int:
    """torch's count of changes in place. It keeps none under inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def tensors_of(network: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers by name; a tied tensor appears once."""
    return {**dict(network.named_parameters()), **dict(network.named_buffers())}


def chunk_rows(inputs: Tensor) -> int:
    if inputs.ndim < 4:
        return CHUNK_ROWS
    return max(2, min(CHUNK_ROWS, _CHUNK_PIXEL_VALUES // math.prod(inputs.shape[1:])))


def two_or_more(inputs: Tensor) -> Tensor:
    """A lone row twice. Networks get no batch of one, whose axis a `squeeze()` would drop."""
    return inputs[[0, 0]] if len(inputs) == 1 else inputs


def forward(network: Network, inputs: Tensor) -> Tensor:
    """The network's outputs. It gets a copy of the inputs, since it may work in place."""
    if (count := inputs.shape[0]) == 1:
        return forward(network, two_or_more(inputs))[:1]
    if count > (rows := chunk_rows(inputs)):
        return torch.cat([forward(network, chunk) for chunk in inputs.split(rows)])
    outputs: Tensor = network(inputs.clone())
    return outputs


def checked_forward(network: nn.Module, inputs: Tensor, role: str) -> Tensor:
    """`forward`, for a network and inputs that have not yet been seen to suit each other."""
    return forward(lambda rows: checked_call(network, rows, role), inputs)


def checked_call(network: nn.Module, inputs: Tensor, role: str) -> Tensor:
    """One call on exactly these rows, with a clear error if the network or its outputs fail."""
    try:
        outputs: object = network(inputs)
    except CALL_FAULTS as error:
        if is_interruption(error):
            raise
        raise FsdError(
            f"The {role} fails on a batch of shape {tuple(inputs.shape)} and type "
            f"{inputs.dtype}: {describe(error)}"
        ) from error
    if not isinstance(outputs, Tensor):
        raise Unsupported(
            f"The {role} returns {contents(outputs)}. Pick the tensor to compare with "
            "output_key, or wrap the network in a module that returns just that."
        )
    if outputs.ndim == 0 or len(outputs) != len(inputs):
        raise Unsupported(
            f"The {role} turns {len(inputs)} examples into outputs of shape "
            f"{tuple(outputs.shape)}. The first axis must be the batch."
        )
    return outputs


def contents(container: object) -> str:
    """What a batch or an output holds, for a message."""
    kind = type(container).__name__
    if isinstance(container, Mapping):
        return f"a {kind} with the keys {list(container)}"
    if isinstance(container, tuple | list):
        return f"a {kind} of {len(container)} items"
    if dataclasses.is_dataclass(container):
        return f"a {kind} with the fields {[f.name for f in dataclasses.fields(container)]}"
    return f"a {kind}"


def call_with(network: nn.Module, tensors: Mapping[str, Tensor], *arguments: object) -> Any:
    """The network's result with these in place of its parameters and buffers of the same names.

    `torch.func.functional_call` fails to restore a module that is registered under two names.
    """
    replacements = {id(own): tensors[n] for n, own in tensors_of(network).items() if n in tensors}
    tables: list[Any] = [t for m in network.modules() for t in (m._parameters, m._buffers)]
    places = [(t, key, own) for t in tables for key, own in t.items() if id(own) in replacements]
    try:
        for table, key, own in places:
            table[key] = replacements[id(own)]
        return network(*arguments)
    finally:
        for table, key, own in places:
            table[key] = own


def pinned(model: nn.Module, device: torch.device) -> Network:
    """The model as it is now, in eval mode, for running again during the backward pass."""
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        tensors = None  # TorchScript's cannot be swapped.
    else:
        tensors = tensors_of(model) | {name: kept.clone() for name, kept in model.named_buffers()}

    def run(inputs: Tensor) -> Tensor:
        with evaluating(model, device):
            outputs: Tensor = (
                model(inputs) if tensors is None else call_with(model, tensors, inputs)
            )
        return outputs

    return run


# By name, because their modules are slow to import.
_INNER = {"OptimizedModule": "_orig_mod", "DistributedDataParallel": "module"}


def unwrapped(network: nn.Module) -> nn.Module:
    """Without torch.compile and DistributedDataParallel."""
    while inner := _INNER.get(type(network).__name__):
        network = network.get_submodule(inner)
    return network


def find_layer(network: nn.Module, name: str) -> nn.Module:
    """By its name, or by the end of it, since adapters and wrappers put theirs in front."""
    layers: dict[str, nn.Module] = dict(network.named_modules(remove_duplicate=False))
    found = [name] if name in layers else [full for full in layers if full.endswith(f".{name}")]
    if len(found) > 1:
        raise FsdError(f"layer={name!r} could be {found[0]!r} or {found[1]!r}. Give its full name.")
    if not found:
        shallow = [full for full in layers if full and full.count(".") <= name.count(".")]
        raise FsdError.unknown("layer", name, shallow)
    return layers[found[0]]


class Head(nn.Module):
    """Shares the network's parameters, and returns its outputs from `start` up to `stop`."""

    def __init__(self, network: nn.Module, start: int, stop: int) -> None:
        super().__init__()
        self.network, self.start, self.stop = network, start, stop

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.network(inputs)
        return outputs[:, self.start : self.stop]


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
