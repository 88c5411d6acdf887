"""What an experiment's `plan` takes and gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from fsdbench.harness.engine.jobs import Job
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.training.anchors import Anchor


@dataclass(frozen=True)
class Entry:
    """The job that gives one method's rows of the experiment's table, for one seed."""

    method: Method
    job: Job
    table: str | None = None
    """Where the rows go, if not to the table that is named after the experiment.

    A job that fills several tables names one in each row, under the key `table`.
    """
    seed: int | None = None
    distance: str | None = None
    """These two are the request's, unless they are set."""
    further_tables: tuple[str, ...] = ()


class Experiment(Protocol):
    Settings: type[Any]

    def plan(
        self, settings: Any, anchor: Anchor, distance: str, methods: Sequence[Method]
    ) -> list[Entry]: ...
