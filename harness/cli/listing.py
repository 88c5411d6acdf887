"""What `fsdbench list` prints."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from rich.console import Console
from rich.table import Table

from fsdbench.datasets import DATASETS
from fsdbench.estimators import available
from fsdbench.estimators.basics.options import Option, format_options
from fsdbench.estimators.basics.registry import description_of
from fsdbench.estimators.distances import DISTANCES
from fsdbench.harness.architectures import NETWORKS
from fsdbench.harness.learners import LEARNERS
from fsdbench.harness.learners.interface import Schedule
from fsdbench.harness.learners.penalized import PenaltyOptions
from fsdbench.harness.planning.experiment import controls, listed_experiments
from fsdbench.harness.planning.profiles import profiles
from fsdbench.harness.runs.paper_outputs import PAPER_OUTPUTS
from fsdbench.reports.render.text import plain_console, printable


def print_listing() -> None:
    console = plain_console()
    estimators, learners = available(), LEARNERS.available()
    _print(
        console,
        "Estimators",
        [(*row, _defaults(estimators[row[0]])) for row in _purposes(estimators)],
    )
    _print(console, "Distances", _purposes(DISTANCES.available()))
    rows = [(*row, _defaults(learners[row[0]], Schedule)) for row in _purposes(learners)]
    shared = [
        (
            "(all methods)",
            "Options in continual learning.",
            f"{_defaults(Schedule)} network variant",
        ),
        ("(estimators)", "And as a penalty there.", _defaults(PenaltyOptions, Schedule)),
    ]
    _print(console, "Learners", [*rows, *shared])
    _print(console, "Controls for influence", _purposes(controls()))
    _print(console, "Experiments", _purposes(listed_experiments()))
    _print(console, "Figures and tables", [(n, e.description) for n, e in PAPER_OUTPUTS.items()])
    data = [(name, printable(e.description), printable(e.network)) for name, e in DATASETS.items()]
    _print(console, "Data sets", data)
    _print(console, "Networks", [(name, printable(e.description)) for name, e in NETWORKS.items()])
    _print(
        console,
        "Profiles",
        [
            (p.name, f"{p.dataset}, seeds {','.join(map(str, p.seeds))}")
            for p in profiles().values()
        ],
    )


def _purposes(kinds: Mapping[str, type]) -> list[tuple[str, str]]:
    return [(name, printable(description_of(kind))) for name, kind in kinds.items()]


def _defaults(kind: Any, base: type = object) -> str:
    """The default of each option that `base` lacks."""
    names = [f.name for f in dataclasses.fields(kind) if not hasattr(base, f.name)]
    defaults: dict[str, Option] = {name: getattr(kind, name) for name in names}
    return " ".join(format_options({key: value}) for key, value in sorted(defaults.items()))


def _print(console: Console, heading: str, rows: Iterable[tuple[str, ...]]) -> None:
    table = Table(box=None, show_header=False)
    table.add_column(no_wrap=True, style="bold")
    for row in rows:
        table.add_row(*row)
    console.print(heading, style="underline")
    console.print(table)
    console.print()
