"""From a file of texts or token ids to a language model's batches, and back to text."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from fsdbench.datasets.readers.reading import ReadOptions
from fsdbench.datasets.readers.texts import read_texts
from fsdbench.estimators import FsdError
from fsdbench.estimators.inputs.conventions import is_causal, is_encoder_decoder

DEFAULT_LENGTH = 512
_BATCH_TOKENS = 2048


@dataclass(frozen=True)
class Sequences:
    columns: dict[str, list[Any]]
    order: list[int]
    """The examples by length, which is how `batches` has them. That saves padding."""
    tokenizer: Any
    notes: list[str]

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


def read_sequences(
    path: Path, options: ReadOptions, network: Any, tokenizer: Any, max_length: int | None
) -> Sequences:
    """A long text goes on in further examples, so that nothing of it is lost."""
    stored = read_texts(path, options)
    columns, notes = dict(stored.tokens), list(stored.notes)
    limit = getattr(network.config, "max_position_embeddings", None) or 10**9
    if stored.texts:
        if tokenizer is None:
            raise FsdError(f"{path} holds text, but neither model has a tokenizer in its folder.")
        length = max_length or min(DEFAULT_LENGTH, limit, tokenizer.model_max_length)
        cut = {"truncation": True, "max_length": length, "return_overflowing_tokens": True}
        columns = {"input_ids": [ids for ids in tokenizer(stored.texts, **cut)["input_ids"] if ids]}
        if further := max(0, len(columns["input_ids"]) - len(stored.texts)):
            notes.append(f"Cut texts of over {length} tokens into {further:,} more examples.")
    ids, size = columns["input_ids"], network.get_input_embeddings().weight.shape[0]
    if not ids:
        raise FsdError(f"There are no examples in {path}.")
    if max(map(len, ids)) > limit:
        raise FsdError(f"The model takes {limit} tokens at most. Cut the examples in {path}.")
    if min(map(min, ids)) < 0 or max(map(max, ids)) >= size:
        raise FsdError(f"{path} has token ids outside the model's {size:,}. Is it another's?")
    if "labels" not in columns and is_encoder_decoder(network):
        raise FsdError(f"An encoder-decoder needs its targets too. Give {path} a column labels.")
    if "labels" not in columns and is_causal(network):
        columns["labels"] = ids
    return Sequences(columns, sorted(range(len(ids)), key=lambda r: len(ids[r])), tokenizer, notes)
