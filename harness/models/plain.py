"""A pretrained model as the experiments need it: from one tensor to one tensor, and trainable."""

import copy
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.archive import checksum
from fsdbench.estimators.basics.randomness import private_randomness
from fsdbench.estimators.inputs.model_info import (
    is_sentence_encoder,
    main_input,
    pad_id_of,
    writes_targets,
)
from fsdbench.harness.identity.code import Code
from fsdbench.harness.models.data_files import try_on
from fsdbench.harness.models.pretrained import base_of, load_pretrained, merged, survives_merging

PADDING = -1
"""Marks a classifier's padding, where an input is one tensor with no mask beside it."""
SECOND_TEXT = 2**24
"""Is added to the ids of a pair's second text, for the same reason."""


class Logits(nn.Module):
    """A model of transformers' that returns just its logits."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.is_padded = (
            main_input(network) == "input_ids" and not cast(Any, network).can_generate()
        )
        self.has_types = getattr(network.config, "type_vocab_size", 0) > 1

    def forward(self, inputs: Tensor) -> Tensor:
        if self.is_padded:
            is_real = inputs != PADDING
            ids, types = inputs.where(is_real, pad_id_of(self.network)), {}
            if self.has_types:
                types["token_type_ids"] = ids // SECOND_TEXT
            outputs = self.network(ids % SECOND_TEXT, attention_mask=is_real.long(), **types)
        else:
            outputs = self.network(inputs)
        logits: Tensor = outputs.logits
        return logits


@dataclass(frozen=True)
class PretrainedFactory:
    """Makes copies of one model. A worker loads it for itself."""

    source: str = field(compare=False)
    trust_remote_code: bool = field(compare=False)
    dtype: torch.dtype
    code: Code
    """A hash of the weights and of the configuration."""

    @classmethod
    def of(cls, source: str, trust_remote_code: bool, dtype: torch.dtype) -> Self:
        source = str(Path(source).resolve()) if Path(source).exists() else source
        content = _content(_load(source, trust_remote_code, dtype))
        return cls(source, trust_remote_code, dtype, Code(content, content, content))

    @property
    def name(self) -> str:
        return Path(self.source).name

    @property
    def original(self) -> nn.Module:
        """As its library has it. Do not change it."""
        return _checked(self)

    def require_merged_alike(self, inputs: Tensor) -> None:
        """The experiments train the model with its adapter merged, which must not change it."""
        if base_of(self.source) is None:
            return
        apart = load_pretrained(self.source, self.dtype, self.trust_remote_code)
        if not survives_merging(*(try_on(_plain(n), inputs) for n in (apart, self.original))):
            raise FsdError(
                f"Merging the adapter {self.name} would change its outputs, as when it is on a "
                "layer that shares its weights. measure and drift take it."
            )

    def __call__(self, data: object = None) -> nn.Module:
        return _plain(copy.deepcopy(self.original))


def pretrained_copy(source: str) -> nn.Module:
    """In float32. The global random state is left as it was, even if this loads the model."""
    with private_randomness(0):
        return _plain(copy.deepcopy(_load(source, False, torch.float32)))


def _plain(network: nn.Module) -> nn.Module:
    return network if main_input(network) is None else Logits(network)


@cache
def _load(source: str, trust_remote_code: bool, dtype: torch.dtype) -> nn.Module:
    network: Any = merged(load_pretrained(source, dtype, trust_remote_code))
    kinds = {
        "an encoder-decoder": writes_targets(network),
        "a sentence encoder": is_sentence_encoder(network),
        "whose adapter cannot be merged": hasattr(network, "active_peft_config"),
    }
    if kind := next(filter(kinds.get, kinds), None):
        raise FsdError(f"The experiments cannot train {source}, {kind}. Use measure.")
    if main_input(network) and network.can_generate():
        network.config.use_cache = False
    loaded: nn.Module = network
    return loaded


@cache
def _checked(factory: PretrainedFactory) -> nn.Module:
    network = _load(factory.source, factory.trust_remote_code, factory.dtype)
    if _content(network) != factory.code.key:
        raise FsdError(f"{factory.source} changed during the run. Run it again.")
    return network


def _content(network: Any) -> str:
    settings = network.config.to_diff_dict() if hasattr(network, "main_input_name") else {}
    settings.pop("transformers_version", None)
    return checksum(network.state_dict(), f"{type(network).__name__} {sorted(settings.items())}")
