"""The models to merge: loading them, checking that they fit, and saving one like them."""

from collections.abc import Callable
from itertools import combinations, zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.errors import describe, is_interruption
from fsdbench.estimators.basics.extras import library
from fsdbench.estimators.core.drift_by_layer import config_difference
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.inputs.inspection import InputOptions, Inspection, inspect
from fsdbench.estimators.inputs.model_info import class_names, is_sentence_encoder, main_input
from fsdbench.estimators.inputs.trials import Trial, same_outputs
from fsdbench.estimators.networks.checks import tensor_difference
from fsdbench.estimators.networks.running import call_with, evaluating, placement, tensors_of
from fsdbench.harness.models.data_files import (
    DataFile,
    LoadedData,
    require_own_embeddings,
    text_model_kind,
)
from fsdbench.harness.models.images import image_preparation, require_same_values
from fsdbench.harness.models.loading import load_checked
from fsdbench.harness.models.pretrained import (
    base_of,
    load_tokenizers,
    loading,
    merged,
    merged_encoder,
    processor_source,
    survives_merging,
)
from fsdbench.harness.options import MergeOptions

# The weights of networks that began from other random numbers have a correlation of about 0.
_LEAST_CORRELATION = 0.05


class Parent:
    """One model, with what it brings besides its weights. Bad input raises here and in `read`."""

    def __init__(self, name: str, options: MergeOptions) -> None:
        self.name, self._options, trusted = name, options, options.trust_remote_code
        self.network = load_checked(name, torch.float32, options)
        self.images, self.processor = image_preparation(name, self.network), None
        self.is_encoder = is_sentence_encoder(self.network)
        self.tokenizer = self.network.tokenizer if self.is_encoder else None
        self._own_length = self.network.max_seq_length if self.is_encoder else None
        with loading(name):
            self.base = base_of(name)
            if main_input(self.network):
                self.tokenizer = next(iter(load_tokenizers([name], trusted)), None)
                if self.images is not None and self.tokenizer is None:
                    self.processor = self.images.processor
                elif source := processor_source(name):
                    load = library("transformers").AutoProcessor.from_pretrained
                    self.processor = load(source[0], revision=source[1], trust_remote_code=trusted)
        self.tokens: dict[str, int] = {} if self.tokenizer is None else self.tokenizer.get_vocab()
        listed = getattr(self.network, "pretrained_cfg", {}).get("label_names")
        self.labels = class_names(self.network) or (listed and tuple(listed)) or ()
        self.data: LoadedData | None = None
        self.keys: dict[str, Any] = {"output_key": options.output_key}
        """The keywords for `fit` and `drift`."""
        self.layout: Inspection

    @property
    def has_template(self) -> bool:
        return bool(getattr(self.tokenizer, "chat_template", None))

    @torch.no_grad()
    def read(self, path: Path | None, first: "Parent") -> None:
        """Its data, as the merged model will take it. Its adapter then goes into the weights."""
        network, options = self.network, self._options
        if path is not None:
            if self.is_encoder and options.max_length is not None:
                network.max_seq_length = options.max_length
            tokenizers = [] if first.tokenizer is None else [first.tokenizer]
            self.data = DataFile.of(path, options).load(network, tokenizers, first.images)
            self.keys |= self.data.keys
        elif main_input(network) != "input_ids" or text_model_kind(network) != "causal":
            raise FsdError(
                f"{self.name} is no causal language model, so it cannot write its own data. Give "
                "--data FILE once for each model, in their order."
            )
        data = torch.arange(3, 19).view(1, -1) if self.data is None else self.data.data
        given = InputOptions(**self.keys)
        keys: dict[str, Any] = {"input_key": given.input_key, "label_key": given.label_key}
        self.layout = inspect(network, Batches(data, *placement(network), **keys), given)
        if self.base is not None:
            self._merge_adapter()

    def outputs(self, network: Any) -> Tensor:
        """Of any network, on a few of this model's rows."""
        with torch.no_grad():
            return Trial(network, self.layout.selection, "model")(self.layout.first)

    @property
    def belongings(self) -> str:
        """In words, what `save` takes from this model."""
        has = {
            "configuration": True,
            "labels": self.labels,
            "tokenizer": self.tokens,
            "chat template": self.has_template,
            "generation settings": main_input(self.network) and self.network.can_generate(),
            "pooling": self.is_encoder,
            "processor": self.processor or self.images,
        }
        *most, last = (name for name, is_there in has.items() if is_there)
        return f"the {', '.join(most)}{' and ' if most else ''}{last} of {self.name}"

    def save(self, network: Any, folder: Path) -> None:
        """A network of this one's kind, by its own library, with all that it needs to load."""
        try:
            if self.is_encoder:
                length, network.max_seq_length = network.max_seq_length, self._own_length
                network.save(str(folder), create_model_card=False)
                network.max_seq_length = length
            elif main_input(network) is None:
                library("timm").models.save_for_hf(network, folder, safe_serialization=True)
            else:
                for part in (network, self.processor, self.tokenizer):
                    if part is not None:
                        part.save_pretrained(folder)
        except Exception as error:  # Each library has errors of its own.
            if is_interruption(error):
                raise
            raise FsdError(f"Cannot save a model like {self.name}: {describe(error)}") from error

    def _merge_adapter(self) -> None:
        before, trusted = self.outputs(self.network), self._options.trust_remote_code
        if self.is_encoder:
            self.network = merged_encoder(self.network, self.name, trusted)
        else:
            self.network = merged(self.network)
        is_apart = any(hasattr(one, "active_peft_config") for one in self.network.modules())
        if is_apart or not survives_merging(before, self.outputs(self.network)):
            raise FsdError(
                f"peft cannot add the adapter {self.name} into its base's weights unchanged, as "
                "with a soft prompt, or an adapter on a layer that shares its weights."
            )


def load_parents(options: MergeOptions, note: Callable[[str], None]) -> tuple[list[Parent], Parent]:
    """In the order given, as whole models that can be merged; and whose settings the result gets.

    That is the first of those that bring the most: a chat template, tokens, labels, a processor.
    """
    parents = [Parent(name, options) for name in options.models]
    first = max(
        parents,
        key=lambda one: (one.has_template, len(one.tokens), bool(one.labels), bool(one.processor)),
    )
    for one, other in combinations(parents, 2):
        _require(one, other, _other_meaning(one, other))
    for one in parents:
        if extra := sorted(one.tokens.keys() - first.tokens.keys()):
            _require(first, one, f"only the second has the token {extra[0]!r}")
    for one, path in zip_longest(parents, options.data):
        one.read(path, first)
    read = zip(options.data, (one.data for one in parents if one.data), strict=True)
    for remark in dict.fromkeys(f"{path}: {text}" for path, data in read for text in data.notes):
        note(remark)
    are_prepared = options.mean or options.std or isinstance(first.data and first.data.data, dict)
    if first.images is not None and not are_prepared:
        require_same_values([one.images for one in parents if one.images is not None])
    for one in (one for one in parents if one is not first):
        _require(first, one, _other_shapes(first, one) or _other_function(first, one))
        if one.is_encoder and one.data is not None:
            require_own_embeddings(first.name, first.network, one.data)
    for one, other in combinations(parents, 2):
        _require(one, other, _other_base(one, other))
    return parents, first


def _require(first: Parent, second: Parent, obstacle: str | None) -> None:
    if obstacle:
        raise FsdError(f"{first.name} and {second.name} cannot be merged: {obstacle}.")


def _other_meaning(first: Parent, second: Parent) -> str | None:
    """A row of weights must stand for the same token or class in both."""
    if first.is_encoder != second.is_encoder:
        return "just one is a sentence encoder, with a modules.json"
    theirs = {number: token for token, number in second.tokens.items()}
    for token, number in sorted(first.tokens.items(), key=lambda item: item[1]):
        if theirs.get(number, token) != token:
            return f"token {number} is {token!r} in the first and {theirs[number]!r} in the second"
        if (place := second.tokens.get(token, number)) != number:
            return f"{token!r} is token {number} in the first and {place} in the second"
    for number, (one, other) in enumerate(zip(first.labels, second.labels, strict=False)):
        if one != other:
            return f"class {number} is {one!r} in the first and {other!r} in the second"
    return None


def _other_shapes(first: Parent, second: Parent) -> str | None:
    if (one := type(first.network).__name__) != (other := type(second.network).__name__):
        return f"the first is a {one}, and the second a {other}"
    cause = tensor_difference(first.network, second.network, "shape")
    settings = cause and config_difference(first.network, second.network)
    return f"{cause} ({settings})" if settings else cause


@torch.no_grad()
def _other_function(first: Parent, second: Parent) -> str | None:
    """The result has the settings of the first, which must do for the weights of the second."""
    if (one := first.layout.distance.name) != (other := second.layout.distance.name):
        return f"the outputs of the first call for the distance {one}, and the second's for {other}"
    layout, saved, own = second.layout, second.network.state_dict(), tensors_of(first.network)
    unsaved = (item for item in second.network.named_buffers() if item[0] not in saved)
    view = layout.selection.view(first.network, always=True, masked=False)
    with evaluating(view, placement(view)[1]):
        found = call_with(view, saved, layout.first.rows)
    is_same = same_outputs(second.outputs(second.network), found)
    if is_same and all(buffer.equal(own[name]) for name, buffer in unsaved):
        return None
    cause = (
        config_difference(first.network, second.network) or "see their pooling or other settings"
    )
    return f"with the same weights they compute different things ({cause})"


@torch.no_grad()
def _other_base(first: Parent, second: Parent) -> str | None:
    """A base may have several names, and a whole model names none, so the weights decide."""
    theirs = dict(second.network.named_parameters())
    pairs = [(one, theirs[name]) for name, one in first.network.named_parameters() if one.ndim > 1]
    are_adapters = first.base is not None and second.base is not None
    if are_adapters and first.base != second.base and not any(a.equal(b) for a, b in pairs):
        bases = ("@".join(filter(None, one.base or ())) for one in (first, second))
        return f"they are adapters of different bases, {' and '.join(bases)}"
    total = sum(one.numel() * _correlation(one, other) for one, other in pairs)
    if pairs and (mean := total / sum(one.numel() for one, _ in pairs)) < _LEAST_CORRELATION:
        return (
            f"their weights are unrelated, with a correlation of {mean:.2f}, so they were not "
            "fine-tuned from one base"
        )
    return None


def _correlation(first: Tensor, second: Tensor) -> float:
    """1 for a constant, which says nothing against one base."""
    return float(torch.stack([first.flatten(), second.flatten()]).corrcoef()[0, 1].nan_to_num(1))
