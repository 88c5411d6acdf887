"""The user's file as data for their anchor: arrays, images or sequences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fsdbench.datasets.readers.inputs import dims
from fsdbench.datasets.readers.reading import ReadOptions
from fsdbench.estimators import FsdError
from fsdbench.estimators.networks.handling import placement
from fsdbench.harness.engine.jobs import digest
from fsdbench.harness.models.images import read_prepared
from fsdbench.harness.models.pretrained import image_settings, load_shared_tokenizer
from fsdbench.harness.models.sequences import gives_logits, read_sequences, takes_tokens
from fsdbench.harness.models.shapes import has_embedding, shape_for


@dataclass(frozen=True)
class Examples:
    data: Any
    """As `fit` and `drift` take it."""
    order: Sequence[int]
    """Where each of its examples is in the file."""
    description: str
    fingerprint: str
    notes: list[str]
    text: Callable[[int], str] | None = None
    """For sequences: from a place in the file to the example's text."""
    distance: str = "euclidean"
    """The one to use if the user names none."""

    @property
    def per(self) -> str:
        """Likewise."""
        return "example" if self.text is None else "position"


@dataclass(frozen=True)
class Source:
    """The flags that say what to read."""

    path: Path
    reading: ReadOptions
    split: str = "train"
    max_length: int | None = None
    trust_remote_code: bool = False

    def read(self, anchor: nn.Module, pretrained: Sequence[str]) -> Examples:
        """`pretrained` names the anchor and the other models, unless they are plain checkpoints."""
        if pretrained and takes_tokens(anchor):
            return self._sequences(anchor, pretrained)
        if self.max_length is not None:
            raise FsdError("--max-length applies only to a pretrained model that takes text.")
        stored = read_prepared(
            self.path.expanduser(),
            self.reading,
            image_settings(pretrained[0], anchor) if pretrained else None,
            float64=placement(anchor)[0] == torch.float64,
            has_embedding=has_embedding(anchor),
        )
        inputs, labels = stored.inputs, stored.labels
        if self.split == "test":
            if stored.test_inputs is None:
                raise FsdError(f"{self.path} has no test split.")
            inputs, labels = stored.test_inputs, stored.test_labels
        known = {"fixed": bool(self.reading.shape), "moved_channels": stored.moved_channels}
        inputs, remarks = shape_for(anchor, inputs, **known)
        part = f" of the {self.split} split" * (stored.test_inputs is not None)
        return Examples(
            (inputs, labels),
            range(len(inputs)),
            f"{len(inputs):,} examples{part}, of shape {dims(inputs.shape[1:])}",
            stored.fingerprint,
            [*stored.notes, *remarks],
        )

    def _sequences(self, anchor: nn.Module, names: Sequence[str]) -> Examples:
        if self.split == "test":
            raise FsdError(f"{self.path} is read as text, which has no test split.")
        tokenizer = load_shared_tokenizer(names, self.trust_remote_code)
        found = read_sequences(
            self.path.expanduser(), self.reading, anchor, tokenizer, self.max_length
        )
        return Examples(
            found.batches,
            found.order,
            f"{len(found.order):,} sequences of up to {found.longest} tokens",
            digest(found.columns),
            found.notes,
            found.text,
            "kl" if gives_logits(anchor) else "euclidean",
        )
