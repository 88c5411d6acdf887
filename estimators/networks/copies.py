"""Copies of the caller's networks that share nothing with them."""

import copy
import functools
from collections.abc import Collection
from contextlib import suppress
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fsdbench.estimators.basics.errors import FsdError, describe, is_interruption
from fsdbench.estimators.basics.footprint import tensors_in
from fsdbench.estimators.networks.checks import require_module
from fsdbench.estimators.networks.running import LOCK, MAX_STATISTIC, forward, tensors_of

_FREEZING = -1  # A key in deepcopy's memo that is no object's id.


def is_freezing(memo: dict[int, Any]) -> bool:
    """Whether `deepcopy`, which has this memo, is making an anchor."""
    return _FREEZING in memo


class LeftOutOfAnchors:
    """For what a model may hold that holds anchors itself. A frozen copy gets a blank in its place.

    Otherwise each anchor would contain all earlier ones, and memory would double with every task.
    """

    def __deepcopy__(self, memo: dict[int, Any]) -> object:
        if is_freezing(memo):
            return object()
        twin = memo[id(self)] = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


def freeze(network: nn.Module) -> nn.Module:
    """Put a network of our own in eval mode, without gradients."""
    for parameter in network.parameters():
        parameter.requires_grad_(False).grad = None
    for module in network.modules():
        module.training = False
    return network


def frozen_copy(network: nn.Module, shared: Collection[str] = ()) -> nn.Module:
    """The parameters and buffers that are named in `shared` keep the original's memory."""
    require_module(network, "anchor")
    try:
        with LOCK, torch.inference_mode(False), torch.no_grad():
            # `deepcopy` refuses results that a module has kept, such as a pruned weight.
            kept = tensors_in([vars(module) for module in network.modules()])
            memo: dict[int, Any] = {id(t): t.clone() for t in kept if not t.is_leaf}
            for name, tensor in tensors_of(network).items():
                if name in shared:
                    alias, is_parameter = tensor.detach(), isinstance(tensor, nn.Parameter)
                    memo[id(tensor)] = nn.Parameter(alias, False) if is_parameter else alias
            memo[_FREEZING] = True
            twin = copy.deepcopy(network, memo)
            for module in twin.modules():
                tables: list[Any] = [vars(module), module._forward_hooks, module._forward_pre_hooks]
                for table in tables:
                    table.update({key: _rebound(value, memo) for key, value in table.items()})
            return freeze(twin)
    except Exception as error:
        if is_interruption(error):
            raise
        raise FsdError(f"The network cannot be copied: {describe(error)}") from error


def _rebound(value: Any, memo: dict[int, Any]) -> Any:
    """With the copies in place of their originals. `deepcopy` does not look into a closure."""
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, MethodType):
        return MethodType(_rebound(value.__func__, memo), _rebound(value.__self__, memo))
    if not isinstance(value, FunctionType):
        return value
    memo[id(value)] = value  # A function may refer to itself.
    memo[id(memo)].append(value)  # As deepcopy does, so that the id stays taken.
    cells = tuple(_rebound_cell(cell, memo) for cell in value.__closure__ or ())
    defaults = tuple(_rebound(default, memo) for default in value.__defaults__ or ())
    originals = (*(value.__closure__ or ()), *(value.__defaults__ or ()))
    if any(new is not old for new, old in zip((*cells, *defaults), originals, strict=True)):
        twin = FunctionType(value.__code__, value.__globals__, None, defaults, cells)
        twin.__kwdefaults__ = value.__kwdefaults__
        memo[id(value)] = functools.update_wrapper(twin, value)
    return memo[id(value)]


def _rebound_cell(cell: CellType, memo: dict[int, Any]) -> CellType:
    with suppress(ValueError):  # It is empty.
        if (new := _rebound(cell.cell_contents, memo)) is not cell.cell_contents:
            return CellType(new)
    return cell


def require_independent(twin: nn.Module, original: nn.Module, inputs: Tensor) -> None:
    """A copy that reads the original's weights would follow it, and the FSD would stay 0."""
    with torch.no_grad(), _Reads({id(t): name for name, t in tensors_of(original).items()}) as seen:
        forward(twin, inputs)
    if seen.names:
        raise FsdError(
            f"A copy of the network still reads the original's {seen.names[0]!r}, so the anchor "
            "would move with the model. Does a forward or a hook reach the network through a "
            "global variable or a wrapper? Have it use self, or the module that the hook is given."
        )


class _Reads(TorchFunctionMode):
    def __init__(self, watched: dict[int, str]) -> None:
        super().__init__()
        self._watched = watched
        self.names: list[str] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if next(tensors_in(result), None) is not None:  # Reading a shape or a device is harmless.
            given = map(id, tensors_in([args, kwargs]))
            self.names += [self._watched[key] for key in given if key in self._watched]
        return result


def frozen_part(network: nn.Module) -> tuple[str, ...]:
    """Those parameters that need no gradient, unless none does, as in a model that only serves."""
    needs = {name: parameter.requires_grad for name, parameter in network.named_parameters()}
    return tuple(name for name in needs if not needs[name]) if any(needs.values()) else ()


def shareable(network: nn.Module) -> list[str]:
    """Small buffers are left out: they may be statistics, which training updates."""
    return [
        name
        for name, tensor in tensors_of(network).items()
        if not tensor.requires_grad and tensor.layout == torch.strided
        if isinstance(tensor, nn.Parameter) or tensor.numel() > MAX_STATISTIC
    ]
