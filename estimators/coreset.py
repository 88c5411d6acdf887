"""Controls that run both real networks on real examples: all of them, or a few."""

from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import nn

from fsdbench.estimators.basics.options import Count
from fsdbench.estimators.core.heads import compact_outputs
from fsdbench.estimators.core.interface import Cache, Context, State, register
from fsdbench.estimators.core.sampled import Probe, SampledEstimator, choose_rows
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.statistics.examples import augmented, choose_coreset, pack, unpack


@dataclass(frozen=True)
class StoredExamples(SampledEstimator):
    """Base for estimators whose probes are stored examples."""

    keeps_examples = True
    inputs_only = True

    samples: Count | None = None
    """Stored examples per call. None: all of them."""

    def prepare(self, state: State, anchor: nn.Module, context: Context) -> Cache:
        inputs = unpack(state)
        outputs, head = compact_outputs(anchor, inputs)
        return {"all": Probe(inputs, outputs, head=head, weights=state.get("weights"))}

    def draw(self, state: State, anchor: nn.Module, context: Context) -> Probe:
        whole: Probe = context.cache["all"]
        if self.samples is None or self.samples >= len(whole.inputs):
            return whole
        return whole.select(choose_rows(len(whole.inputs), self.samples, context))


@dataclass(frozen=True)
class AugmentedExamples(StoredExamples):
    """Base for those that keep so few that an optimizer could memorize them."""

    later_options: ClassVar[tuple[str, ...]] = ("augment",)

    augment: bool = field(default=False, kw_only=True)
    """For a penalty on photographs: each draw is shifted and flipped."""

    def prepare(self, state: State, anchor: nn.Module, context: Context) -> Cache:
        cache = super().prepare(state, anchor, context)
        if self.augment:  # What is no image is refused now, and not in the first call.
            augmented(anchor, cache["all"].inputs[:1], context)
        return cache

    def draw(self, state: State, anchor: nn.Module, context: Context) -> Probe:
        if not self.augment:
            return super().draw(state, anchor, context)
        whole: Probe = context.cache["all"]
        stored = len(whole.inputs)
        part = whole.select(choose_rows(stored, self.samples or stored, context))
        inputs = augmented(anchor, part.inputs, context)
        outputs, head = compact_outputs(anchor, inputs)
        return Probe(inputs, outputs, head=head, weights=part.weights, normalize=False)


@register("exact")
@dataclass(frozen=True)
class Exact(StoredExamples):
    """The true FSD, from all the data; on minibatches if `samples` is set."""

    version = 1

    reuse: Count = 1

    def summarize(self, anchor: nn.Module, data: Batches, context: Context) -> State:
        return {"inputs": torch.cat([inputs for inputs, _ in data])}


@register("coreset")
@dataclass(frozen=True)
class Coreset(AugmentedExamples):
    """Control: both real networks on stored examples."""

    version = 1

    size: Count = 200

    def summarize(self, anchor: nn.Module, data: Batches, context: Context) -> State:
        return pack(choose_coreset(data, self.size, context))
