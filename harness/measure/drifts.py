"""`drift` between two of the user's models, on a file of theirs."""

import math
from collections.abc import Callable
from typing import Any

from fsdbench.estimators import drift
from fsdbench.estimators.basics.precision import full_precision
from fsdbench.estimators.inputs.model_info import is_sentence_encoder
from fsdbench.harness.measure.comparison import Comparison, precision_of

QUANTILES = (0.5, 0.9, 0.99, 1.0)


def drift_figures(asked: Comparison, worst: int, say: Callable[[str], None]) -> dict[str, Any]:
    """As `--json` prints them."""
    (name,) = asked.others
    with full_precision():
        loaded = asked.load(say)
        networks, data = (loaded.models.anchor, loaded.models.other(name)), loaded.data
        found = drift(*networks, data.data, **loaded.options)
    # A text that was cut stands here once, with its worst piece.
    places: dict[int, int] = {}
    for place in found.worst(len(found.sums)).tolist():
        if len(places) < worst:
            places.setdefault(data.numbers[place], place)
    distances = found.per_example
    compares_texts = is_sentence_encoder(networks[0]) and not any(
        asked.options[key] for key in ("layer", "output_key")
    )
    return {
        "anchor": asked.anchor,
        "model": name,
        **{key: loaded.options[key] for key in ("distance", "temperature", "per")},
        "dtype": precision_of(*networks),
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
