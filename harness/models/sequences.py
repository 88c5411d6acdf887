"""From a file of texts or token ids to a language model's batches, and back to text."""

from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

from torch import nn

from fsdbench.datasets.readers.reading import ReadOptions
from fsdbench.datasets.readers.texts import Texts, read_texts
from fsdbench.estimators import FsdError
from fsdbench.estimators.inputs.conventions import is_causal, is_encoder_decoder

DEFAULT_LENGTH = 512
PADDING = -1
"""Marks padding where an input is one tensor, with no mask beside it."""
_BATCH_TOKENS = 2048


@dataclass(frozen=True)
class Sequences:
    columns: dict[str, list[Any]]
    order: list[int]
    """The examples by length, which is how `batches` has them. That saves padding."""
    tokenizer: Any
    notes: list[str]

    @property
    def longest(self) -> int:
        return len(self.columns["input_ids"][self.order[-1]])

    @property
    def batches(self) -> list[dict[str, list[Any]]]:
        """Each has sequences of one length."""
        groups: list[list[int]] = []
        ids = self.columns["input_ids"]
        for row in self.order:
            same = groups and len(ids[groups[-1][0]]) == len(ids[row])
            if not same or len(groups[-1]) * len(ids[row]) >= _BATCH_TOKENS:
                groups.append([])
            groups[-1].append(row)
        return [
            {k: [cells[r] for r in rows] for k, cells in self.columns.items()} for rows in groups
        ]

    def text(self, row: int) -> str:
        ids = self.columns["input_ids"][row]
        if mask := self.columns.get("attention_mask"):
            ids = [token for token, counts in zip(ids, mask[row], strict=True) if counts]
        if self.tokenizer is None:
            return " ".join(map(str, ids))
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))


def takes_tokens(network: nn.Module) -> bool:
    return getattr(network, "main_input_name", None) == "input_ids"


def gives_logits(network: Any) -> bool:
    """transformers names a model with a head after its task."""
    base = network.get_base_model() if hasattr(network, "get_base_model") else network
    name = type(base).__name__
    is_regression = name.endswith("Classification") and network.config.num_labels < 2
    return is_causal(network) or ("For" in name and not is_regression)


def longest_input(network: Any) -> int:
    return int(getattr(network.config, "max_position_embeddings", None) or 10**9)


def read_sequences(
    path: Path, options: ReadOptions, network: Any, tokenizer: Any, max_length: int | None
) -> Sequences:
    """A long text goes on in further examples, so that nothing of it is lost."""
    stored = read_texts(path, options)
    columns, notes, limit = dict(stored.tokens), list(stored.notes), longest_input(network)
    if stored.texts:
        _require_tokenizer(path, tokenizer)
        length = max_length or min(DEFAULT_LENGTH, limit, tokenizer.model_max_length)
        cut = {"truncation": True, "max_length": length, "return_overflowing_tokens": True}
        columns = {"input_ids": [ids for ids in tokenizer(stored.texts, **cut)["input_ids"] if ids]}
        if further := max(0, len(columns["input_ids"]) - len(stored.texts)):
            notes.append(f"Cut texts of over {length} tokens into {further:,} more examples.")
    elif max_length is not None:
        raise FsdError(f"--max-length cuts texts, and {path} holds token ids.")
    _require_known(path, ids := columns["input_ids"], network)
    if max(map(len, ids)) > limit:
        raise FsdError(f"The model takes {limit} tokens at most. Cut the examples in {path}.")
    if "labels" not in columns and is_encoder_decoder(network):
        raise FsdError(f"An encoder-decoder needs its targets too. Give {path} a column labels.")
    if "labels" not in columns and is_causal(network):
        columns["labels"] = ids
    return Sequences(columns, sorted(range(len(ids)), key=lambda r: len(ids[r])), tokenizer, notes)


def token_rows(
    path: Path, stored: Texts, network: nn.Module, tokenizer: Any, length: int | None = None
) -> list[list[int]]:
    """Each example's tokens without padding. A text is cut short at `length`."""
    if stored.texts:
        _require_tokenizer(path, tokenizer)
        cut = {"truncation": length is not None, "max_length": length, "verbose": False}
        rows: list[list[int]] = tokenizer(stored.texts, **cut)["input_ids"]
    else:
        rows = stored.tokens["input_ids"]
        if masks := stored.tokens.get("attention_mask"):
            rows = [list(compress(*pair)) for pair in zip(rows, masks, strict=True)]
    _require_known(path, rows, network)
    return rows


def _require_tokenizer(path: Path, tokenizer: Any) -> None:
    if tokenizer is None:
        raise FsdError(f"{path} holds text, but no model has a tokenizer in its folder.")


def _require_known(path: Path, rows: list[list[int]], network: Any) -> None:
    size = network.get_input_embeddings().weight.shape[0]
    if not rows:
        raise FsdError(f"There are no examples in {path}.")
    if [] in rows:
        raise FsdError(f"{path}: example {rows.index([]) + 1} has no tokens.")
    if min(map(min, rows)) < 0 or max(map(max, rows)) >= size:
        raise FsdError(f"{path} has token ids outside the model's {size:,}. Is it another's?")
