"""`drift` between two of the user's models, on a file of theirs."""

import math
from dataclasses import dataclass
from typing import Any

from torch import nn

from fsdbench.estimators import drift
from fsdbench.estimators.basics.precision import full_precision
from fsdbench.harness.measure.examples import Examples

QUANTILES = (0.5, 0.9, 0.99, 1.0)


@dataclass(frozen=True)
class Comparison:
    names: tuple[str, str]
    """Of the anchor and the model."""
    networks: tuple[nn.Module, nn.Module]
    examples: Examples
    options: dict[str, Any]
    """For `drift`. A `distance` or `per` of None follows from the kind of model."""
    worst: int

    def run(self) -> dict[str, Any]:
        """The figures, as `--json` prints them."""
        examples, options = self.examples, dict(self.options)
        order, text = examples.order, examples.text
        usual = examples.distance if options["layer"] is None else "euclidean"
        options["distance"] = options["distance"] or usual
        options["per"] = options["per"] or examples.per
        with full_precision():
            found = drift(*self.networks, examples.data, **options)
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
            "notes": examples.notes,
        }
