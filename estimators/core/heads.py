"""Keeping an anchor's outputs in less room, where they span a large vocabulary."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor, nn

from fsdbench.estimators.networks.checks import differ, thinned
from fsdbench.estimators.networks.handling import forward
from fsdbench.estimators.networks.modes import evaluating

Head: TypeAlias = Callable[[Tensor], Tensor]
"""From what is kept of some rows to the anchor's outputs on them."""

LARGE_OUTPUTS = 2**14
"""Outputs for one example, above which they are not kept as they are."""
_PASS_OUTPUTS = 2**24


@torch.no_grad()
def compact_outputs(anchor: nn.Module, inputs: Tensor) -> tuple[Tensor, Head | None]:
    """The outputs, or the last layer's inputs, or else the inputs; and the way from the last two.

    The last layer serves only if it gives the outputs again: some models scale or cap its result.
    """
    size = forward(anchor, inputs[:2])[0].numel()
    if size <= LARGE_OUTPUTS:
        return forward(anchor, inputs), None
    kept, layer = [], None
    for rows in inputs.split(max(2, _PASS_OUTPUTS // size)):
        outputs, layer, hidden = _with_last_layer(anchor, rows)
        if layer is None or hidden.shape[:-1] != outputs.shape[:-1]:
            return inputs, partial(_run, anchor)
        # A position that does not count has outputs of zero.
        counts = outputs.any(-1, keepdim=True).to(hidden.dtype)
        kept.append(torch.cat([hidden, counts], -1))
        if len(kept) == 1:
            again = _through(layer, kept[0][:2])
            if again.shape[1:] != outputs.shape[1:] or differ(
                thinned(outputs[:2]), thinned(again), 10 * torch.finfo(again.dtype).eps
            ):
                return inputs, partial(_run, anchor)
    assert layer is not None
    return torch.cat(kept), partial(_through, layer)


def _with_last_layer(anchor: nn.Module, rows: Tensor) -> tuple[Tensor, nn.Linear | None, Tensor]:
    last: list[tuple[nn.Linear | None, Tensor]] = [(None, rows)]

    def note(layer: nn.Linear, given: tuple[Tensor, ...]) -> None:
        last[0] = (layer, given[0]) if given else (None, rows)

    with ExitStack() as hooks:
        for module in anchor.modules():
            if isinstance(module, nn.Linear):
                hooks.enter_context(module.register_forward_pre_hook(note))
        outputs = forward(anchor, rows)
    return outputs, last[0][0], last[0][1][: len(rows)]


@torch.no_grad()
def _through(layer: nn.Linear, kept: Tensor) -> Tensor:
    with evaluating(layer, kept.device):
        outputs: Tensor = layer(kept[..., :-1])
    return outputs.mul_(kept[..., -1:])


@torch.no_grad()
def _run(anchor: nn.Module, inputs: Tensor) -> Tensor:
    with evaluating(anchor, inputs.device):
        return forward(anchor, inputs)
