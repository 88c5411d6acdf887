"""Keeping an anchor's outputs in less room, where they span a large vocabulary."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.networks.running import evaluating, forward

OutputLayer: TypeAlias = Callable[[Tensor], Tensor]
"""From what is kept of some rows to the anchor's outputs on them."""

LARGE_OUTPUTS = 2**14
"""Outputs for one example, above which they are not kept as they are."""
_PASS_OUTPUTS = 2**24


class _Reached(Exception):
    """Ends a pass at the last layer."""


@torch.no_grad()
def compact_outputs(anchor: nn.Module, inputs: Tensor) -> tuple[Tensor, OutputLayer | None]:
    """The outputs, or the last layer's inputs, or else the inputs; and the way from the last two.

    The last layer serves only if its results are the outputs: some models scale or cap them.
    """
    size = forward(anchor, inputs[:2])[0].numel()
    if size <= LARGE_OUTPUTS:
        return forward(anchor, inputs), None
    kept, layer = [], None
    for rows in inputs.split(max(2, _PASS_OUTPUTS // size)):
        outputs, calls = _linear_calls(anchor, partial(forward, anchor, rows))
        if calls.layer is None or calls.result[: len(rows)].shape != outputs.shape:
            return inputs, partial(_run, anchor)
        # A position that does not count has outputs of zero.
        counts, layer = outputs.any(-1, keepdim=True), calls.layer
        if ((calls.result[: len(rows)] != outputs) & counts).any():
            return inputs, partial(_run, anchor)
        kept.append(torch.cat([calls.given[: len(rows)], counts.to(calls.given.dtype)], -1))
    assert layer is not None
    return torch.cat(kept), partial(_through, layer)


def last_layer(
    network: nn.Module, run: Callable[[], Tensor], least: int
) -> tuple[Tensor, nn.Linear | None]:
    """What `run` returns, and the linear layer whose very results that is, if it runs just once.

    Only a layer with `least` outputs or more counts.
    """
    outputs, calls = _linear_calls(network, run, least)
    if calls.layer is None or calls.counts[calls.layer] != 1:
        return outputs, None
    result = calls.result[: len(outputs)]
    # Equal values are not enough: a cap may show only on other inputs.
    is_same = calls.address == outputs.data_ptr() or result.dtype != outputs.dtype
    is_head = is_same and torch.equal(result.to(outputs.dtype), outputs)
    return outputs, calls.layer if is_head else None


def inputs_of(layer: nn.Module, run: Callable[[], Tensor]) -> Tensor:
    """What the layer is given in `run`, which ends there."""

    def stop(_: nn.Module, given: tuple[Tensor, ...]) -> None:
        raise _Reached(given[0])

    try:
        with layer.register_forward_pre_hook(stop):
            run()
    except _Reached as reached:
        hidden: Tensor = reached.args[0]
        return hidden
    raise FsdError("The network's last layer runs on some inputs, and not on others.")


class _LinearCalls:
    """The last call of a linear layer."""

    layer: nn.Linear | None = None
    given: Tensor
    result: Tensor
    address: int

    def __init__(self) -> None:
        self.counts = Counter[nn.Module]()

    def note(self, layer: nn.Linear, given: tuple[Tensor, ...], result: Tensor) -> None:
        self.counts[layer] += 1
        self.layer = layer if given else None
        if given:  # The model may go on to change its logits in place.
            self.given, self.result, self.address = given[0], result.clone(), result.data_ptr()


def _linear_calls(
    network: nn.Module, run: Callable[[], Tensor], least: int = 0
) -> tuple[Tensor, _LinearCalls]:
    calls = _LinearCalls()
    with ExitStack() as hooks:
        for module in network.modules():
            if isinstance(module, nn.Linear) and module.out_features >= least:
                hooks.enter_context(module.register_forward_hook(calls.note))
        return run(), calls


@torch.no_grad()
def _through(layer: nn.Linear, kept: Tensor) -> Tensor:
    with evaluating(layer, kept.device):
        outputs: Tensor = layer(kept[..., :-1])
    return outputs.mul_(kept[..., -1:])


@torch.no_grad()
def _run(anchor: nn.Module, inputs: Tensor) -> Tensor:
    with evaluating(anchor, inputs.device):
        return forward(anchor, inputs)
