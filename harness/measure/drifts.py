"""`drift` between two of the user's models, on a file of theirs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fsdbench.datasets.readers.files import read_data
from fsdbench.datasets.readers.reading import ReadOptions
from fsdbench.estimators import FsdError, drift
from fsdbench.estimators.basics.precision import full_precision
from fsdbench.estimators.inputs.conventions import is_causal, is_encoder_decoder
from fsdbench.estimators.networks.handling import placement
from fsdbench.harness.measure.sequences import read_sequences, takes_tokens
from fsdbench.harness.models.pretrained import load_tokenizer
from fsdbench.harness.models.shapes import has_embedding, shape_for

QUANTILES = (0.5, 0.9, 0.99, 1.0)


@dataclass(frozen=True)
class Comparison:
    names: tuple[str, str]
    """Of the anchor and the model."""
    networks: tuple[nn.Module, nn.Module]
    data: Path
    reading: ReadOptions
    options: dict[str, Any]
    """For `drift`. A `distance` or `per` of None follows from the kind of model."""
    max_length: int | None
    worst: int
    trust_remote_code: bool

    def run(self, say: Callable[[str], None]) -> dict[str, Any]:
        """The figures, as `--json` prints them."""
        anchor, options = self.networks[0], dict(self.options)
        data: Any
        if takes_tokens(anchor):
            texts = read_sequences(
                self.data, self.reading, anchor, self._tokenizer(), self.max_length
            )
            data, order, notes, text = texts.batches, texts.order, texts.notes, texts.text
        else:
            data, notes = self._arrays()
            order, text = list(range(len(data[0]))), None
        for note in notes:
            say(note)
        is_language_model = (is_causal(anchor) or is_encoder_decoder(anchor)) and text is not None
        has_logits = text is not None and "For" in type(_base(anchor)).__name__
        uses_kl = (is_language_model or has_logits) and options["layer"] is None
        options["distance"] = options["distance"] or ("kl" if uses_kl else "euclidean")
        options["per"] = options["per"] or ("position" if text is not None else "example")
        with full_precision():
            found = drift(*self.networks, data, **options)
        worst = [
            {"example": order[at], "distance": float(found.per_example[at])}
            | ({} if text is None else {"text": text(order[at])})
            for at in found.worst(self.worst).tolist()
        ]
        error = found.standard_error
        return {
            **dict(zip(("anchor", "model"), self.names, strict=True)),
            **{name: options[name] for name in ("distance", "temperature", "per")},
            "examples": len(order),
            "positions": found.positions,
            "mean": found.mean,
            "standard_error": None if math.isnan(error) else error,
            "agreement": found.agreement,
            "perplexity_ratio": found.perplexity_ratio,
            "quantiles": {f"{share:g}": found.quantile(share) for share in QUANTILES},
            "worst": worst,
            "notes": notes,
        }

    def _tokenizer(self) -> Any:
        is_saved = (not Path(name).is_file() for name in self.names)
        found = [load_tokenizer(n, self.trust_remote_code) for n in self.names if next(is_saved)]
        found = [tokenizer for tokenizer in found if tokenizer is not None]
        if len(found) > 1:
            first, second = (tokenizer.get_vocab() for tokenizer in found)
            if any(second.get(token, number) != number for token, number in first.items()):
                raise FsdError("The two tokenizers number their tokens differently.")
        return next(iter(found), None)

    def _arrays(self) -> tuple[tuple[torch.Tensor, torch.Tensor | None], list[str]]:
        anchor, reading = self.networks[0], self.reading
        if (config := getattr(anchor, "pretrained_cfg", None)) and self.data.is_dir():
            # What a timm model was trained with, unless the user has said otherwise.
            side = config["input_size"][-1]
            if not (reading.resize or reading.crop):
                reading = replace(reading, resize=[int(side / config["crop_pct"])], crop=[side])
            if not (reading.mean or reading.std):
                reading = replace(reading, mean=config["mean"], std=config["std"])
            reading = replace(reading, color=reading.color or "rgb")
        stored = read_data(
            self.data,
            float64=placement(anchor)[0] == torch.float64,
            has_embedding=has_embedding(anchor),
            **vars(reading),
        )
        known = {"fixed": bool(reading.shape), "moved_channels": stored.moved_channels}
        inputs, remarks = shape_for(anchor, stored.inputs, **known)
        return (inputs, stored.labels), [*stored.notes, *remarks]


def _base(network: Any) -> nn.Module:
    base: nn.Module = network.get_base_model() if hasattr(network, "get_base_model") else network
    return base
