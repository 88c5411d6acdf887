"""A pretrained model as the experiments need it: from one tensor to one tensor, and trainable."""

import copy
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.archive import checksum
from fsdbench.estimators.basics.randomness import private_randomness
from fsdbench.estimators.inputs.conventions import is_causal, is_encoder_decoder, pad_id_of
from fsdbench.harness.identity.code import Code
from fsdbench.harness.models.pretrained import load_pretrained, merged
from fsdbench.harness.models.sequences import PADDING, takes_tokens


class Logits(nn.Module):
    """A model of transformers' that returns just its logits."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.is_padded = takes_tokens(network) and not is_causal(network)

    def forward(self, inputs: Tensor) -> Tensor:
        if self.is_padded:
            is_real = inputs != PADDING
            ids = inputs.where(is_real, pad_id_of(self.network))
            outputs = self.network(input_ids=ids, attention_mask=is_real.long())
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

    def __call__(self, data: object = None) -> nn.Module:
        return _plain_copy(self.original)


def pretrained_copy(source: str) -> nn.Module:
    """In float32. The global random state is left as it was, even if this loads the model."""
    with private_randomness(0):
        return _plain_copy(_load(source, False, torch.float32))


def _plain_copy(original: nn.Module) -> nn.Module:
    network = copy.deepcopy(original)
    return Logits(network) if hasattr(network, "main_input_name") else network


@cache
def _load(source: str, trust_remote_code: bool, dtype: torch.dtype) -> nn.Module:
    network: Any = merged(load_pretrained(source, trust_remote_code).to(dtype))
    if is_encoder_decoder(network):
        raise FsdError(f"The experiments cannot train {source}, an encoder-decoder. Use measure.")
    if is_causal(network):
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
