"""The user's anchor, their other models in turn, and their data: for `drift` and `measure`."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fsdbench.datasets.readers.reading import listed
from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.randomness import private_randomness
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.inputs.inspection import InputOptions, Inspection, inspect
from fsdbench.estimators.inputs.model_info import is_sentence_encoder, main_input
from fsdbench.estimators.inputs.trials import Trial
from fsdbench.estimators.networks.checks import require_deterministic
from fsdbench.estimators.networks.modes import evaluating
from fsdbench.estimators.networks.running import placement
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

SAVED = "saved"
DTYPES = ("float32", "bfloat16", "float16", "float64", SAVED)


@dataclass(frozen=True)
class Comparison:
    """The flags that `drift` and `measure` share."""

    anchor: str
    others: Sequence[str]
    data: DataFile
    options: dict[str, Any]
    """For `fit` and `drift`. None is left to them."""
    factory: ModelFactory | None = None
    """None: the anchor and the others are pretrained models."""
    dtype: str | None = None
    device: str = "cpu"
    key: str | None = None
    unpickle: bool = False
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        if self.dtype not in (None, *DTYPES):
            raise FsdError.unknown("dtype", str(self.dtype), DTYPES)
        if self.factory is None and (self.key is not None or self.unpickle):
            raise FsdError("--key and --unpickle are for plain checkpoints, which need --model.")

    def load(self, note: Callable[[str], None], merge: bool = False) -> "Loaded":
        """Bad input raises here. `merge`: adapters are added into the weights where that holds."""
        models = Checkpoints(self, note) if self.factory else PretrainedModels(self, note)
        data = models.read(self.data)
        for remark in data.notes:
            note(remark)
        options = self.options | data.keys
        keys: dict[str, Any] = {name: options.get(name) for name in ("input_key", "label_key")}
        batches = Batches(data.data, *placement(models.anchor), **keys)
        with private_randomness(0, placement(models.anchor)[1]):
            layout = inspect(models.anchor, batches, InputOptions(**options), ranks_classes=True)
            models.verify(layout, merge)
        options |= {"distance": layout.distance.name, "per": layout.per}
        return Loaded(models, data, options, math.prod(layout.output_shape))


@dataclass(frozen=True)
class Loaded:
    models: "Checkpoints | PretrainedModels"
    data: LoadedData
    options: dict[str, Any]
    """For `fit` and `drift`, with the distance and `per` filled in."""
    outputs: int
    """Of a short example."""


def precision_of(*networks: nn.Module) -> str:
    names = (str(placement(network)[0]).removeprefix("torch.") for network in networks)
    return " and ".join(dict.fromkeys(names))


class Checkpoints:
    """Every checkpoint is checked at the start, and read again when needed: two are in memory."""

    def __init__(self, asked: Comparison, note: Callable[[str], None]) -> None:
        self._asked = asked
        self._stamps: dict[str, tuple[int, int]] = {}
        self._held: str | None = None
        # With different seeds, so that anything random that the checkpoints lack shows.
        self.anchor, self._other = (_build(asked, seed) for seed in (0, 1))
        remarks: dict[str, list[str]] = defaultdict(list)
        for name, network in [
            (asked.anchor, self.anchor),
            *((n, self._other) for n in asked.others),
        ]:
            for remark in self._load(network, name):
                remarks[remark] += [] if name in remarks[remark] else [name]
        dtype = torch.promote_types(placement(self.anchor)[0], placement(self._other)[0])
        for network in (self.anchor, self._other):
            if placement(network)[0] != dtype:
                network.to(dtype)
            network.to(asked.device)
        everything = {asked.anchor, *asked.others}
        for remark, names in remarks.items():
            note(f"{'All checkpoints' if set(names) == everything else listed(names, 4)}: {remark}")

    def read(self, file: DataFile) -> LoadedData:
        return file.load(self.anchor, [], None)

    def verify(self, layout: Inspection, merge: bool) -> None:
        """A second build with the anchor's weights must give the anchor's outputs."""
        views = [
            layout.selection.view(n, True) for n in (self.anchor, self.other(self._asked.anchor))
        ]
        with evaluating(self.anchor, placement(self.anchor)[1]):
            require_deterministic(views[0], layout.first.rows, "model", views[1])

    def other(self, name: str) -> nn.Module:
        """The second network with these weights, until the next call."""
        if name != self._held:
            self._held = None
            self._load(self._other, name)
            self._held = name
        return self._other

    def forget(self) -> None:
        """Have the next call read its file again: a plugin may have written to the weights."""
        self._held = None

    def _load(self, network: nn.Module, name: str) -> list[str]:
        asked = self._asked
        widen = asked.dtype in (None, SAVED)
        notes = load_checkpoint(network, name, key=asked.key, unpickle=asked.unpickle, widen=widen)
        status = split_key(name)[0].stat()
        stamp = (status.st_mtime_ns, status.st_size)
        if self._stamps.setdefault(name, stamp) != stamp:
            raise FsdError(f"{name} changed during the measurement. Measure a copy of it.")
        _require_finite(network, name)
        return notes


class PretrainedModels:
    """The same for models that bring their own code, and so need not have one architecture."""

    def __init__(self, asked: Comparison, note: Callable[[str], None]) -> None:
        self._asked, self._note = asked, note
        self._held: dict[str, nn.Module] = {}
        self._contents: dict[str, list[float]] = {}
        self._merged: set[str] = set()
        self._vocabulary: int | None = None
        self.anchor = self._load(asked.anchor)

    def other(self, name: str) -> nn.Module:
        if name not in self._held:
            self._held.clear()
            self._held[name] = self._load(name)
        return self._held[name]

    def forget(self) -> None:
        self._held.clear()

    def read(self, file: DataFile) -> LoadedData:
        asked, anchor = self._asked, self.anchor
        if is_sentence_encoder(anchor):
            data = file.load(anchor, [], None)
            require_own_embeddings(asked.anchor, anchor, data)
        elif takes_text(anchor):
            tokenizers = load_tokenizers([asked.anchor, *asked.others], asked.trust_remote_code)
            self._match_vocabularies(tokenizers)
            data = file.load(anchor, tokenizers, None)
        else:
            own = image_preparation(asked.anchor, anchor)
            data = file.load(anchor, [], own)
            others = (image_preparation(name, self.other(name)) for name in asked.others)
            is_prepared = isinstance(data.data, dict) or file.reading.mean or file.reading.std
            if own is not None and not is_prepared:
                require_same_values([own, *filter(None, others)])
        for name in asked.others:
            if is_sentence_encoder(other := self.other(name)) != is_sentence_encoder(anchor):
                raise FsdError(
                    f"Just one of {asked.anchor} and {name} is a sentence encoder, with a "
                    "modules.json. Save both with sentence-transformers."
                )
            if is_sentence_encoder(other):
                require_own_embeddings(name, other, data)
        return data

    @torch.no_grad()
    def verify(self, layout: Inspection, merge: bool) -> None:
        """Estimators that read weights need them under one set of names, so adapters are merged."""

        def outputs(network: nn.Module) -> Tensor:
            return Trial(network, layout.selection)(layout.first[:1])

        for name in dict.fromkeys([self._asked.anchor, *self._asked.others]) if merge else ():
            is_anchor = name == self._asked.anchor
            if has_adapter(network := self.anchor if is_anchor else self.other(name)):
                before, whole = outputs(network), merged(network)
                if whole is not network and survives_merging(before, outputs(whole)):
                    self._merged.add(name)
                else:
                    self._note(
                        f"{name}: Its adapter cannot be merged unchanged, and is kept apart."
                    )
                self.forget()
                self.anchor = self._load(name) if is_anchor else self.anchor

    def _match_vocabularies(self, tokenizers: Sequence[Any]) -> None:
        """Tables that are padded to different sizes are cut to the tokens that there are."""
        sizes = {
            _vocabulary(self.anchor),
            *(_vocabulary(self.other(n)) for n in self._asked.others),
        }
        if len(sizes) == 1 or 0 in sizes or not tokenizers or self._asked.options["layer"]:
            return
        tokens = max(max(tokenizer.get_vocab().values()) + 1 for tokenizer in tokenizers)
        if tokens > min(sizes):
            raise FsdError(
                f"One model scores {min(sizes):,} tokens, and a tokenizer has {tokens:,}. "
                "Give both the added tokens, with resize_token_embeddings, or compare a --layer."
            )
        self._vocabulary = tokens
        self._note(f"The models pad their vocabularies differently, so {tokens:,} tokens count.")
        for name, network in [(self._asked.anchor, self.anchor), *self._held.items()]:
            self._cut(name, network)

    def _cut(self, name: str, network: Any) -> None:
        with loading(name):
            network.resize_token_embeddings(self._vocabulary)

    def _load(self, name: str) -> nn.Module:
        asked = self._asked
        dtype = None if asked.dtype == SAVED else getattr(torch, asked.dtype or "float32")
        network: Any = load_pretrained(name, dtype, asked.trust_remote_code)
        _require_finite(network, name)
        # Sums show a checkpoint that training has rewritten, in a fraction of a hash's time.
        content = [
            float(weight.detach().sum(dtype=torch.float64)) for weight in network.parameters()
        ]
        if self._contents.setdefault(name, content) != content:
            raise FsdError(f"{name} changed during the measurement. Measure a copy of it.")
        if self._vocabulary is not None:
            self._cut(name, network)
        if is_sentence_encoder(network) and asked.data.max_length is not None:
            network.max_seq_length = asked.data.max_length
        return (merged(network) if name in self._merged else network).to(asked.device)


def _vocabulary(network: Any) -> int:
    """The tokens that it scores. 0 for a model that scores none."""
    head = network.get_output_embeddings() if main_input(network) else None
    return 0 if head is None else len(head.weight)


def _require_finite(network: nn.Module, name: str) -> None:
    for key, parameter in network.named_parameters():
        if not parameter.detach().sum().isfinite() and not parameter.isfinite().all():
            raise FsdError(f"{name} holds NaN or infinity in {key!r}. Did training diverge?")


def _build(asked: Comparison, seed: int) -> nn.Module:
    """In float32 at least, unless a precision is asked for."""
    assert asked.factory is not None
    with private_randomness(seed):
        network = asked.factory.build()
    # Not `eval()`, which some layers override to merge weights that are not loaded yet.
    for module in network.modules():
        module.training = False
    if asked.dtype not in (None, SAVED):
        return network.to(getattr(torch, str(asked.dtype)))
    is_narrow = asked.dtype is None and placement(network)[0].itemsize < 4
    return network.float() if is_narrow else network
