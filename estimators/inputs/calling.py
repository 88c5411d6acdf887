"""Finding out whether a network packs its sequences, and which input has their lengths."""

from contextlib import ExitStack, suppress
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.inputs.packing import Packing, lengths_in, of_length
from fsdbench.estimators.inputs.selection import Selection, join, split
from fsdbench.estimators.networks.handling import checked_forward, placement


@torch.no_grad()
def with_packing(
    selection: Selection, anchor: nn.Module, data: Batches, sample: Tensor
) -> Selection:
    """For an anchor in eval mode. It takes a pass over the data if the anchor packs sequences."""
    first = sample[:1]
    view = selection.view(anchor, always=True)
    if (packed := _first_packed(view, first)) is None:
        return selection

    def apart(rows: Tensor) -> list[Tensor]:
        return [rows] if data.parts is None else list(split(rows, data.parts, placement(anchor)[0]))

    def has_lengths(part: int) -> bool:
        inputs = apart(first)
        inputs[part] = of_length(inputs[part], int(lengths_in(inputs[part])) // 2 or 2)
        with suppress(FsdError):
            other = _first_packed(view, inputs[0] if data.parts is None else join(inputs))
            return other is not None and len(other.batch_sizes) != len(packed.batch_sizes)
        return False

    if (part := next(filter(has_lengths, range(len(apart(first)))), None)) is None:
        return selection
    ends = first.repeat_interleave(2, 0)
    for batch, _ in data:
        rows = torch.cat([ends, batch])
        lengths = lengths_in(apart(rows)[part])
        ends = rows[torch.stack([lengths.argmin(), lengths.argmax()])]
    short, long = (checked_forward(view, row, "anchor").shape for row in ends.split(1))
    longest = None if short == long else int(lengths.max())
    sorts = packed.sorted_indices is None
    if not sorts and longest is None:
        return selection
    return replace(selection, packing=Packing(part, sorts, longest))


def _first_packed(view: nn.Module, inputs: Tensor) -> PackedSequence | None:
    given: list[object] = []
    recurrent = [module for module in view.modules() if isinstance(module, nn.RNNBase)]
    with ExitStack() as hooks:
        for module in recurrent:
            hooks.enter_context(module.register_forward_pre_hook(lambda _, a: given.extend(a)))
        if recurrent:
            checked_forward(view, inputs, "anchor")
    return next((value for value in given if isinstance(value, PackedSequence)), None)
