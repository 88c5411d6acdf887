"""For a causal language model: both real networks on text that the anchor writes itself.

As a penalty, this is the method of "Context-Free Synthetic Data Mitigates Forgetting" and of
"Forgetting in Language Models: Capacity, Optimization, and Self-Generated Replay".

Given data, the text follows it in two ways. It starts with a prompt of the data's frequent tokens,
drawn independently. And tokens that the anchor writes more often than the data has them get lower
logits, which also keeps it out of loops such as endless empty lines. The state:

    length                        of a sequence
    start                         the first token, unless the model's `config.bos_token_id` is that
    prompt/ids, prompt/counts     the tokens that ten different examples or more have
    damped/ids, damped/logits     what is added to these tokens' logits
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, cast

import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn

from fsdbench.estimators.basics.distinct import MIN_EXAMPLES
from fsdbench.estimators.basics.errors import Unsupported
from fsdbench.estimators.basics.options import Count
from fsdbench.estimators.basics.precision import double, widened
from fsdbench.estimators.basics.progress import track
from fsdbench.estimators.core.heads import compact_outputs
from fsdbench.estimators.core.interface import Context, State, register
from fsdbench.estimators.core.sampled import Probe, SampledEstimator
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.inputs.model_info import is_encoder_decoder, main_input, setting
from fsdbench.estimators.inputs.trials import is_causal, same_outputs
from fsdbench.estimators.networks.running import forward
from fsdbench.estimators.statistics.ngrams import frequent_tokens, narrowest

_USUAL_LENGTH = 32
_TOKENS_AT_ONCE = 2**13
# The damping is found while writing so many rows, twice, of at most so many tokens.
_TRIAL_ROWS, _TRIAL_LENGTH, _DAMPING_RATE = 64, 48, 0.5
_CACHE_NAMES = ("cache", "past_key_values")
"""Which of them a model returns and takes depends on the version of transformers."""

_NextLogits: TypeAlias = Callable[[Tensor], Tensor]
"""From all tokens so far to the logits of the next. Each later call has one token more."""


@register("self-sample")
@dataclass(frozen=True)
class SelfSample(SampledEstimator):
    """Both real networks on sequences that the anchor generates. It needs no data."""

    version = 2
    fit_cost = 0
    call_cost = 2
    keeps_examples = False
    inputs_only = True
    needs_data = False
    later_options = ("prompt",)

    samples: Count = 128
    reuse: Count = 4
    length: Count | None = None
    """Tokens in a sequence. None: the mean of the data's, or 32 without data."""
    start: NonNegativeInt | None = None
    """The token that generation begins with. None: the model's own, or else 0."""
    skip: NonNegativeInt = 8
    """Tokens that are dropped from the beginning, where sequences are alike. 0 keeps `start`."""
    prompt: NonNegativeInt = 12
    """With data: how many of its frequent tokens follow `start`. 0: only its length is used."""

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

    @torch.no_grad()
    def follow_text(
        self, state: State, anchor: nn.Module, texts: Iterable[list[int]], context: Context
    ) -> State:
        ids, counts, total = frequent_tokens(texts)
        if not (self.prompt and len(ids)):
            return state
        ids, counts = ids.to(context.device), counts.to(context.device)
        state = state | {"prompt/ids": narrowest(ids), "prompt/counts": narrowest(counts)}
        # Of any other token, it is only known that few examples have it.
        damping = _Damping(ids, counts / total, 2 * MIN_EXAMPLES / total)
        for _ in track(range(2), "writing"):
            self._generate(state, anchor, _TRIAL_ROWS, damping, context, _TRIAL_LENGTH)
        if not damping.history:  # A sequence is just the prompt's last token.
            return state
        logits = torch.stack(damping.history[len(damping.history) // 2 :]).mean(0)
        damped = (logits < -0.01).nonzero()[:, 0]
        return state | {"damped/ids": narrowest(damped), "damped/logits": logits[damped].half()}

    def draw(self, state: State, anchor: nn.Module, context: Context) -> Probe:
        length, damp = int(state["length"]), partial(_damped, state)
        prompt = self.prompt if "prompt/ids" in state else 0
        step = max(1, _TOKENS_AT_ONCE // (prompt + self.skip + length))
        counts = [min(step, self.samples - done) for done in range(0, self.samples, step)]
        inputs = torch.cat([self._generate(state, anchor, rows, damp, context) for rows in counts])
        outputs, head = compact_outputs(anchor, inputs)
        return Probe(inputs, outputs, head=head)

    def _generate(
        self,
        state: State,
        anchor: nn.Module,
        rows: int,
        damp: Callable[[Tensor], Tensor],
        context: Context,
        at_most: int | None = None,
    ) -> Tensor:
        """At temperature 1 from all tokens, whatever the model's settings for `generate` say."""
        model, start, length = _language_model(anchor), self.start, int(state["length"])
        next_logits = _in_windows(anchor, length) if model is None else _with_cache(model)
        if start is None:
            start = int(state.get("start", _configured_start(model)))
        ids = torch.full((rows, 1), start, device=context.device)
        if "prompt/ids" in state and self.prompt:
            chances = state["prompt/counts"].float().log().expand(rows, -1)
            places = torch.cat([_sample(chances, context) for _ in range(self.prompt)], 1)
            ids = torch.cat([ids, state["prompt/ids"].long()[places]], 1)
        for _ in range(self.skip + min(length, at_most or length) - 1):
            ids = torch.cat([ids, _sample(damp(next_logits(ids)), context)], 1)
        return ids[:, -length:]


def _damped(state: State, logits: Tensor) -> Tensor:
    if "damped/ids" not in state:
        return logits
    added = widened(logits.new_zeros(logits.shape[-1]))
    added[state["damped/ids"].long()] = state["damped/logits"].to(added)
    return logits + added


class _Damping:
    """Lowers the logit of each token that is written too often, and lets it rise again up to 0.

    Tokens that are written too seldom are left alone: forced in, they derail the text.
    """

    def __init__(self, ids: Tensor, frequencies: Tensor, otherwise: float) -> None:
        self._ids, self._frequencies, self._otherwise = ids, frequencies, otherwise
        self._added: Tensor | float = 0.0
        self.history: list[Tensor] = []

    def __call__(self, logits: Tensor) -> Tensor:
        logits = widened(logits) + self._added
        found = logits.softmax(-1).mean(0)
        wanted, known = torch.full_like(found, self._otherwise), self._ids < len(found)
        wanted[self._ids[known]] = self._frequencies[known].to(found)
        lacking = (wanted - found) / (wanted + found)
        self._added = (self._added + _DAMPING_RATE * lacking).clamp_max(0)
        self.history.append(self._added)
        return logits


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
            cache, held = {}, limit // 2
        else:
            held = held + 1 if held else min(ids.shape[1], limit)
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
