"""What `fsdbench tune` runs, and how its results reach the file of tuned values."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from fsdbench.estimators import FsdError
from fsdbench.harness.engine.jobs import Row
from fsdbench.harness.experiments.continual.experiment import Continual, key_of
from fsdbench.harness.experiments.continual.search import best_of
from fsdbench.harness.experiments.continual.tuned import TunedValue, TunedValues, add_tuned_values
from fsdbench.harness.planning.experiment import Entry, Request, register_experiment
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.planning.profiles import Profile


@register_experiment("tuning")
class Tuning(Continual):
    """A search for each method of `continual`, tuned already or not."""

    listed = False

    @classmethod
    def datasets(cls, profile: Profile) -> list[str]:
        return Continual.datasets(profile)

    def plan(self, request: Request, seed: int) -> Iterator[Entry]:
        for configured in self.configured_methods(request, seed):
            if "strength" in (method := configured.method).learning:
                raise FsdError(f"{method.label} has its strength, so there is nothing to tune.")
            if configured.is_penalized and "strength" not in configured.options:
                yield self.search(request, configured)

    def remarks(self, request: Request, entries: Sequence[Entry]) -> Iterator[str]:
        if request.tuned is not None:
            TunedValues.read(request.tuned)  # A fault in it shows now, not after the searches.
        if not entries and "estimators" in request.named:
            raise FsdError(f"On {request.data.name}, none of these methods has a strength to tune.")
        return super().remarks(request, entries)


def save(request: Request, searches: Iterable[tuple[Method, list[Row]]], path: Path) -> list[str]:
    """Add each method's best trial to the file. Gives a warning for each at the edge."""
    entries, warnings = {}, []
    for method, trials in searches:
        (profile, dataset, label), tuned = key_of(request, method), best_of(trials)
        entries[profile, request.names.aliases(dataset)[0], label] = TunedValue.of(method, tuned)
        if tuned.at_edge:
            warnings.append(
                f"Warning: the best strength of {method.label} on {request.data.name}, "
                f"{tuned.point.strength:g}, lies at the edge of those tried."
            )
    add_tuned_values(path, entries)
    return warnings
