"""The true FSD from the user's anchor to their other models, for `drift` and `measure`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.precision import full_precision
from fsdbench.estimators.basics.progress import showing
from fsdbench.estimators.basics.randomness import private_randomness
from fsdbench.estimators.core.drift import Drift, DriftMeter
from fsdbench.estimators.core.drift_by_layer import drift_of_parts
from fsdbench.estimators.inputs.batches import BATCH_ROWS, Batches
from fsdbench.estimators.inputs.inspection import InputOptions, Inspection, inspect
from fsdbench.estimators.inputs.model_info import is_sentence_encoder
from fsdbench.estimators.networks.running import placement
from fsdbench.harness.models.data_files import DataFile
from fsdbench.harness.models.factories import ModelFactory
from fsdbench.harness.models.loading import CheckpointModels, ComparedModels, PretrainedModels
from fsdbench.harness.options import ComparisonOptions, DriftOptions
from fsdbench.harness.planning.selection import require_device
from fsdbench.harness.terminal import warn

QUANTILES = (0.5, 0.9, 0.99, 1.0)

_ARGUMENTS = ("distance", "temperature", "per", "layer", "class_axis", "output_key")
"""The options that are arguments of `fit` and `drift` too."""


class Comparison:
    """The models and the data, loaded and tried on each other. Bad input raises here.

    `note` gets what the user should know of how they were read. With `merge`, adapters are added
    into the weights where that keeps the outputs. `reused` is `DriftMeter`'s.
    """

    def __init__(
        self,
        options: ComparisonOptions,
        others: Sequence[str],
        note: Callable[[str], None],
        *,
        split: str = "train",
        batch_size: int | None = None,
        merge: bool = False,
        reused: bool = False,
    ) -> None:
        require_device(options.device)
        self._options, self._batch_size, self._reused = options, batch_size, reused
        self._meters: dict[torch.dtype, DriftMeter] = {}
        file = DataFile.of(options.data, options, split)
        self.factory = None if options.model is None else ModelFactory.parse(options.model)
        self.models: ComparedModels = (
            PretrainedModels(options, others, note)
            if self.factory is None
            else CheckpointModels(self.factory, options, others, note)
        )
        self.data = self.models.read(file)
        for remark in self.data.notes:
            note(remark)
        dtype, device = placement(self.models.anchor)
        with private_randomness(0, device):
            self.layout = self._inspect(dtype)
            if self.models.verify(file, self.data, self.layout, merge):
                self.data = self.models.read(file)
                self.layout = self._inspect(dtype)

    @property
    def arguments(self) -> dict[str, Any]:
        """The keywords for `fit`, with the distance and `per` that the inspection settled."""
        return self._given() | {"distance": self.layout.distance.name, "per": self.layout.per}

    @torch.no_grad()
    def drift(self, model: nn.Module) -> Drift:
        """The library's `drift`, without a second inspection of the anchor."""
        with private_randomness(0, placement(self.models.anchor)[1]), showing("Comparing"):
            return self._meter(model)(model)

    @torch.no_grad()
    def by_layer(self, model: nn.Module) -> dict[str, float]:
        """Likewise, `drift_by_layer`."""
        with private_randomness(0, placement(self.models.anchor)[1]):
            return drift_of_parts(self._meter(model), model)

    def _meter(self, model: nn.Module) -> DriftMeter:
        """The data must not be rounded to the anchor's precision if the model has more."""
        anchor, dtype = self.models.anchor, placement(self.models.anchor)[0]
        if (wider := torch.promote_types(dtype, placement(model)[0])) not in self._meters:
            layout = self.layout if wider == dtype else self._inspect(wider)
            self._meters[wider] = DriftMeter(anchor, layout, self._batch_size, self._reused)
        return self._meters[wider]

    def _given(self) -> dict[str, Any]:
        return {name: getattr(self._options, name) for name in _ARGUMENTS} | self.data.keys

    def _inspect(self, dtype: torch.dtype) -> Inspection:
        anchor, rows = self.models.anchor, self._batch_size or BATCH_ROWS
        given = InputOptions(**self._given(), batch_size=self._batch_size)
        keys: dict[str, Any] = {"input_key": given.input_key, "label_key": given.label_key}
        batches = Batches(self.data.data, dtype, placement(anchor)[1], rows, **keys)
        return inspect(anchor, batches, given, ranks_classes=True)


def drift_figures(options: DriftOptions) -> list[dict[str, Any]]:
    """What `fsdbench drift` finds of each model, as `--json` prints it."""
    names, found = list(dict.fromkeys(options.others)), {}
    reused = options.by_layer or len(names) > 1
    with full_precision():
        comparison = Comparison(options, names, warn, batch_size=options.batch_size, reused=reused)
        for name in names:
            try:
                found[name] = _figures(options, comparison, name)
            except FsdError as error:
                if len(names) == 1:
                    raise
                raise FsdError(f"{name}: {error}") from error
    return [found[name] for name in options.others]


def _figures(options: DriftOptions, comparison: Comparison, name: str) -> dict[str, Any]:
    anchor, model = comparison.models.anchor, comparison.models.other(name)
    # First, since it may refuse the model.
    parts = comparison.by_layer(model) if options.by_layer else None
    found, data = comparison.drift(model), comparison.data
    # A text that was cut stands here once, with its worst piece.
    places: dict[int, int] = {}
    for place in found.worst(len(found.sums)).tolist():
        if len(places) < options.worst:
            places.setdefault(data.numbers[place], place)
    distances = found.per_example
    compares_texts = is_sentence_encoder(anchor) and not (options.layer or options.output_key)
    precisions = (str(placement(one)[0]).removeprefix("torch.") for one in (anchor, model))
    figures = {
        "anchor": options.anchor,
        "model": name,
        **{key: comparison.arguments[key] for key in ("distance", "temperature", "per")},
        "dtype": " and ".join(dict.fromkeys(precisions)),
        "examples": len(data.numbers),
        "positions": found.positions,
        "mean": found.mean,
        "standard_error": _or_none(found.standard_error),
        "agreement": _or_none(found.agreement),
        "agreement_of": "nearest neighbour" if compares_texts else "top class",
        "perplexity_ratio": found.perplexity_ratio,
        "quantiles": {f"{share:g}": found.quantile(share) for share in QUANTILES},
        "worst": [
            {"example": number, "distance": float(distances[place])}
            | ({} if data.text is None else {"text": data.text(place)})
            for number, place in places.items()
        ],
        "notes": data.notes,
    }
    if parts is not None:
        explained = sum(parts.values()) / found.mean if found.mean > 0 else None
        figures |= {"by_layer": parts, "explained": explained}
    return figures


def _or_none(value: float) -> float | None:
    return None if math.isnan(value) else value
