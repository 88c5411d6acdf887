"""What `fsdbench list` prints."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.table import Table

from fsdbench.datasets import DATASETS
from fsdbench.estimators import available
from fsdbench.estimators.basics.options import Option, format_options
from fsdbench.harness.architectures import NETWORKS
from fsdbench.harness.experiments import CONTROLS, EXPERIMENTS
from fsdbench.harness.learners import LEARNERS
from fsdbench.harness.learners.interface import Schedule
from fsdbench.harness.learners.penalized import PenaltyOptions
from fsdbench.harness.planning.profiles import profiles
from fsdbench.harness.runs.paper_outputs import PAPER_OUTPUTS
from fsdbench.reports.render.text import plain_console, printable


def print_listing() -> None:
    console = plain_console()
    estimators = [(name, _purpose(kind), _defaults(kind)) for name, kind in available().items()]
    _print(console, "Estimators", estimators)
    kinds = {name: LEARNERS.find(name) for name in LEARNERS.available()}
    learners = [(name, _purpose(k), _defaults(k, Schedule)) for name, k in kinds.items()]
    shared = [
        (
            "(all methods)",
            "Options in continual learning.",
            f"{_defaults(Schedule)} network variant",
        ),
        ("(estimators)", "And as a penalty there.", _defaults(PenaltyOptions, Schedule)),
    ]
    _print(console, "Learners", [*learners, *shared])
    _print(console, "Controls for influence", [(n, what) for n, (_, what) in CONTROLS.items()])
    _print(console, "Experiments", EXPERIMENTS.items())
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


def _purpose(kind: type) -> str:
    line = (kind.__doc__ or "").strip().partition("\n")[0]
    # `dataclass` gives a class with no docstring its signature as one.
    return "" if line.startswith(f"{kind.__name__}(") else printable(line)


def _defaults(kind: Any, base: type = object) -> str:
    """Of the options that `base` lacks."""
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
