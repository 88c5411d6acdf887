"""The user's file as data for their anchor: arrays, images, texts or a model's named inputs.

The anchor is tried on a few rows, which settles the shape that they are given.
"""

import dataclasses
import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, repeat
from pathlib import Path
from statistics import fmean
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fsdbench.datasets.readers.arrays import read_named_array
from fsdbench.datasets.readers.interface import ReadOptions, dims, listed
from fsdbench.datasets.readers.opening import array_names, format_of
from fsdbench.datasets.readers.tensors import read_tensors
from fsdbench.datasets.readers.texts import TOKEN_COLUMNS, Pair, Texts, read_texts
from fsdbench.datasets.readers.user_data import UserData
from fsdbench.datasets.tasks import IGNORED, fingerprint
from fsdbench.datasets.tokenizing import (
    ModelKind,
    Tokenized,
    Tokenizing,
    kind_of,
    longest_input,
    sentence_batches,
)
from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.errors import describe, is_interruption
from fsdbench.estimators.basics.randomness import private_randomness
from fsdbench.estimators.inputs import model_info
from fsdbench.estimators.inputs.selection import ATTENTION_MASK
from fsdbench.estimators.inputs.trials import is_causal, same_outputs
from fsdbench.estimators.networks.running import evaluating, placement
from fsdbench.harness.models.images import ImagePreparation, read_prepared
from fsdbench.harness.models.pretrained import known_tokens
from fsdbench.harness.options import ModelOptions

ALL_POSITIONS = "none"
"""The `--mask-key` under which all real tokens count."""

_Named: TypeAlias = dict[str, Callable[[], Tensor | None]]
"""A file's arrays by name, each read only if it is needed. One that holds no numbers is None."""


@dataclass(frozen=True)
class LoadedData:
    data: Any
    """As `fit` and `drift` take it."""
    numbers: Sequence[int]
    """Where each of its examples is in the file."""
    description: str
    fingerprint: str
    notes: list[str]
    keys: dict[str, Any] = field(default_factory=dict)
    """The arguments of `fit` that say what is what in the data."""
    text: Callable[[int], str] | None = None
    """For sequences: from a place in `data` to the example's text."""
    padding: float = 1
    """The longest example's tokens over the mean: what padding to one length multiplies."""
    batched: Callable[[list[str]], Any] | None = None
    """If `data` is a list of batches: what makes them of texts."""

    def subset(self, places: Sequence[int]) -> Any:
        """`data` with just these examples."""
        if self.batched is not None and self.text is not None:
            return self.batched([self.text(place) for place in places])
        if isinstance(self.data, list):
            return [self.data[place] for place in places]
        return tree_map_only(Tensor, lambda rows: rows[list(places)], self.data)


@dataclass(frozen=True)
class DataFile:
    """A file, and the options that say how to read it."""

    path: Path
    reading: ReadOptions
    split: str = "train"
    max_length: int | None = None
    mask_key: str | None = None

    @classmethod
    def of(cls, path: Path, options: ModelOptions, split: str = "train") -> Self:
        return cls(path, options.reading, split, options.max_length, options.mask_key)

    def load(
        self, anchor: nn.Module, tokenizers: Sequence[Any], images: ImagePreparation | None
    ) -> LoadedData:
        """The whole file as one data set, for `drift` and `measure`."""
        main = model_info.main_input(anchor)
        named = self._named_tensors() if main or self.mask_key else {}
        if main in named and not _is_plain(anchor, named, main):
            return self._batch(named, main)
        if takes_text(anchor):
            if self.split == "test":
                raise FsdError(f"{self.path} is read as text, which has no test split.")
            is_encoder = model_info.is_sentence_encoder(anchor)
            return self._sentences(anchor) if is_encoder else self._sequences(anchor, tokenizers)
        if self.max_length is not None:
            raise FsdError("--max-length applies only to a pretrained model that takes text.")
        stored = self.arrays(anchor, images)
        inputs, labels = stored.inputs, stored.labels
        if self.split == "test":
            if stored.test_inputs is None:
                raise FsdError(f"{self.path} has no test split.")
            inputs, labels = stored.test_inputs, stored.test_labels
        part = f" of the {self.split} split" if stored.test_inputs is not None else ""
        description = f"{len(inputs):,} examples{part}, of shape {dims(inputs.shape[1:])}"
        data, keys = self._masked(inputs, labels, named)
        return LoadedData(
            data, range(len(inputs)), description, stored.fingerprint, stored.notes, keys
        )

    def arrays(
        self,
        network: nn.Module | None,
        images: ImagePreparation | None,
        like: UserData | None = None,
    ) -> UserData:
        """In the shape that the network takes. A registered one, None here, fits any."""
        stored = read_prepared(
            self.path.expanduser(),
            self.reading,
            images,
            float64=network is not None and placement(network)[0] == torch.float64,
            has_embedding=network is not None and has_embedding(network),
            like=like,
        )
        if network is None:
            return stored
        known = {"fixed": bool(self.reading.shape), "moved_channels": stored.moved_channels}
        inputs, remarks = shape_for(network, stored.inputs, **known)
        test = stored.test_inputs
        test = None if test is None else test.reshape(-1, *inputs.shape[1:])
        notes = [*stored.notes, *remarks]
        return dataclasses.replace(stored, inputs=inputs, test_inputs=test, notes=notes)

    def texts(self, network: nn.Module) -> Texts:
        """Beside token ids, it keeps the mask that is asked for, and what `forward` names."""
        further = {*_inputs_of(network), *filter(None, [self.mask_key])} - {ALL_POSITIONS}
        return read_texts(self.path.expanduser(), self.reading, further)

    def tokenizing(
        self, stored: Texts, network: Any, tokenizers: Sequence[Any], max_length: int | None
    ) -> Tokenizing:
        """It uses the first tokenizer; for conversations, the first that has a template."""
        is_plain = isinstance(stored.examples[0], str | dict)
        with_template = (one for one in tokenizers if one.chat_template and not is_plain)
        tokenizer = next(with_template, next(iter(tokenizers), None))
        limit = longest_input(network, tokenizer)
        kind, are_named = text_model_kind(network), len(self.reading.columns) > 0
        return Tokenizing(tokenizer, kind, limit, max_length, are_named)

    def tokens(
        self, stored: Texts, network: Any, tokenizers: Sequence[Any], max_length: int | None
    ) -> tuple[Tokenized, Tokenizing]:
        tokenizing = self.tokenizing(stored, network, tokenizers, max_length)
        try:
            found = tokenizing(stored)
        except FsdError as error:
            raise FsdError(f"{self.path}: {error}") from error
        require_known_tokens(self.path, [one["input_ids"] for one in found.examples], network)
        templates = {str(one.chat_template) for one in tokenizers}
        if found.has_answers and len(templates) > 1:
            owner = tokenizing.tokenizer.name_or_path
            found.notes.append(f"Both models get the chat template of {owner}.")
        return found, tokenizing

    def _sequences(self, anchor: Any, tokenizers: Sequence[Any]) -> LoadedData:
        found, tokenizing = self.tokens(self.texts(anchor), anchor, tokenizers, self.max_length)
        examples, kind, tokenizer = found.examples, tokenizing.kind, tokenizing.tokenizer
        mask_key: str | None = self.mask_key
        if kind == "encoder-decoder" and not {"labels", "decoder_input_ids"} & examples[0].keys():
            raise FsdError(f"An encoder-decoder needs its targets too. Give {self.path} labels.")
        if mask_key == ALL_POSITIONS:
            mask_key = None if kind == "encoder-decoder" else ATTENTION_MASK
        if kind == "causal" and ("labels" not in examples[0] or mask_key == ATTENTION_MASK):
            # Its own tokens give the perplexity, and all of them count.
            pad_id = model_info.distinct_pad_id(anchor)
            examples = [one | {"shift_labels": _next_tokens(one, pad_id)} for one in examples]
            mask_key = mask_key or ATTENTION_MASK
        # Neighbours need little padding, and a long example that does not fit fails at once.
        order = sorted(range(len(examples)), key=lambda n: -len(examples[n]["input_ids"]))
        data = [examples[n] for n in order]

        def text(place: int) -> str:
            ids = real_tokens(data[place])
            if tokenizer is None:
                return " ".join(map(str, ids))
            return str(tokenizer.decode(ids, skip_special_tokens=True))

        description = f"{len(data):,} sequences of up to {len(data[0]['input_ids'])} tokens"
        numbers, keys = [found.numbers[n] for n in order], {"mask_key": mask_key}
        padding = len(data[0]["input_ids"]) / fmean(len(one["input_ids"]) for one in data)
        return LoadedData(
            data, numbers, description, _hash(examples), found.notes, keys, text, padding
        )

    def _sentences(self, encoder: Any) -> LoadedData:
        """As the encoder prepares them for an index: with its prompt, and cut at its own length."""
        if self.mask_key not in (None, ALL_POSITIONS):
            raise FsdError("--mask-key does not apply to a sentence encoder.")
        stored, rows = self.texts(encoder), []
        for number, one in zip(stored.numbers, stored.examples, strict=True):
            if not isinstance(one, str | Pair):
                raise FsdError(
                    f"A sentence encoder takes texts. Name those in {self.path} with --array."
                )
            rows += [(number, text) for text in ([one] if isinstance(one, str) else one[:2])]
        rows.sort(key=lambda row: -len(row[1]))
        numbers, texts = map(list, zip(*rows, strict=True))
        batched, text = partial(sentence_batches, encoder), texts.__getitem__
        description = f"{len(texts):,} texts, cut at {encoder.max_seq_length} tokens"
        return LoadedData(
            batched(texts), numbers, description, _hash(texts), stored.notes, {}, text, 1, batched
        )

    def _named_tensors(self) -> _Named:
        path = self.path.expanduser()
        kind = None if path.is_dir() else format_of(path)
        if kind == "npz":
            return {name: partial(_read_tensor, path, name) for name in array_names(path)}
        found = read_tensors(path) if kind == "tensors" else {}
        return {name: partial(found.get, name) for name in found} if isinstance(found, dict) else {}

    def _batch(self, stored: _Named, main: str) -> LoadedData:
        """A processor's batch, such as speech with its transcripts' ids."""
        self.reading.refuse("a model's named inputs", *vars(self.reading))
        if self.max_length is not None:
            raise FsdError(f"--max-length cuts texts, and {self.path} holds a model's inputs.")
        named = {name: tensor for name, read in stored.items() if (tensor := read()) is not None}
        if main not in named:
            raise FsdError(f"{self.path}: {main!r} holds no numbers.")
        count = len(named[main])
        mask_key = None if self.mask_key == ALL_POSITIONS else self.mask_key
        if self.split == "test":
            raise FsdError(f"{self.path} has no test split.")
        content = fingerprint(*(one.double().numpy() for one in named.values()))
        description = f"{count:,} examples of {listed(list(named))}"
        return LoadedData(named, range(count), description, content, [], {"mask_key": mask_key})

    def _masked(
        self, inputs: Tensor, labels: Tensor | None, named: _Named
    ) -> tuple[Any, dict[str, Any]]:
        if self.mask_key in (None, ALL_POSITIONS, "labels"):
            mask_key = False if self.mask_key == ALL_POSITIONS else self.mask_key
            return (inputs, labels), {"mask_key": mask_key}
        if self.mask_key not in named:
            raise FsdError(f"{self.path}: {FsdError.unknown('array', str(self.mask_key), named)}")
        if (mask := named[self.mask_key]()) is None:
            raise FsdError(f"{self.path}: {self.mask_key!r} holds no numbers.")
        keys = {"input_key": 0, "mask_key": 1, "label_key": None if labels is None else 2}
        return (inputs, mask, labels), keys


def takes_text(network: nn.Module) -> bool:
    return model_info.main_input(network) == "input_ids" or model_info.is_sentence_encoder(network)


@torch.no_grad()
def text_model_kind(network: Any) -> ModelKind:
    """Some models that can generate see later tokens too, and are encoders to us."""
    if (kind := kind_of(network)) != "causal":
        return kind
    ids = torch.arange(3, 7, device=placement(network)[1])[None]
    return kind if is_causal(lambda x: network(input_ids=x).logits[:, -4:], ids) else "encoder"


def real_tokens(example: dict[str, Any], column: str = "input_ids") -> list[int]:
    """The column without padding."""
    return list(compress(example[column], example.get(ATTENTION_MASK) or repeat(1)))


def require_known_tokens(path: Path, rows: list[list[int]], network: Any) -> None:
    size = known_tokens(network)
    if size is not None and (min(map(min, rows)) < 0 or max(map(max, rows)) >= size):
        raise FsdError(f"{path} has token ids outside the model's {size:,}. Is it another's?")


@torch.no_grad()
def require_own_embeddings(name: str, encoder: Any, loaded: LoadedData) -> None:
    """The anchor's tokens must give an encoder the embeddings that it would give by itself."""
    assert loaded.text is not None
    batch = {
        k: v[:1].to(encoder.device, copy=True) if isinstance(v, Tensor) else v
        for k, v in loaded.data[0].items()
    }
    found = encoder(batch)["sentence_embedding"][:, : encoder.truncate_dim]
    if not same_outputs(found, encoder.encode([loaded.text(0)], convert_to_tensor=True)):
        raise FsdError(
            f"{name} does not embed the longest text as it does from the anchor's tokens. Both "
            "must have one tokenizer and one prompt. For one length, pass --max-length."
        )


def _read_tensor(path: Path, name: str) -> Tensor | None:
    array = read_named_array(path, name)
    return torch.tensor(array) if array.dtype.kind in "biuf" else None


def _hash(examples: object) -> str:
    return hashlib.sha256(json.dumps(examples).encode()).hexdigest()


def _next_tokens(example: dict[str, Any], pad_id: int | None) -> list[int]:
    """Padding is no next token, and neither is the start of another packed sequence."""
    ids = example["input_ids"]
    real = example.get(ATTENTION_MASK) or [token != pad_id for token in ids]
    following = zip(ids[1:], real[1:], example.get("position_ids", [1] * len(ids))[1:], strict=True)
    return [
        *(token if is_real and place else IGNORED for token, is_real, place in following),
        IGNORED,
    ]


def _inputs_of(network: nn.Module) -> set[str]:
    return (model_info.argument_names(network) or set()) - model_info.label_names(network)


def _is_plain(network: nn.Module, named: _Named, main: str) -> bool:
    """Whether the readers of texts or of images know all that the network takes of these."""
    taken = _inputs_of(network) & named.keys()
    if main == "input_ids":
        return taken <= {*TOKEN_COLUMNS} and ((ids := named[main]()) is None or ids.ndim == 2)
    has_targets = model_info.writes_targets(network) and "labels" in named
    return main == "pixel_values" and taken == {main} and not has_targets


def has_embedding(network: nn.Module) -> bool:
    """Whether the network has an embedding table, and so may take token ids."""
    return any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in network.modules())


def shape_for(
    network: nn.Module, inputs: Tensor, *, fixed: bool = False, moved_channels: bool = False
) -> tuple[Tensor, list[str]]:
    """The inputs as they are if the network takes them, else flat or as images; and notes.

    Only reshapes that leave no doubt about the order of the values are tried, and none if the
    shape is `fixed`. With `moved_channels`, the file had them last, so flattening is ambiguous.
    """
    given = tuple(inputs.shape[1:])
    fault = _fault(network, inputs, given)
    if fault is None:
        return inputs, []
    alternatives = [] if fixed else _alternatives(given)
    for shape in alternatives:
        if _fault(network, inputs, shape) is not None:
            continue
        if moved_channels and given[0] > 1:
            raise FsdError(
                f"The model takes {dims(shape)} values, but were its images flattened channel by "
                f"channel (--shape {math.prod(given)}) or as the file has them (--channels none)?"
            )
        note = f"Reshaped each example from {dims(given)} to {dims(shape)}, which the model takes."
        return inputs.reshape(len(inputs), *shape), [note]
    advice = (
        "If one column holds the labels, name it with --target. See also --drop and --values."
        if len(given) == 1
        else "See --shape, --channels, --color, --resize and --values."
    )
    raise FsdError(
        f"The model does not take {inputs.dtype} examples of shape {dims(given)}: {fault}\n{advice}"
    )


def try_on(network: nn.Module, rows: Tensor) -> Any:
    """Whatever it returns for a few rows, in eval mode. The random state stays as it is."""
    dtype, device = placement(network)
    batch = rows.to(device, dtype if rows.is_floating_point() else rows.dtype, copy=True)
    with torch.no_grad(), private_randomness(0, device), evaluating(network, device):
        return network(batch)


def _alternatives(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    size = math.prod(shape)
    side = math.isqrt(size)
    if len(shape) == 1:
        return [(1, size), *([(1, side, side), (side, side)] if side**2 == size else [])]
    return [shape[1:] if shape[0] == 1 else (1, *shape), (size,)]


def _fault(network: nn.Module, inputs: Tensor, shape: tuple[int, ...]) -> str | None:
    """Two batch sizes, as a convolution may take one of them for a single example's channels."""
    for rows in (2, 3):
        batch = inputs[torch.arange(rows) % len(inputs)].reshape(rows, *shape)
        try:
            outputs = try_on(network, batch)
        except Exception as error:
            if is_interruption(error) or isinstance(error, FsdError):
                raise
            return describe(error)
        parts = outputs.values() if isinstance(outputs, Mapping) else outputs
        parts = parts if isinstance(outputs, Mapping | tuple | list) else [outputs]
        shapes = [tuple(part.shape) for part in parts if isinstance(part, Tensor)]
        if shapes and all(found[:1] != (rows,) for found in shapes):
            return f"it turns {rows} of them into outputs of shape {shapes[0]}."
    return None
