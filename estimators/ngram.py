"""BGLN's idea for text: keep a few statistics of the inputs, and draw stand-ins from them.

Every token, n-gram, class and length that is kept belongs to ten different examples or more.
Beside the counts, which `statistics.ngrams` describes, the state has:

    ids        (v,)        the id of each token number; −1 stands for all rare ones
    lengths    (h, 3)      a class, a length, and how many examples have about that
    closing    (0 or 1,)   an id that ends every example, as BERT's [SEP] does
    pattern                for the inputs beside the ids; see `TokenRows.pattern`

For a classifier or an encoder, `statistics.calibration` adds to it, and weights the draws.
"""

from collections import Counter
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.distinct import (
    MIN_EXAMPLES,
    FirstCopies,
    holders,
    require_enough,
    to_merge,
)
from fsdbench.estimators.basics.errors import Unsupported
from fsdbench.estimators.basics.options import Count
from fsdbench.estimators.core.heads import compact_outputs
from fsdbench.estimators.core.interface import Context, State, register, under
from fsdbench.estimators.core.sampled import Probe, SampledEstimator
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.inputs.tokens import TokenRows
from fsdbench.estimators.networks.running import forward
from fsdbench.estimators.statistics import calibration
from fsdbench.estimators.statistics.ngrams import count_ngrams, draw_ngrams, narrowest
from fsdbench.estimators.statistics.sampling import Classes, stratified

_RARE = -1


@register("ngram")
@dataclass(frozen=True)
class Ngram(SampledEstimator):
    """Both real networks on sequences drawn from the data's n-gram counts."""

    version = 2
    fit_cost = 0.1
    keeps_examples = False
    inputs_only = True

    samples: Count = 128
    reuse: Count = 4
    budget: Count = 2**18
    """Extra bytes, beyond the anchor's. The rarest n-grams are left out to meet it."""
    order: Count = 4
    """The most tokens in an n-gram."""
    min_count: Count = 10
    """How often an n-gram of two or more tokens must occur. It needs ten examples anyway."""

    def summarize(self, anchor: nn.Module, data: Batches, context: Context) -> State:
        layout, classes = TokenRows.of(anchor), Classes.of(data, context.device)
        read = [(*layout.read(rows), classes.index(rows, labels)) for rows, labels in data]
        ids, counted, groups = (torch.cat(column).cpu() for column in zip(*read, strict=True))
        firsts = FirstCopies()(ids.where(counted, -1))
        ids, counted, groups = ids[firsts], counted[firsts], groups[firsts]
        require_enough(len(ids))
        lengths = counted.sum(1)
        last = torch.arange(ids.shape[1]) == lengths[:, None] - 1
        closing = ids[last].unique()
        if len(closing) == 1 and lengths.min() > 1:
            counted = counted & ~last
        else:
            closing = closing[:0]
        groups = _usable(ids, counted, groups)
        ids, counted = _without_rare(ids, counted, groups)
        known, kinds = ids[counted].unique(), _common_lengths(groups, lengths)
        state = {
            "ids": known,
            "lengths": kinds,
            "closing": closing,
            "pattern": layout.pattern((rows for rows, _ in data), int(kinds[:, 1].max())),
        }
        state = {name: narrowest(tensor) for name, tensor in state.items()}
        # Over many positions the uncertainty evens out.
        has_positions = forward(anchor, data.sample()).ndim > 2
        wanted = (
            None if has_positions else calibration.data_uncertainty(anchor, data, context.distance)
        )
        room = self.budget - sum(tensor.nbytes for tensor in state.values())
        room -= 0 if wanted is None else calibration.NBYTES
        tokens = torch.searchsorted(known[:-1], ids)
        tables = count_ngrams(tokens, counted, groups, self.order, self.min_count, room)
        if (excess := sum(tensor.nbytes for tensor in tables.values()) - room) > 0:
            raise Unsupported(
                f"ngram needs a budget of {self.budget + excess:,} bytes to count single tokens."
            )
        state |= {f"counts/{name}": tensor for name, tensor in tables.items()}
        if wanted is None:
            return state
        state = {name: tensor.to(context.device) for name, tensor in state.items()}
        different = wanted[0], torch.ones_like(wanted[1])
        return state | calibration.calibrate(*different, _uncertainty(state, anchor, context))

    def for_anchor(self, state: State, old: nn.Module, new: nn.Module, context: Context) -> State:
        measure = partial(_uncertainty, state, context=context)
        return calibration.recalibrated(state, measure, old, new)

    def draw(self, state: State, anchor: nn.Module, context: Context) -> Probe:
        draw = partial(_plain_probe, state, anchor, context=context)
        return calibration.weighted_probe(state, draw, self.samples, context)


def _uncertainty(state: State, anchor: nn.Module, context: Context) -> Tensor:
    return calibration.drawn_uncertainty(partial(_plain_probe, state, anchor), anchor, context)


def _plain_probe(state: State, anchor: nn.Module, samples: int, context: Context) -> Probe:
    kinds, pattern = state["lengths"].long(), state["pattern"]
    groups, lengths, _ = kinds[stratified(kinds[:, 2], samples, context)].T
    tokens = draw_ngrams(under("counts/", state), groups, pattern.shape[-1], context)
    ids, places = state["ids"].long()[tokens], torch.arange(pattern.shape[-1]).to(tokens)
    if state["ids"][0] == _RARE:  # Any id between the frequent ones may be a rare one.
        low, high = int(state["ids"][1]), int(state["ids"][-1]) + 1
        ids = ids.where(
            ids != _RARE, torch.empty_like(ids).random_(low, high, generator=context.generator)
        )
    if len(state["closing"]):
        ids = ids.where(places != lengths[:, None] - 1, state["closing"].long())
    inputs = TokenRows.of(anchor).write(ids, places < lengths[:, None], pattern)
    outputs, head = compact_outputs(anchor, inputs)
    return Probe(inputs, outputs, head=head)


def _usable(ids: Tensor, counted: Tensor, groups: Tensor) -> Tensor:
    """The classes, with small ones merged. All become one if they would lose many words apart."""
    small, target = to_merge(Counter(groups.tolist()))
    if small:
        return _usable(ids, counted, groups.where(~torch.isin(groups, torch.tensor(small)), target))
    pooled = torch.zeros_like(groups)
    lost = _is_rare(ids, counted, groups).sum() - _is_rare(ids, counted, pooled).sum()
    return pooled if lost > counted.sum() / 10 else groups


def _is_rare(ids: Tensor, counted: Tensor, groups: Tensor) -> Tensor:
    """Where a token stands that fewer than ten examples of its class have."""
    numbers = (ids - _RARE) * (int(groups.max()) + 1) + groups[:, None]
    kinds, places = numbers[counted].unique(return_inverse=True)
    is_rare = holders(places, counted.nonzero()[:, 0], len(kinds))[places] < MIN_EXAMPLES
    return torch.zeros_like(counted).masked_scatter_(counted, is_rare)


def _without_rare(ids: Tensor, counted: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """The rare tokens become one, which is dropped in turn if it is still rare."""
    ids = ids.masked_fill(_is_rare(ids, counted, groups), _RARE)
    counted = counted & ~_is_rare(ids, counted, groups)
    if not (ids[counted] != _RARE).any():
        raise Unsupported(
            f"ngram keeps only tokens that {MIN_EXAMPLES} different examples have, and there are "
            "none. Use balanced, which stores examples."
        )
    order = (~counted).byte().argsort(dim=1, stable=True)
    return ids.gather(1, order), counted.gather(1, order)


def _common_lengths(groups: Tensor, lengths: Tensor) -> Tensor:
    """Neighbouring lengths are joined, at their mean, until ten examples have each."""
    kinds = []
    for group in groups.unique().tolist():
        left = lengths[groups == group].sort().values
        while len(left):
            count = int((left <= left[:MIN_EXAMPLES].max()).sum())
            count = count if len(left) - count >= MIN_EXAMPLES else len(left)
            kinds.append([group, round(float(left[:count].double().mean())), count])
            left = left[count:]
    return torch.tensor(kinds)
