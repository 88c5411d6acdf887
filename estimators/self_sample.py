"""For a causal language model: both real networks on text that the anchor writes itself.

As a penalty, this is the method of "Forgetting in Language Models: Capacity, Optimization, and
Self-Generated Replay". The state holds the length of a sequence, and the start token unless the
model's `config.bos_token_id` is that.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, cast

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
from fsdbench.estimators.inputs.model_info import is_encoder_decoder, main_input, setting
from fsdbench.estimators.inputs.trials import is_causal, same_outputs
from fsdbench.estimators.networks.handling import forward

_USUAL_LENGTH = 32
_TOKENS_AT_ONCE = 2**13
_CACHE_NAMES = ("cache", "past_key_values")
"""Which of them a model returns and takes depends on the version of transformers."""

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
        model = _language_model(anchor)
        logits = partial(forward, anchor) if model is None else partial(_logits, model)
        with torch.no_grad():
            sizes = {m.num_embeddings for m in anchor.modules() if isinstance(m, nn.Embedding)}
            scores_tokens = model is not None or logits(ids).shape[-1] in sizes
            if not scores_tokens or not is_causal(logits, ids):
                raise Unsupported(
                    "self-sample needs a causal language model, which scores every token at every "
                    "place from the earlier ones. For an encoder or a classifier, use ngram."
                )
        state = {"length": torch.tensor(ids.shape[1])}
        start = 0 if model is None else setting(model, "bos_token_id") or 0
        return (
            state if start == _configured_start(model) else state | {"start": torch.tensor(start)}
        )

    def draw(self, state: State, anchor: nn.Module, context: Context) -> Probe:
        length = int(state["length"])
        step = max(1, _TOKENS_AT_ONCE // (self.skip + length))
        counts = [min(step, self.samples - done) for done in range(0, self.samples, step)]
        inputs = torch.cat([self._generate(state, anchor, rows, context) for rows in counts])
        outputs, head = compact_outputs(anchor, inputs)
        return Probe(inputs, outputs, head=head)

    def _generate(self, state: State, anchor: nn.Module, rows: int, context: Context) -> Tensor:
        """At temperature 1 from all tokens, whatever the model's settings for `generate` say."""
        model, start, length = _language_model(anchor), self.start, int(state["length"])
        next_logits = _in_windows(anchor, length) if model is None else _with_cache(model)
        if start is None:
            start = int(state.get("start", _configured_start(model)))
        ids = torch.full((rows, 1), start, device=context.device)
        for _ in range(self.skip + length - 1):
            ids = torch.cat([ids, _sample(next_logits(ids), context)], 1)
        return ids[:, self.skip :]


def _language_model(anchor: nn.Module) -> Any:
    """The outermost module that transformers can generate with, which may be an adapter's."""
    for module in anchor.modules():
        if main_input(module) is not None and cast(Any, module).can_generate():
            return None if is_encoder_decoder(module) else module
    return None


def _configured_start(model: Any) -> int:
    return getattr(getattr(model, "config", None), "bos_token_id", None) or 0


def _logits(model: Any, ids: Tensor) -> Tensor:
    """Without the places of a soft prompt."""
    logits: Tensor = model(input_ids=ids).logits[:, -ids.shape[1] :]
    return logits


def _with_cache(model: Any) -> _NextLogits:
    """Where the model's positions run out, it starts anew from the later half of its tokens.

    The cache is dropped unless its first use gives a plain pass's logits: an adapter may put its
    prefix before every step.
    """
    limit = setting(model, "max_position_embeddings") or 10**9
    cache: dict[str, Any] = {}
    held, is_right = 0, None

    def next_logits(ids: Tensor) -> Tensor:
        nonlocal cache, held, is_right
        if held >= limit:
            cache, held = {}, limit // 2 - 1
        held += 1
        if is_right is False:
            return _logits(model, ids[:, -held:])[:, -1]
        is_first_use = bool(cache) and is_right is None
        # Some architectures return no cache.
        outputs = model(input_ids=ids[:, -1 if cache else -held :], use_cache=True, **cache)
        cache = {name: value for name, value in outputs.items() if name in _CACHE_NAMES}
        logits: Tensor = outputs.logits[:, -1]
        if is_first_use:
            plain = _logits(model, ids[:, -held:])[:, -1]
            is_right = same_outputs(plain, logits)
            return logits if is_right else plain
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
