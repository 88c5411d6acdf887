"""What `fsdbench tune` runs: a search for each method of `continual`, tuned already or not."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fsdbench.estimators import FsdError
from fsdbench.harness.experiments.continual import experiment as continual
from fsdbench.harness.experiments.continual.search import best_of
from fsdbench.harness.experiments.continual.tuned import TunedValues
from fsdbench.harness.planning.experiment import Entry
from fsdbench.harness.runs.results import Piece
from fsdbench.harness.runs.run import Request

USES = ("continual",)


@dataclass(frozen=True)
class Settings:
    continual: continual.Settings


def plan_request(settings: Settings, request: Request, seed: int) -> Iterator[Entry]:
    for entrant in continual.entrants(settings.continual, request, seed):
        if "strength" in entrant.method.learning:
            raise FsdError(f"{entrant.method.label} has its strength, so there is nothing to tune.")
        if entrant.is_penalized and "strength" not in entrant.options:
            yield continual.search(settings.continual, request, entrant)


def save(request: Request, pieces: Sequence[Piece], path: Path) -> list[str]:
    """Add the searches' results to the file. Gives a warning for each at the edge."""
    values = TunedValues.read(path) if path.exists() else TunedValues()
    warnings = []
    for piece in pieces:
        if piece.rows and piece.method is not None:
            tuned = best_of(piece.rows)
            values.add(continual.key_of(request, piece.method), piece.method, tuned)
            if tuned.at_edge:
                warnings.append(
                    f"Warning: the best strength of {piece.method.label} on {request.data.name}, "
                    f"{tuned.point.strength:g}, lies at the edge of those tried."
                )
    values.write(path)
    return warnings
