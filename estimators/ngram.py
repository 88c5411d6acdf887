"""BGLN's idea for text: keep a few statistics of the inputs, and draw stand-ins from them.

Beside the counts, which `statistics.ngrams` describes, the state has:

    ids        (v,)        the id of each token number
    lengths    (h, 3)      a class, a length, and how many examples have both
    closing    (0 or 1,)   an id that ends every example, as BERT's [SEP] does
    pattern                for the inputs beside the ids; see `TokenRows.pattern`
"""

from dataclasses import dataclass

import torch
from torch import nn

from fsdbench.estimators.basics.errors import Unsupported
from fsdbench.estimators.basics.options import Count
from fsdbench.estimators.core.catalog import register
from fsdbench.estimators.core.heads import compact_outputs
from fsdbench.estimators.core.interface import Context, State, under
from fsdbench.estimators.core.sampled import Probe, SampledEstimator
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.inputs.tokens import TokenRows
from fsdbench.estimators.statistics.ngrams import count_ngrams, draw_ngrams, narrowest
from fsdbench.estimators.statistics.strata import Classes, stratified


@register("ngram")
@dataclass(frozen=True)
class Ngram(SampledEstimator):
    """Both real networks on sequences drawn from the data's n-gram counts."""

    version = 1
    fit_cost = 0.1
    keeps_examples = False
    inputs_only = True

    samples: Count = 128
    reuse: Count = 4
    budget: Count = 2**18
    """Extra bytes, beyond the anchor's. The rarest n-grams are left out to meet it."""
    order: Count = 4
    """The most tokens in an n-gram."""
    min_count: Count = 2
    """How often an n-gram of two or more tokens must occur to be kept."""

    def summarize(self, anchor: nn.Module, data: Batches, context: Context) -> State:
        layout = TokenRows.of(anchor)
        pattern, classes = (
            layout.pattern(rows for rows, _ in data),
            Classes.of(data, context.device),
        )
        read = [(*layout.read(rows), classes.index(rows, labels)) for rows, labels in data]
        ids, counted, groups = (torch.cat(column).cpu() for column in zip(*read, strict=True))
        lengths = counted.sum(1)
        last = torch.arange(ids.shape[1]) == lengths[:, None] - 1
        closing = ids[last].unique()
        if len(closing) == 1 and lengths.min() > 1:
            counted = counted & ~last
        else:
            closing = closing[:0]
        if len(ids.where(counted, 0).unique(dim=0)) < 3:
            raise Unsupported(
                "ngram needs three different examples or more: the counts of fewer would give "
                "them away. Use exact."
            )
        known = ids[counted].unique()
        kinds, counts = torch.stack([groups, lengths], 1).unique(dim=0, return_counts=True)
        state = {
            "ids": known,
            "lengths": torch.cat([kinds, counts[:, None]], 1),
            "closing": closing,
            "pattern": pattern,
        }
        state = {name: narrowest(tensor) for name, tensor in state.items()}
        room = self.budget - sum(tensor.nbytes for tensor in state.values())
        tokens = torch.searchsorted(known[:-1], ids)
        tables = count_ngrams(tokens, counted, groups, self.order, self.min_count, room)
        if (excess := sum(tensor.nbytes for tensor in tables.values()) - room) > 0:
            raise Unsupported(
                f"ngram needs a budget of {self.budget + excess:,} bytes to count single tokens."
            )
        return state | {f"counts/{name}": tensor for name, tensor in tables.items()}

    def draw(self, state: State, anchor: nn.Module, context: Context) -> Probe:
        kinds, pattern = state["lengths"].long(), state["pattern"]
        groups, lengths, _ = kinds[stratified(kinds[:, 2], self.samples, context)].T
        tokens = draw_ngrams(under("counts/", state), groups, pattern.shape[-1], context)
        ids, places = state["ids"].long()[tokens], torch.arange(pattern.shape[-1]).to(tokens)
        if len(state["closing"]):
            ids = ids.where(places != lengths[:, None] - 1, state["closing"].long())
        inputs = TokenRows.of(anchor).write(ids, places < lengths[:, None], pattern)
        outputs, head = compact_outputs(anchor, inputs)
        return Probe(inputs, outputs, head=head)
