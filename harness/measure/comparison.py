"""The true FSD from the user's anchor to their other models, for `drift` and `measure`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from fsdbench.estimators.basics.precision import full_precision
from fsdbench.estimators.basics.progress import showing
from fsdbench.estimators.basics.randomness import private_randomness
from fsdbench.estimators.core.drift import Drift, compare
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
    into the weights where that keeps the outputs.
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
    ) -> None:
        require_device(options.device)
        self._options, self._batch_size = options, batch_size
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
        dtype, device = placement(self.models.anchor)
        wider = torch.promote_types(dtype, placement(model)[0])
        with private_randomness(0, device), showing("Comparing"):
            # The data must not be rounded to the anchor's precision if the model has more.
            layout = self.layout if wider == dtype else self._inspect(wider)
            return compare(self.models.anchor, model, layout, self._batch_size)

    def _given(self) -> dict[str, Any]:
        return {name: getattr(self._options, name) for name in _ARGUMENTS} | self.data.keys

    def _inspect(self, dtype: torch.dtype) -> Inspection:
        anchor, rows = self.models.anchor, self._batch_size or BATCH_ROWS
        given = InputOptions(**self._given(), batch_size=self._batch_size)
        keys: dict[str, Any] = {"input_key": given.input_key, "label_key": given.label_key}
        batches = Batches(self.data.data, dtype, placement(anchor)[1], rows, **keys)
        return inspect(anchor, batches, given, ranks_classes=True)


def drift_figures(options: DriftOptions) -> dict[str, Any]:
    """What `fsdbench drift` finds, as `--json` prints it."""
    with full_precision():
        comparison = Comparison(options, [options.other], warn, batch_size=options.batch_size)
        anchor, model = comparison.models.anchor, comparison.models.other(options.other)
        found, data = comparison.drift(model), comparison.data
    # A text that was cut stands here once, with its worst piece.
    places: dict[int, int] = {}
    for place in found.worst(len(found.sums)).tolist():
        if len(places) < options.worst:
            places.setdefault(data.numbers[place], place)
    distances = found.per_example
    compares_texts = is_sentence_encoder(anchor) and not (options.layer or options.output_key)
    precisions = (str(placement(one)[0]).removeprefix("torch.") for one in (anchor, model))
    return {
        "anchor": options.anchor,
        "model": options.other,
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


def _or_none(value: float) -> float | None:
    return None if math.isnan(value) else value
