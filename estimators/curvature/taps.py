"""Running an anchor so that each layer's inputs, and the gradients at its result, can be read."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fsdbench.estimators.basics.errors import Unsupported
from fsdbench.estimators.basics.footprint import tensors_in
from fsdbench.estimators.basics.precision import widened
from fsdbench.estimators.curvature.layers import Layer, find_layers, is_idle, read_by
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.networks.running import two_or_more
from fsdbench.estimators.tracing.calls import Call, Trace, name_set, trace, values_read
from fsdbench.estimators.tracing.operations import CONVOLUTIONS, NORMALIZATIONS

MAX_VALUES = 2**25
"""The most numbers of activations and their gradients to hold at once."""


def open_trace(anchor: nn.Module, sample: Tensor) -> Trace:
    """A trace that shows the calls within attention layers."""
    with opened_attention(anchor):
        return trace(anchor, sample)


class Tapped:
    """An anchor, read once from its `open_trace`, and its layers' a and g on any inputs."""

    def __init__(self, anchor: nn.Module, traced: Trace) -> None:
        self.anchor, self.parameters = anchor, dict(anchor.named_parameters())
        with opened_attention(anchor):
            self.layers = find_layers(anchor, traced)
        reads = Counter(id(tensor) for call in traced.calls for tensor in read_by(call))
        self.uses = {name: reads[id(parameter)] for name, parameter in self.parameters.items()}
        """How many calls read each parameter."""
        self.others: list[str] = []
        """The parameters that the layers do not account for. Their uses may vary."""
        self.matrices = Matrices(anchor, traced)
        self.size = _row_size(traced)
        """Numbers held for one example and one column."""
        self.count = 0
        """The rows that the latest `pieces` has given."""

    def skips_positions(self, data: Batches) -> bool:
        """Whether to leave out the positions that no gradient reaches, as none reaches padding.

        A network of tokens may mask them by itself, with no sign of it in the data.
        """
        return data.may_have_padding or self.matrices.takes_tokens

    def pieces(self, data: Batches, columns: int = 1) -> Iterator[Tensor]:
        """The inputs, as many at a time as the budget allows, and never one alone."""
        rows, held, self.count = max(2, MAX_VALUES // (self.size * columns)), None, 0
        for piece in (piece for inputs, _ in data for piece in inputs.split(rows)):
            if held is not None and len(piece) == 1:
                piece = torch.cat([held, piece])
            elif held is not None:
                self.count += len(held)
                yield held
            held = piece
        if held is not None:
            held = two_or_more(held)
            self.count += len(held)
            yield held

    def run(self, inputs: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """The outputs, each layer's a, and the zeros whose gradients are the layers' g."""
        places = {(id(self.parameters[layer.weight]), layer.use): layer for layer in self.layers}
        with opened_attention(self.anchor), _Taps(places, len(inputs)) as taps:
            outputs = self.anchor(inputs.clone())
        for name, parameter in self.parameters.items():
            if name not in self.others and taps.uses[id(parameter)] != self.uses[name]:
                raise Unsupported(
                    f"The network calls different layers for different inputs: {name!r} is used "
                    f"{self.uses[name]} times for some, {taps.uses[id(parameter)]} for others."
                )
        seen = [taps.seen[layer] for layer in self.layers]
        return outputs, [a for a, _ in seen], [zero for _, zero in seen]

    def backward(
        self, outputs: Tensor, zeros: list[Tensor], columns: Tensor, batched: bool = False
    ) -> list[Tensor]:
        """Each layer's g. Unless `batched`, there is one column."""
        found = torch.autograd.grad(
            outputs,
            zeros,
            columns if batched else columns[0],
            retain_graph=True,
            is_grads_batched=batched,
            allow_unused=True,
        )
        gradients = []
        for layer, g, zero in zip(self.layers, found, zeros, strict=True):
            if g is None:
                g = zero.new_zeros(len(columns), *zero.shape)
            elif not batched:
                g = g[None]
            gradients.append(layer.arranged(widened(g), len(outputs)))
        return gradients


def _row_size(traced: Trace) -> int:
    """Activations and patches. Inputs that are merely reshaped are not counted."""
    total = 0
    for call in traced.calls:
        if call.live and call.learned:
            total += sum(tensor.numel() for tensor in tensors_in(call.result))
        if call.live and call.name in CONVOLUTIONS:
            weight = call.argument(1, "weight")
            groups = call.argument(6, "groups") or 1
            total += call.result.numel() // len(weight) * weight[0].numel() * groups
    return max(1, total // len(traced.inputs))


class _Taps(TorchFunctionMode):
    """Adds a zero to each layer's result. Its gradient is g, whatever happens in place later."""

    def __init__(self, layers: dict[tuple[int, int], Layer], rows: int) -> None:
        super().__init__()
        self._layers, self._rows = layers, rows
        self.seen: dict[Layer, tuple[Tensor, Tensor]] = {}
        self.uses: Counter[int] = Counter()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if is_idle(func, args, result):
            return result
        given = [id(tensor) for tensor in values_read(func, args, kwargs)]
        places = [(key, self.uses[key]) for key in given]
        self.uses.update(given)
        layer = next((self._layers[place] for place in places if place in self._layers), None)
        if layer is None:
            return result
        if layer.broadcast:
            result = result.expand(self._rows, *result.shape[-layer.broadcast :])
        if layer.input_at is None:
            a = layer.arranged(torch.ones_like(result)[None], self._rows)[0]
        else:
            a = layer.inputs(func, args, kwargs, self._rows)
        zero = torch.zeros_like(result, requires_grad=True)
        self.seen[layer] = widened(a), zero
        return result + zero


# How a table of tokens or positions comes into the activations.
_LOOKUPS = name_set("add cat concat embedding getitem iadd radd")
_ENTRYWISE = (
    _LOOKUPS | NORMALIZATIONS | name_set("imul mul rmul scaled_dot_product_attention sub where")
)
_LAYERS = CONVOLUTIONS | name_set("addmm embedding linear")


class Matrices:
    """The parameters with two long axes or more, by the calls in which they meet the data."""

    def __init__(self, anchor: nn.Module, traced: Trace) -> None:
        meetings = _meetings(anchor, traced)
        self.products = {
            name: multiplying[0].where
            for name, calls in meetings.items()
            if (multiplying := [call for call in calls if call.name not in _ENTRYWISE])
        }
        """Those that are more than a table, with a call that multiplies by each."""
        self.tied = {
            name
            for name, calls in meetings.items()
            if len(calls) > 1 and any(call.name in _LAYERS for call in calls)
        }
        """Those that serve a layer and something more."""
        has_table = any(call.name in _LOOKUPS for calls in meetings.values() for call in calls)
        self.takes_tokens = has_table or bool(attention_layers(anchor))
        """Whether there is an embedding, a table of positions or `nn.MultiheadAttention`."""


def _meetings(anchor: nn.Module, traced: Trace) -> dict[str, list[Call]]:
    """The calls that join the data with each matrix, or with what was computed from it alone."""
    sources = {id(p): {name} for name, p in anchor.named_parameters() if p.squeeze().ndim > 1}
    meetings = defaultdict(list)
    for call in traced.calls:
        names = {name for tensor in call.given for name in sources.get(id(tensor), ())}
        if call.live:
            for name in sorted(names):
                meetings[name].append(call)
        elif names:
            sources |= {id(tensor): names for tensor in call.changed}
    return meetings


def attention_layers(network: nn.Module) -> list[nn.Module]:
    return [module for module in network.modules() if isinstance(module, nn.MultiheadAttention)]


@contextmanager
def opened_attention(anchor: nn.Module) -> Iterator[None]:
    """Within it, whatever watches the anchor's calls sees those that its attention layers make.

    torch reports `nn.MultiheadAttention` as one call, which hides its linear layers.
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
