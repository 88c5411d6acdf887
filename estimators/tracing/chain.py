"""Reading a network as a chain of linear layers and ReLUs, which BGLN-D needs."""

import dataclasses
from dataclasses import dataclass

from torch import Tensor, nn

from fsdbench.estimators.basics.errors import Unsupported
from fsdbench.estimators.tracing.calls import Trace, trace
from fsdbench.estimators.tracing.operations import ACTIVATIONS, RESHAPES, is_idle_dropout


@dataclass(frozen=True)
class Link:
    """A linear layer's parameter names, and which activation call is the ReLU after it."""

    weight: str
    bias: str | None
    relu: int | None = None
    head: range | None = None
    """Of the last layer: the outputs that the network returns, if not all."""


def read_chain(anchor: nn.Module, inputs: Tensor) -> list[Link]:
    """The layers in order. Reshaping and dropout may stand between them; nothing else may.

    At the end, a slice may pick one head's outputs.
    """
    names = {id(parameter): name for name, parameter in anchor.named_parameters()}
    traced = trace(anchor, inputs)
    links: list[Link] = []
    current, gates = traced.inputs, 0
    needed = set(map(id, traced.leading_to_outputs()))
    for call in traced.calls:
        gates += call.name in ACTIVATIONS  # Each has its rates, even one that leads nowhere.
        if id(call) not in needed or not (call.live or call.name == "relu"):
            continue
        if len(call.live) != 1 or call.live[0] is not current:
            raise _no_chain(f"the network branches at {call.where}")
        if links and links[-1].head is not None and call.name in ("linear", "relu", "getitem"):
            raise _no_chain(f"{call.where} follows a slice")
        if call.name == "linear":
            weight, bias = call.argument(1, "weight"), call.argument(2, "bias")
            if id(weight) not in names or (bias is not None and id(bias) not in names):
                raise _no_chain(f"the weights of {call.where} are not plain parameters")
            if weight.ndim != 2 or current.numel() != len(traced.inputs) * weight.shape[1]:
                raise _no_chain(f"{call.where} gets several rows per example")
            links.append(Link(names[id(weight)], names.get(id(bias))))
        elif call.name == "relu" and links and links[-1].relu is None:
            links[-1] = dataclasses.replace(links[-1], relu=gates - 1)
        elif call.name == "getitem" and links and (head := _head(current, call.args[1], traced)):
            links[-1] = dataclasses.replace(links[-1], head=head)
        elif not (is_idle_dropout(call) or call.name in RESHAPES):
            raise _no_chain(f"the network calls {call.where}")
        current = call.result
        if not current.is_floating_point():
            raise _no_chain(f"{call.where} gives {current.dtype}")
    if not links or current is not traced.outputs:
        raise _no_chain("the network's outputs are not the end of one")
    return links


def _head(outputs: Tensor, index: object, traced: Trace) -> range | None:
    """The columns, if the index is `[:, a:b]` or `[..., a:b]` on a row for each example."""
    if not (isinstance(index, tuple) and len(index) == 2 and isinstance(index[1], slice)):
        return None
    every_row = index[0] is Ellipsis or (isinstance(index[0], slice) and index[0] == slice(None))
    if not every_row or outputs.shape[:-1] != (len(traced.inputs),):
        return None
    return range(outputs.shape[1])[index[1]]


def _no_chain(reason: str) -> Unsupported:
    return Unsupported(f"BGLN-D needs a chain of linear layers and ReLUs, but {reason}.")
