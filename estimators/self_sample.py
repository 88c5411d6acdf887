"""For a causal language model: both real networks on text that the anchor writes itself.

As a penalty, this is the method of "Forgetting in Language Models: Capacity, Optimization, and
Self-Generated Replay". The state holds just the length of a sequence.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import Unsupported
from fsdbench.estimators.basics.float64 import double
from fsdbench.estimators.basics.options import Count
from fsdbench.estimators.core.catalog import register
from fsdbench.estimators.core.heads import compact_outputs
from fsdbench.estimators.core.interface import Context, State
from fsdbench.estimators.core.sampled import Probe, SampledEstimator
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.inputs.conventions import causal_model
from fsdbench.estimators.networks.checks import differ, thinned
from fsdbench.estimators.networks.handling import forward

_USUAL_LENGTH = 32
_TOKENS_AT_ONCE = 2**13
_CACHE_NAMES = ("cache", "past_key_values")
"""Which of them a model returns and takes depends on the version of transformers."""
_ADVICE = "self-sample needs a causal language model. For an encoder or a classifier, use ngram."

_NextLogits: TypeAlias = Callable[[Tensor], Tensor]
"""From all tokens so far to the logits of the next. Each call has one token more."""


@register("self-sample")
@dataclass(frozen=True)
class SelfSample(SampledEstimator):
    """Both real networks on sequences that the anchor generates. It needs no data."""

    version = 1
    fit_cost = 0
    call_cost = 2
    keeps_examples = False
    inputs_only = True
    needs_data = False

    samples: Count = 128
    reuse: Count = 4
    length: Count | None = None
    """Tokens in a sequence. None: the mean of the data's, or 32 without data."""
    start: NonNegativeInt | None = None
    """The token that generation begins with. None: the model's own, or else 0."""
    skip: NonNegativeInt = 8
    """Tokens that are dropped from the beginning, where sequences are alike. 0 keeps `start`."""

    def stand_in(self, anchor: nn.Module, positions: float | None) -> Tensor:
        tables = [module for module in anchor.modules() if isinstance(module, nn.Embedding)]
        if not tables:
            raise Unsupported("self-sample needs a network with an embedding of tokens.")
        length = self.length or round(positions or _USUAL_LENGTH)
        return torch.arange(1, 1 + 3 * max(length, 2)).view(3, -1) % tables[0].num_embeddings

    def summarize(self, anchor: nn.Module, data: Batches, context: Context) -> State:
        ids = data.sample()
        if causal_model(anchor) is None:
            _require_causal(anchor, ids)
        return {"length": torch.tensor(ids.shape[1])}

    def draw(self, state: State, anchor: nn.Module, context: Context) -> Probe:
        length = int(state["length"])
        step = max(1, _TOKENS_AT_ONCE // (self.skip + length))
        counts = [min(step, self.samples - done) for done in range(0, self.samples, step)]
        inputs = torch.cat([self._generate(anchor, rows, length, context) for rows in counts])
        outputs, head = compact_outputs(anchor, inputs)
        return Probe(inputs, outputs, head=head)

    def _generate(self, anchor: nn.Module, rows: int, length: int, context: Context) -> Tensor:
        """At temperature 1 from all tokens, whatever the model's settings for `generate` say."""
        model, start = causal_model(anchor), self.start
        next_logits = _in_windows(anchor, length) if model is None else _with_cache(model)
        if start is None:
            start = getattr(getattr(model, "config", None), "bos_token_id", None) or 0
        ids = torch.full((rows, 1), start, device=context.device)
        for _ in range(self.skip + length - 1):
            ids = torch.cat([ids, _sample(next_logits(ids), context)], 1)
        return ids[:, self.skip :]


def _with_cache(model: Any) -> _NextLogits:
    """Where the model's positions run out, it starts anew from the later half of its tokens."""
    limit = getattr(model.config, "max_position_embeddings", None) or 10**9
    cache: dict[str, Any] = {}
    held = 0

    def next_logits(ids: Tensor) -> Tensor:
        nonlocal cache, held
        if held == limit or not cache:  # Some architectures return no cache.
            cache, held, new = {}, 0, ids[:, -(limit // 2) :]
        else:
            new = ids[:, -1:]
        outputs = model(input_ids=new, use_cache=True, **cache)
        cache = {name: value for name, value in outputs.items() if name in _CACHE_NAMES}
        held += new.shape[1]
        logits: Tensor = outputs.logits[:, -1]
        return logits

    return next_logits


def _in_windows(anchor: nn.Module, length: int) -> _NextLogits:
    """A plain module always gets `length` tokens, which may be all that it takes."""

    def next_logits(ids: Tensor) -> Tensor:
        recent = ids[:, -length:]
        window = nn.functional.pad(recent, (0, length - recent.shape[1]))
        return forward(anchor, window)[:, recent.shape[1] - 1]

    return next_logits


def _sample(logits: Tensor, context: Context) -> Tensor:
    """(rows, 1). The rows' uniform numbers are stratified, which evens out a draw."""
    edges = double(logits).softmax(-1).cumsum(-1)
    strata = torch.randperm(len(logits), generator=context.generator, device=context.device)
    points = (double(strata) + double(context.uniform(len(logits)))) / len(logits)
    chosen = torch.searchsorted(edges, points[:, None] * edges[:, -1:], right=True)
    return chosen.clamp_max(logits.shape[-1] - 1).to(context.device)


@torch.no_grad()
def _require_causal(anchor: nn.Module, ids: Tensor) -> None:
    outputs = forward(anchor, ids)
    sizes = {
        module.num_embeddings for module in anchor.modules() if isinstance(module, nn.Embedding)
    }
    if outputs.shape[:-1] != ids.shape or outputs.shape[-1] not in sizes:
        raise Unsupported(f"The network does not score every token at every place. {_ADVICE}")
    half = ids.shape[1] // 2
    others = torch.cat([ids[:, :half], (ids[:, half:] + 1) % outputs.shape[-1]], 1)
    before, after = (thinned(z[:, :half]) for z in (outputs, forward(anchor, others)))
    if differ(before, after, share=max(1e-5, torch.finfo(outputs.dtype).eps)):
        raise Unsupported(f"The network's outputs depend on later tokens. {_ADVICE}")
