"""Loading the user's networks and checking them, for all commands alike."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from fsdbench.datasets.readers.interface import listed
from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.randomness import private_randomness
from fsdbench.estimators.inputs.inspection import Inspection
from fsdbench.estimators.inputs.model_info import is_sentence_encoder, main_input
from fsdbench.estimators.inputs.trials import Trial
from fsdbench.estimators.networks.checks import require_deterministic
from fsdbench.estimators.networks.running import evaluating, placement
from fsdbench.harness.models.checkpoints import load_checkpoint, split_key
from fsdbench.harness.models.data_files import (
    DataFile,
    LoadedData,
    require_own_embeddings,
    takes_text,
)
from fsdbench.harness.models.factories import ModelFactory
from fsdbench.harness.models.images import image_preparation, require_same_values
from fsdbench.harness.models.pretrained import (
    has_adapter,
    load_pretrained,
    load_tokenizers,
    loading,
    merged,
    survives_merging,
)
from fsdbench.harness.options import SAVED, ComparisonOptions, ModelOptions


def precision_for(network: nn.Module, asked: str | None) -> torch.dtype | None:
    """Float32 at least, unless a precision is asked for. None: the network keeps its own."""
    if asked is None:
        return torch.float32 if placement(network)[0].itemsize < 4 else None
    return None if asked == SAVED else getattr(torch, asked)


def load_weights(
    network: nn.Module, name: str, options: ModelOptions, widen: bool = False
) -> list[str]:
    """`load_checkpoint` as the options say. The weights must be finite."""
    notes = load_checkpoint(network, name, key=options.key, unpickle=options.unpickle, widen=widen)
    _require_finite(network, name)
    return notes


def load_checked(name: str, dtype: torch.dtype | None, options: ModelOptions) -> Any:
    """`load_pretrained` as the options say. The weights must be finite."""
    network = load_pretrained(name, dtype, options.trust_remote_code)
    _require_finite(network, name)
    return network.to(options.device)


class ComparedModels(ABC):
    """An anchor, and the models that are compared with it. Just one of those is in memory."""

    anchor: nn.Module

    def __init__(
        self, options: ComparisonOptions, others: Sequence[str], note: Callable[[str], None]
    ) -> None:
        self._options, self._others, self._note = options, others, note
        self._held: dict[str, nn.Module] = {}
        self._stamps: dict[str, object] = {}

    def other(self, name: str) -> nn.Module:
        """That model, until the next call."""
        if name not in self._held:
            self.forget()
            self._held[name] = self._load(name)
        return self._held[name]

    def forget(self) -> None:
        """Have the next call read its file again: a plugin may have written to the weights."""
        self._held.clear()

    @abstractmethod
    def read(self, file: DataFile) -> LoadedData:
        """The data, as the anchor takes it."""

    @abstractmethod
    def verify(self, file: DataFile, data: LoadedData, layout: Inspection, merge: bool) -> bool:
        """Tries the models on the data. Returns whether the anchor had to be changed.

        `merge`: adapters are added into the weights where that keeps the outputs. Estimators that
        read weights need them under one set of names.
        """

    @abstractmethod
    def _load(self, name: str) -> nn.Module: ...

    def _require_unchanged(self, name: str, stamp: object) -> None:
        if self._stamps.setdefault(name, stamp) != stamp:
            raise FsdError(f"{name} changed during the measurement. Measure a copy of it.")


class CheckpointModels(ComparedModels):
    """Two builds from the user's code. Every checkpoint is checked at the start."""

    def __init__(
        self,
        factory: ModelFactory,
        options: ComparisonOptions,
        others: Sequence[str],
        note: Callable[[str], None],
    ) -> None:
        super().__init__(options, others, note)
        # With different seeds, so that anything random that the checkpoints lack shows.
        self.anchor, self._second = (_build(factory, seed, options.dtype) for seed in (0, 1))
        remarks: dict[str, list[str]] = defaultdict(list)
        for name, network in [(options.anchor, self.anchor), *((n, self._second) for n in others)]:
            for remark in self._fill(network, name):
                if name not in remarks[remark]:
                    remarks[remark].append(name)
        dtype = torch.promote_types(placement(self.anchor)[0], placement(self._second)[0])
        for network in (self.anchor, self._second):
            if placement(network)[0] != dtype:
                network.to(dtype)
            network.to(options.device)
        everything = {options.anchor, *others}
        for remark, names in remarks.items():
            note(f"{'All checkpoints' if set(names) == everything else listed(names, 4)}: {remark}")

    def read(self, file: DataFile) -> LoadedData:
        return file.load(self.anchor, [], None)

    def verify(self, file: DataFile, data: LoadedData, layout: Inspection, merge: bool) -> bool:
        """The second build with the anchor's weights must give the anchor's outputs."""
        builds = self.anchor, self.other(self._options.anchor)
        first, second = (layout.selection.view(network, True) for network in builds)
        with evaluating(self.anchor, placement(self.anchor)[1]):
            require_deterministic(first, layout.first.rows, "model", second)
        return False

    def _load(self, name: str) -> nn.Module:
        self._fill(self._second, name)
        return self._second

    def _fill(self, network: nn.Module, name: str) -> list[str]:
        notes = load_weights(network, name, self._options, self._options.dtype in (None, SAVED))
        status = split_key(name)[0].stat()
        self._require_unchanged(name, (status.st_mtime_ns, status.st_size))
        return notes


class PretrainedModels(ComparedModels):
    """Models that bring their own code, and so need not have one architecture."""

    def __init__(
        self, options: ComparisonOptions, others: Sequence[str], note: Callable[[str], None]
    ) -> None:
        super().__init__(options, others, note)
        self._merged: set[str] = set()
        self._vocabulary: int | None = None
        self.anchor = anchor = self._load(options.anchor)
        self._tokenizers, self._images = list[Any](), None
        if not takes_text(anchor):
            self._images = image_preparation(options.anchor, anchor)
        elif not is_sentence_encoder(anchor):
            self._tokenizers = load_tokenizers([options.anchor, *others], options.trust_remote_code)

    def read(self, file: DataFile) -> LoadedData:
        return file.load(self.anchor, self._tokenizers, self._images)

    @torch.no_grad()
    def verify(self, file: DataFile, data: LoadedData, layout: Inspection, merge: bool) -> bool:
        """Each model is loaded once for all its checks."""
        options, vocabularies, images = self._options, {_vocabulary(self.anchor)}, []
        if is_sentence_encoder(self.anchor):
            require_own_embeddings(options.anchor, self.anchor, data)
        for name in self._others:
            network = self.other(name)
            if is_sentence_encoder(network) != is_sentence_encoder(self.anchor):
                raise FsdError(
                    f"Just one of {options.anchor} and {name} is a sentence encoder, with a "
                    "modules.json. Save both with sentence-transformers."
                )
            if is_sentence_encoder(network):
                require_own_embeddings(name, network, data)
            if self._tokenizers:
                vocabularies.add(_vocabulary(network))
            if self._images is not None:
                images.append(image_preparation(name, network))
            if merge and has_adapter(network):
                self._held[name] = self._merge(name, network, layout)
            del network  # Before the next is loaded.
        is_prepared = isinstance(data.data, dict) or file.reading.mean or file.reading.std
        if self._images is not None and not is_prepared:
            require_same_values([self._images, *filter(None, images)])
        if is_changed := merge and has_adapter(self.anchor):
            self.anchor = self._merge(options.anchor, self.anchor, layout)
        if len(vocabularies) > 1 and 0 not in vocabularies and not options.layer:
            self._match_vocabularies(min(vocabularies))
        return is_changed or self._vocabulary is not None

    def _merge(self, name: str, network: nn.Module, layout: Inspection) -> nn.Module:
        """The model with its adapter merged, if that keeps its outputs. `network` is used up."""
        before = Trial(network, layout.selection)(layout.first[:1])
        whole = merged(network)
        after = Trial(whole, layout.selection)
        if whole is not network and survives_merging(before, after(layout.first[:1])):
            self._merged.add(name)
            return whole
        self._note(f"{name}: Its adapter cannot be merged unchanged, and is kept apart.")
        return self._load(name)

    def _match_vocabularies(self, smallest: int) -> None:
        """Tables that are padded to different sizes are cut to the tokens that there are."""
        tokens = max(max(tokenizer.get_vocab().values()) + 1 for tokenizer in self._tokenizers)
        if tokens > smallest:
            raise FsdError(
                f"One model scores {smallest:,} tokens, and a tokenizer has {tokens:,}. "
                "Give both the added tokens, with resize_token_embeddings, or compare a --layer."
            )
        self._vocabulary = tokens
        self._note(f"The models pad their vocabularies differently, so {tokens:,} tokens count.")
        for name, network in [(self._options.anchor, self.anchor), *self._held.items()]:
            self._cut(name, network)

    def _cut(self, name: str, network: Any) -> None:
        with loading(name):
            network.resize_token_embeddings(self._vocabulary)

    def _load(self, name: str) -> nn.Module:
        options = self._options
        dtype = None if options.dtype == SAVED else getattr(torch, options.dtype or "float32")
        network = load_checked(name, dtype, options)
        # Sums show a checkpoint that training has rewritten, in a fraction of a hash's time.
        sums = [float(weight.detach().sum(dtype=torch.float64)) for weight in network.parameters()]
        self._require_unchanged(name, sums)
        if is_sentence_encoder(network) and options.max_length is not None:
            network.max_seq_length = options.max_length
        loaded: nn.Module = merged(network) if name in self._merged else network
        if self._vocabulary is not None:
            self._cut(name, loaded)
        return loaded


def _vocabulary(network: Any) -> int:
    """The tokens that it scores. 0 for a model that scores none."""
    head = network.get_output_embeddings() if main_input(network) else None
    return 0 if head is None else len(head.weight)


def _require_finite(network: nn.Module, name: str) -> None:
    for key, parameter in network.named_parameters():
        if not parameter.detach().sum().isfinite() and not parameter.isfinite().all():
            raise FsdError(f"{name} holds NaN or infinity in {key!r}. Did training diverge?")


def _build(factory: ModelFactory, seed: int, precision: str | None) -> nn.Module:
    with private_randomness(seed):
        network = factory.build()
    # Not `eval()`, which some layers override to merge weights that are not loaded yet.
    for module in network.modules():
        module.training = False
    dtype = precision_for(network, precision)
    return network if dtype is None else network.to(dtype)
